"""Making the sizes that a static graph holds follow an axis that has become dynamic.

A size of 1 fits in several places. The likeliest is taken, and verification has the last word.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from onnxsmith import ir, ops
from onnxsmith.editing.interface import Renames
from onnxsmith.ir import Dim, Model, Node, Shape, SymbolicDim, Value, dims
from onnxsmith.ops import op
from onnxsmith.rewriter import constant_array

_SIZED_BY_CONSTANTS = ("Reshape", "Resize", "Slice", "Split", "Upsample")
_NO_BOUND = 2**30  # exporters write the largest integer for "to the end"


def follow_axes(
    model: Model, before: Mapping[Node, Shape | None], renames: Renames, sizes: Mapping[str, int]
) -> set[str]:
    """Rewrite nodes for the freed axes, which had `sizes`, and return those that a node held.

    `before` has the shape that each node's first output had.
    """
    graph, follower = model.graph, _Follower(sizes)
    size_tensors = ops.GraphBuilder(graph, model.opset_imports).sizes
    for node in graph:
        for value in node.outputs:
            value.shape = value.symbolic = None
        ops.infer_node(node, model.opset_imports)
        if node.domain or node.op_type not in (*_SIZED_BY_CONSTANTS, "Concat"):
            continue
        with ops.GraphBuilder(graph, model.opset_imports, before=node) as builder:
            builder.sizes = size_tensors
            if node.op_type == "Concat":
                follower.widen_pieces(node)
            elif node.op_type == "Reshape" and (old := dims.known(before[node])):
                follower.reshape(node, [dims.substitute(dim, renames) for dim in old])
        ops.infer_node(node, model.opset_imports)
        if node.op_type != "Concat":
            follower.note_lost_axes(node)
    return follower.held


class _Follower:
    def __init__(self, sizes: Mapping[str, int]) -> None:
        self._original: Renames = {dims.Symbol(name): size for name, size in sizes.items()}
        # For an axis such as [seq * batch], the size of what precedes the freed one in it.
        self._outer: dict[Dim, Dim] = {}
        self.held: set[str] = set()

    def _is_freed(self, dim: Dim) -> bool:
        return any(symbol in self._original for symbol in dims.symbols_of(dim))

    def _hold(self, sizes: list[Dim] | None) -> None:
        found = self._original if sizes is None else [s for d in sizes for s in dims.symbols_of(d)]
        self.held.update(symbol.name for symbol in found if symbol in self._original)

    def note_lost_axes(self, node: Node) -> None:
        """Note an axis that grows in a node's input, and may fail to grow in its result."""
        shape, result = _shape_of(node.input(0)), _shape_of(node.outputs[0])
        if shape is None or result is None:
            is_lost = any(x is not None and x.const_value is not None for x in node.inputs[1:])
        elif node.op_type == "Reshape":
            is_lost = dims.product(shape) != dims.product(result)
        else:
            pairs = zip(shape, result)
            is_lost = any(self._is_freed(a) and dims.bounds(b)[1] < _NO_BOUND for a, b in pairs)
        if is_lost:
            self._hold(shape)

    def reshape(self, node: Node, old: list[Dim]) -> None:
        """Put each freed size of the input into the target, which was `old`."""
        data = node.input(0)
        if data is None or (shape := _shape_of(data)) is None or len(node.inputs) < 2:
            return
        old_input = [dims.substitute(dim, self._original) for dim in shape]
        freed = {axis: dim for axis, dim in enumerate(shape) if self._is_freed(dim)}
        starts = [dims.product(old[:place]) for place in range(len(old) + 1)]
        target = list(old)
        for axis, dim in freed.items():
            assert isinstance(dim, SymbolicDim)
            factor = dim // math.gcd(*(coefficient for _, coefficient in dim.terms))
            size = dims.substitute(factor, self._original)
            start = dims.product(old_input[:axis]) * self._outer.get(dim, 1)
            place = next((n for n, d in enumerate(old) if (d, starts[n]) == (size, start)), None)
            if place is None and size == len(freed) == 1 and old.count(1) > shape.count(1):
                # An optimizer writes a Transpose that moves only an axis of size 1 as a Reshape.
                place = old.index(1)
                data = _moved(data, factor, start, starts[place], starts[-1])
            elif place is None:
                place = _carrier(starts, start, size, is_last=axis == len(shape) - 1)
            if place is None or (rest := dims.divide_exactly(target[place], size)) is None:
                return
            target[place] = rest * factor
            if rest != 1:
                self._outer[target[place]] = start // starts[place]
        if target != old and (tuple(target) != node.outputs[0].shape or data is not node.inputs[0]):
            node.set_inputs([data, ops.current_builder().literal(target)])
            self._hold(target)

    def widen_pieces(self, node: Node) -> None:
        """Repeat a static piece, such as a class token, along the freed axes of the others."""
        shapes = [shape for value in node.inputs if (shape := _shape_of(value))]
        if len(shapes) < len(node.inputs):
            return
        widths = [next(filter(self._is_freed, sizes), 1) for sizes in zip(*shapes)]
        widths[node.attributes.get("axis", 1) % len(widths)] = 1
        for position, shape in enumerate(shapes):
            repeats = [width if isinstance(dim, int) else 1 for dim, width in zip(shape, widths)]
            if all(repeat == 1 for repeat in repeats):
                continue
            if (piece := _unrepeated(node.inputs[position], shape, repeats)) is not None:
                node.replace_input_with(position, op.Expand(piece, repeats))
                self._hold(repeats)


def _unrepeated(piece: Value | None, shape: list[Dim], repeats: list[Dim]) -> Value | None:
    """The piece with size 1 on the axes to repeat, unless it varies along them."""
    if all(1 in pair for pair in zip(shape, repeats)):
        return piece
    if (array := constant_array(piece)) is None:
        return None
    first = array[tuple(slice(None) if repeat == 1 else slice(1) for repeat in repeats)]
    return ir.constant(first) if (array == first).all() else None


def _carrier(starts: list[Dim], start: Dim, size: Dim, is_last: bool) -> int | None:
    """The axis that spans `size` elements from `start`. `starts` are the products before each."""
    places = [
        place
        for place in range(len(starts) - 1)
        if dims.divide_exactly(start, starts[place]) is not None
        and dims.divide_exactly(starts[place + 1], start * size) is not None
    ]
    if not is_last and len(places) > 1:  # the last axis is usually the features
        places = [place for place in places if place < len(starts) - 2]
    return next((place for place in places if starts[place] == start), next(iter(places), None))


def _moved(data: Value, axis: Dim, old_start: Dim, new_start: Dim, others: Dim) -> Value:
    """Move an axis of size `axis` among axes of `others` elements, by what precedes it."""
    if old_start != 1:
        split = op.Reshape(data, [old_start, axis, others // old_start])
        data = op.Transpose(split, perm=[1, 0, 2])
    if new_start != 1:
        split = op.Reshape(data, [axis, new_start, others // new_start])
        data = op.Transpose(split, perm=[1, 0, 2])
    return data


def _shape_of(value: Value | None) -> list[Dim] | None:
    return dims.known(None if value is None else value.shape)
