"""Rules for operators that make tensors, read shapes or rearrange elements."""

from __future__ import annotations

import functools
import math

import numpy as np

from onnxsmith import ir
from onnxsmith.ir import DataType, Dim, Node, dims
from onnxsmith.ir.attributes import attribute_dtype, constant_attribute
from onnxsmith.ops.inference import facts
from onnxsmith.ops.inference.rules import (
    Dims,
    Unknown,
    argument,
    axis_in,
    axis_of,
    broadcast,
    dtype_rule,
    elements,
    elements_rule,
    fresh,
    given,
    integers,
    known,
    length,
    numbers,
    replaced,
    shape,
    shape_or,
    shape_rule,
    tamed,
    unified,
)


@shape_rule("Constant")
def _constant(node: Node, version: int) -> None:
    held = ir.constant(constant_attribute(node.attributes))
    node.outputs[0].type, node.outputs[0].symbolic = held.type, elements(held)


@dtype_rule("Constant")
def _constant_type(node: Node) -> DataType | None:
    return attribute_dtype(next(iter(node.attributes), ""))


@shape_rule("Shape")
def _shape(node: Node, version: int) -> Dims:
    return fresh(1) if given(node, 0).shape is None else (len(_shape_elements(node)),)


@elements_rule("Shape")
def _shape_elements(node: Node) -> Dims:
    return shape(node)[node.attributes.get("start") : node.attributes.get("end")]


shape_rule("Size SequenceLength OptionalHasElement")(lambda node, version: ())
elements_rule("Size")(lambda node: [dims.product(shape(node))])
shape_rule("RandomNormal RandomUniform")(lambda node, version: tuple(node.attributes["shape"]))
shape_rule("ConstantOfShape")(lambda node, version: integers(node, 0, 0))


@dtype_rule("ConstantOfShape")
def _fill_type(node: Node) -> DataType | None:
    fill = node.attributes.get("value")
    return DataType.FLOAT if fill is None else getattr(fill, "dtype", None)


@elements_rule("ConstantOfShape")
def _filled(node: Node) -> list[Dim]:
    return [node.attributes["value"].numpy().item()] * dims.static(dims.product(known(node, 0)))


