"""Rules for operators that select elements."""

from __future__ import annotations

from functools import lru_cache

from onnxsmith.ir import Dim, Node, SymbolicDim, dims
from onnxsmith.ops.inference.rules import (
    Dims,
    Unknown,
    argument,
    axis_in,
    axis_of,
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

_OPEN_ENDS = (2**31 - 1, dims.INT64_MAX)  # the runtime reads these as "to the end"
_BEYOND = 2**62  # no size comes near


@shape_rule("Slice")
def _slice(node: Node, version: int) -> Dims:
    result = list(shape(node))
    try:
        axes = argument(node, "axes", 3)
        if axes is None:
            axes = tuple(range(len(node.attributes["starts"]) if version < 10 else length(node, 1)))
        sliced = [axis_in(axis, len(result)) for axis in axes]
    except Unknown:
        return fresh(len(result))
    try:
        for axis, *bounds in zip(sliced, *_slice_arguments(node), strict=True):
            size = _slice_size(result[axis], *bounds)
            result[axis] = dims.symbol() if size is None else tamed(size)
    except Unknown:
        for axis in sliced:
            result[axis] = dims.symbol()
    return tuple(result)


def _slice_arguments(node: Node) -> tuple[Dims, Dims, Dims]:
    starts, ends = argument(node, "starts", 1) or (), argument(node, "ends", 2) or ()
    return starts, ends, argument(node, "steps", 4) or (1,) * len(starts)


@lru_cache(1 << 12)
def _slice_size(size: Dim, start: Dim, end: Dim, step: Dim) -> Dim | None:
    first, last = _position(start, size), _position(end, size)
    if first is None or last is None:
        return None
    if dims.less_equal(0, step):
        span = _extreme("min", *(b - a for a in (first, 0) for b in (last, size)))
    elif dims.less_equal(step, 0) and end not in _OPEN_ENDS:
        span, step = dims.minimum(dims.maximum(first, 0), size - 1) - dims.maximum(last, -1), -step
    else:
        return None
    if span != size:
        span = _extreme("max", span, 0)
    return (span + step - 1) // step


def _position(index: Dim, size: Dim) -> Dim | None:
    """An index counted from the front. It may still lie outside the axis."""
    if isinstance(index, int) and (abs(index) >= _BEYOND or index in _OPEN_ENDS):
        return size if index > 0 else -1
    if index == size or dims.less_equal(0, index):
        return index
    if dims.less_equal(index, -1):
        return index + size
    if isinstance(index, SymbolicDim) and index.anonymous and dims.bounds(index)[0] < -_BEYOND:
        return None
    if size - index == 1:  # negative only on an empty axis
        return index
    return index + size * dims.minimum(dims.maximum(-index, 0), 1)


def _extreme(name: str, *candidates: Dim) -> Dim:
    """A minimum or maximum that stays flat: max(max(n - 1, 0) - 1, 0) is max(n - 2, 0)."""
    flat: list[Dim] = []
    for dim in candidates:
        terms = dim.terms if isinstance(dim, SymbolicDim) else ()
        inner = [m[0] for m, c in terms if c == 1 and len(m) == 1 and m[0].name == name]
        if inner and inner[0].args:
            flat += [dim - inner[0].dim + arg for arg in inner[0].args]
        else:
            flat.append(dim)
    return dims.FUNCTIONS[name](*flat)


@elements_rule("Slice")
def _sliced(node: Node) -> Dims:
    items = known(node, 0)
    start, end, step = (dims.static(only) for (only,) in _slice_arguments(node))
    return items[max(start, -len(items)) : end : step]


@shape_rule("Gather")
def _gather(node: Node, version: int) -> Dims:
    source = shape(node)
    return replaced(source, axis_of(node, len(source)), *shape(node, 1))


@elements_rule("Gather GatherElements")
def _gathered(node: Node) -> list[Dim]:
    items = known(node, 0)
    return [items[dims.static(index)] for index in known(node, 1)]


@shape_rule("GatherElements")
def _gather_elements(node: Node, version: int) -> Dims:
    return fresh(len(shape(node))) if given(node, 1).shape is None else shape(node, 1)


@shape_rule("GatherND")
def _gather_nd(node: Node, version: int) -> Dims:
    *lead, depth = shape(node, 1)
    return (*lead, *shape(node)[node.attributes.get("batch_dims", 0) + dims.static(depth) :])


@shape_rule("ScatterND")
def _scatter_nd(node: Node, version: int) -> Dims:
    node.outputs[0].shape = shape(node)  # stands even if the other operands are unknown
    unified(_gather_nd(node, version), shape(node, 2))
    return shape(node)


@shape_rule("TopK")
def _top_k(node: Node, version: int) -> list[Dims]:
    source = shape(node)
    (count,) = [node.attributes["k"]] if version < 10 else elements(node.inputs[1]) or fresh(1)
    return [replaced(source, axis_of(node, len(source), -1), count)] * 2


@shape_rule("NonZero")
def _non_zero(node: Node, version: int) -> Dims:
    # For a scalar, ONNX says 0 rows and its runtime gives 1.
    return given(node, 0).rank or dims.symbol(), dims.symbol()


shape_rule("NonMaxSuppression")(lambda node, version: (dims.symbol(), 3))


@shape_rule("Compress")
def _compress(node: Node, version: int) -> Dims:
    if "axis" not in node.attributes:
        return fresh(1)
    return replaced(shape(node), axis_of(node, len(shape(node))), dims.symbol())


@shape_rule("Unique")
def _unique(node: Node, version: int) -> list[Dims]:
    distinct = fresh(1)
    if "axis" not in node.attributes:
        return [distinct, distinct, (dims.product(shape_or(node, 0, 1)),), distinct]
    source = shape(node)
    axis = axis_of(node, len(source))
    return [replaced(source, axis, *distinct), distinct, (source[axis],), distinct]


@shape_rule("OneHot")
def _one_hot(node: Node, version: int) -> Dims:
    source, (depth,) = shape(node), numbers(node, 1) or fresh(1)
    axis = axis_of(node, len(source) + 1, -1)
    return (*source[:axis], int(depth) if isinstance(depth, float) else depth, *source[axis:])


@shape_rule("BlackmanWindow HammingWindow HannWindow")
def _window(node: Node, version: int) -> Dims:
    return integers(node, 0, 0)