@shape_rule("Range")
def _range(node: Node, version: int) -> Dims:
    found = [numbers(node, position) for position in range(3)]
    start, limit, delta = [items[0] if items else None for items in found]
    if start is None or limit is None or delta is None:
        return fresh(1)
    if any(isinstance(x, float) for x in (start, limit, delta)):
        symbolic = any(isinstance(x, ir.SymbolicDim) for x in (start, limit, delta))
        if symbolic:
            return fresh(1)
        # Runtimes differ on the precision in which they subtract.
        spans = limit - start, float(np.float32(limit - start))
        counts = {max(math.ceil(span / delta), 0) for span in spans}
        return tuple(counts) if len(counts) == 1 else fresh(1)
    span = limit - start
    if not dims.less_equal(0, delta):
        if not dims.less_equal(delta, 0):
            return fresh(1)
        span, delta = -span, -delta
    return (tamed((dims.maximum(span, 0) + delta - 1) // delta),)


@elements_rule("Range")
def _range_elements(node: Node) -> list[Dim]:
    (start,), (delta,) = known(node, 0), known(node, 2)
    count = dims.static(_range(node, 0)[0])
    return [start + index * delta for index in range(count)]


@shape_rule("Reshape")
def _reshape(node: Node, version: int) -> Dims:
    target = list(node.attributes["shape"] if version < 5 else integers(node, 1))
    copies = not node.attributes.get("allowzero")
    if given(node, 0).shape is None:
        return tuple(d if dims.less_equal(int(copies), d) else dims.symbol() for d in target)
    source = shape(node)
    total = dims.product(source)
    if copies:
        target = [source[axis] if dim == 0 else dim for axis, dim in enumerate(target)]
    unsure = [a for a, dim in enumerate(target) if copies and may_copy(dim, source, a)]
    # A size that is 0 at run time copies another instead. The counts then disagree and the node
    # fails, unless another size is 0 too, and there is no element to misplace.
    consistent = -1 not in target and dims.product(target) == total
    if consistent and all(dims.divide_exactly(total, target[a] ** 2) is None for a in unsure):
        return tuple(target)
    inferred = [axis for axis, dim in enumerate(target) if dim == -1]
    open_axes = inferred or [
        axis for axis, dim in enumerate(target) if dim not in source and not dims.less_equal(0, dim)
    ]
    for axis in {*unsure, *open_axes}:
        target[axis] = dims.symbol()
    if len(open_axes) == 1 and set(unsure) <= set(open_axes):
        others = dims.product(replaced(tuple(target), open_axes[0]))
        if others != 0:
            target[open_axes[0]] = tamed(total // others)
    if not unsure and len(open_axes) <= 1 and (made := dims.product(target)) != total:
        facts.unify(total, made)
    return tuple(target)


def may_copy(dim: Dim, source: Dims, axis: int) -> bool:
    """Whether a requested size can be 0 at run time, and so stand for another that is not."""
    if isinstance(dim, int) or axis >= len(source) or dims.equal(dim, 0) is False:
        return False
    factor = math.gcd(*(coefficient for _, coefficient in dim.terms))
    return dims.divide_exactly(source[axis] * factor, dim) is None


@shape_rule("Flatten")
def _flatten(node: Node, version: int) -> Dims:
    axis = node.attributes.get("axis", 1)
    if given(node, 0).shape is None:
        return (1 if axis == 0 else dims.symbol(), dims.symbol())
    return dims.product(shape(node)[:axis]), dims.product(shape(node)[axis:])


@shape_rule("Squeeze")
def _squeeze(node: Node, version: int) -> Dims:
    source = shape(node)
    try:
        axes = argument(node, "axes", 1)
    except Unknown:
        return fresh(len(source) - length(node, 1))
    if not axes:
        # ONNX and its runtime disagree on whether an empty list of axes means all or none.
        if any(dims.equal(dim, 1) is None or (dim == 1 and axes == ()) for dim in source):
            raise Unknown
        return tuple(dim for dim in source if not dims.equal(dim, 1))
    dropped = {axis_in(axis, len(source)) for axis in axes}
    for axis in sorted(dropped):
        facts.unify(source[axis], 1)
    return tuple(dim for axis, dim in enumerate(source) if axis not in dropped)


@shape_rule("Unsqueeze")
def _unsqueeze(node: Node, version: int) -> Dims:
    result = list(shape(node))
    try:
        axes = argument(node, "axes", 1) or ()
        added = sorted(axis_in(axis, len(result) + len(axes)) for axis in axes)
    except Unknown:
        return fresh(len(result) + length(node, 1))
    for axis in added:
        result.insert(axis, 1)
    return tuple(result)


@shape_rule("Transpose")
def _transpose(node: Node, version: int) -> Dims:
    if not (perm := node.attributes.get("perm")):
        return shape(node)[::-1]
    source = shape_or(node, 0, len(perm))
    return tuple([source[axis] for axis in perm])


@shape_rule("Expand")
def _expand(node: Node, version: int) -> Dims:
    return broadcast(shape(node), integers(node, 1, 0))


@elements_rule("Expand")
def _expanded(node: Node) -> Dims:
    items = known(node, 0)
    return items * dims.static(dims.product(known(node, 1))) if len(items) == 1 else items


@shape_rule("Tile")
def _tile(node: Node, version: int) -> Dims:
    if version < 6 or elements(node.inputs[1]) is None:
        return fresh(len(shape(node)))
    repeats = known(node, 1)
    source = shape_or(node, 0, len(repeats))
    return tuple(tamed(dim * times) for dim, times in zip(source, repeats, strict=True))


@shape_rule("Concat")
def _concat(node: Node, version: int) -> Dims:
    rank = max(len(value.shape) for value in node.inputs if value is not None and value.shape)
    axis = axis_of(node, rank, 1)
    shapes = [shape_or(node, position, rank) for position in range(len(node.inputs))]
    # The runtime lets an empty operand have any size on the other axes.
    others = [replaced(s, axis) for s in shapes if s[axis] != 0] or [replaced(shapes[0], axis)]
    common = functools.reduce(unified, others)
    total = functools.reduce(lambda a, b: tamed(a + b), (sizes[axis] for sizes in shapes))
    return (*common[:axis], total, *common[axis:])


@elements_rule("Concat")
def _concatenated(node: Node) -> list[Dim]:
    if all(elements(value) is None for value in node.inputs):
        raise Unknown
    return [x for position in range(len(node.inputs)) for x in integers(node, position)]


@shape_rule("Split")
def _split(node: Node, version: int) -> list[Dims]:
    source, count = shape(node), len(node.outputs)
    axis = axis_of(node, len(source))
    try:
        sizes = argument(node, "split", 1)
    except Unknown:
        return [replaced(source, axis, size) for size in fresh(count)]
    if sizes:
        facts.unify(source[axis], sum(sizes))
    elif version < 18:
        sizes = (source[axis] // count,) * count
    else:
        chunk = (source[axis] + count - 1) // count
        sizes = (*[chunk] * (count - 1), source[axis] - chunk * (count - 1))
    if (items := elements(node.inputs[0])) and all(isinstance(size, int) for size in sizes):
        for output, size in zip(node.outputs, map(dims.static, sizes)):
            output.symbolic, items = items[:size], items[size:]
    return [replaced(source, axis, size) for size in sizes]


@shape_rule("Pad")
def _pad(node: Node, version: int) -> Dims:
    result = list(shape(node))
    try:
        listed = argument(node, "axes", 3)
    except Unknown:
        return fresh(len(result))
    axes = range(len(result)) if listed is None else [axis_in(a, len(result)) for a in listed]
    pads = node.attributes.get("pads", node.attributes.get("paddings")) or elements(node.input(1))
    for index, axis in enumerate(axes):
        if pads:
            result[axis] = tamed(result[axis] + pads[index] + pads[index + len(axes)])
        else:
            result[axis] = dims.symbol()
    return tuple(result)


@shape_rule("CenterCropPad")
def _center_crop_pad(node: Node, version: int) -> Dims:
    result = list(shape(node))
    for axis, size in zip(node.attributes.get("axes", range(len(result))), integers(node, 1, 0)):
        result[axis] = size
    return tuple(result)


@shape_rule("DepthToSpace")
def _depth_to_space(node: Node, version: int) -> Dims:
    batch, channels, height, width = shape_or(node, 0, 4)
    block = node.attributes["blocksize"]
    return batch, channels // block**2, height * block, width * block


@shape_rule("SpaceToDepth")
def _space_to_depth(node: Node, version: int) -> Dims:
    batch, channels, height, width = shape_or(node, 0, 4)
    block = node.attributes["blocksize"]
    return batch, channels * block**2, height // block, width // block
