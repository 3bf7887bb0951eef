"""Making the sizes that a static graph holds follow an axis that has become dynamic.

A size of 1 fits in several places. The likeliest is taken, and verification has the last word.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import combinations

from onnxsmith import ops
from onnxsmith.editing.interface import Renames, renamed
from onnxsmith.editing.static_operands import axes_read_in_order, prefix, unrepeated
from onnxsmith.ir import Dim, Model, Node, Shape, SymbolicDim, Value, dims
from onnxsmith.ops import op
from onnxsmith.ops.inference.elementwise import BROADCASTING
from onnxsmith.rewriter import int_list

_SIZED_BY_CONSTANTS = ("Reshape", "Resize", "Slice", "Split", "Upsample")
_GATHERS = ("Gather", "GatherND")
_FOLLOWED = {
    *_SIZED_BY_CONSTANTS,
    *_GATHERS,
    *BROADCASTING,
    "Concat",
    "Expand",
    "Flatten",
    "GatherElements",
}
_NO_BOUND = 2**30  # exporters write the largest integer for "to the end"


@dataclass
class Freed:
    """The axes that were static, with the size that each had.

    A node holds the size of those in `held`. Those in `bounded` can only shrink, as the graph has
    a table of their old size. Those in `lacking` meet a static axis of the input named there.
    """

    sizes: dict[str, int] = field(default_factory=dict)
    held: set[str] = field(default_factory=set)
    bounded: set[str] = field(default_factory=set)
    lacking: dict[str, str] = field(default_factory=dict)


def follow_axes(
    model: Model, before: Mapping[Node, Shape | None], renames: Renames, freed: Freed
) -> None:
    """Rewrite nodes for the axes of `freed.sizes`, and fill in the rest of `freed`.

    `before` has the shape that each node's first output had.
    """
    graph, follower = model.graph, _Follower(model, freed)
    size_tensors = ops.GraphBuilder(graph, model.opset_imports).sizes
    for node in graph:
        for value in node.outputs:
            value.shape = value.symbolic = None
        ops.infer_node(node, model.opset_imports)
        if node.domain or node.op_type not in _FOLLOWED:
            continue
        with ops.GraphBuilder(graph, model.opset_imports, before=node) as builder:
            builder.sizes = size_tensors
            follower.follow(node, dims.known(renamed(before[node], renames)))
        for value in node.outputs:
            value.shape = None
        ops.infer_node(node, model.opset_imports)
        if node.op_type in _SIZED_BY_CONSTANTS:
            follower.note_lost_axes(node)
        if node.op_type in ("Flatten", "Reshape"):
            follower.note_merged_axes(node)


class _Follower:
    def __init__(self, model: Model, freed: Freed) -> None:
        self._freed = freed
        self._original: Renames = {dims.Symbol(name): size for name, size in freed.sizes.items()}
        self._static_inputs = {name: _reached_without(model, name) for name in freed.sizes}
        # For an axis such as [seq * batch], the size of what precedes the freed one in it.
        self._outer: dict[Dim, Dim] = {}
        # For a size that a reshaping has merged, the axes that it was made of, in their order.
        self._factors: dict[Dim, list[Dim]] = {}
        # The inner values are still static here, so indices that follow from sizes fold.
        gathers = (node for node in model.graph if node.op_type in _GATHERS and not node.domain)
        self._in_order = {node: axes_read_in_order(node, self._sizes_of(node)) for node in gathers}

    def follow(self, node: Node, old: list[Dim] | None) -> None:
        """`old` is the shape that the node's result had."""
        if node.op_type == "Concat":
            self._widen(node, range(len(node.inputs)), node.attributes.get("axis", 1))
        elif node.op_type == "GatherElements":
            self._widen(node, [0], node.attributes.get("axis", 0))
        elif node.op_type == "Expand":
            self._keep_freed_sizes(node)
        elif node.op_type in BROADCASTING:
            self._fit_operands(node)
        elif old and node.op_type == "Reshape":
            self._reshape(node, old)
        elif old and node.op_type in _GATHERS and self._only_reshapes(node):
            node.op_type, node.attributes = "Reshape", {}
            node.replace_input_with(1, ops.current_builder().literal(old))
            node.outputs[0].shape = None
            self._reshape(node, old)

    def _is_freed(self, dim: Dim) -> bool:
        return any(symbol in self._original for symbol in dims.symbols_of(dim))

    def _hold(self, sizes: list[Dim] | None) -> None:
        found = self._original if sizes is None else [s for d in sizes for s in dims.symbols_of(d)]
        self._freed.held.update(symbol.name for symbol in found if symbol in self._original)

    def _was(self, dim: Dim) -> Dim:
        return dims.substitute(dim, self._original)

    def _sizes_of(self, gather: Node) -> list[int]:
        shape = [*map(self._was, _shape_of(gather.input(0)) or ())]
        sizes = [size for size in shape if isinstance(size, int)]
        return sizes if sizes == shape else []

    def note_merged_axes(self, node: Node) -> None:
        shape = [dim for dim in self._unmerged(_shape_of(node.input(0)) or []) if dim != 1]
        runs = (shape[start:end] for start, end in combinations(range(len(shape) + 1), 2))
        for run in runs:
            merged = dims.product(run)
            if run[1:] and self._is_freed(merged) and merged in (node.outputs[0].shape or ()):
                self._factors[merged] = run

    def _unmerged(self, shape: list[Dim]) -> list[Dim]:
        return [factor for dim in shape for factor in self._factors.get(dim, [dim])]

    def _only_reshapes(self, gather: Node) -> bool:
        shape = _shape_of(gather.input(0))
        return bool(shape and any(self._is_freed(shape[axis]) for axis in self._in_order[gather]))

    def _keep_freed_sizes(self, expand: Node) -> None:
        """Where the target repeats the old size of its input, a 1 says the same for any size."""
        shape, target = _shape_of(expand.input(0)), int_list(expand.input(1))
        if shape is None or target is None:
            return
        for axis in range(-min(len(shape), len(target)), 0):
            if self._is_freed(shape[axis]) and self._was(shape[axis]) == target[axis] != 1:
                target[axis] = 1
                expand.replace_input_with(1, ops.current_builder().literal(target))
                self._hold([shape[axis]])

    def _fit_operands(self, node: Node) -> None:
        """Let an operand that has the old size of another's freed axis broadcast with it."""
        shapes = [_shape_of(value) or [] for value in node.inputs]
        freed = {
            axis - len(shape): dim
            for shape in shapes
            for axis, dim in enumerate(shape)
            if self._is_freed(dim) and dims.bounds(dim)[1] == math.inf
        }
        for position, (operand, shape) in enumerate(zip(node.inputs, shapes)):
            for axis, dim in freed.items():
                if (
                    operand is not None
                    and -axis <= len(shape)
                    and shape[axis] == self._was(dim) != 1
                ):
                    operand = self._fitted(operand, axis % len(shape), dim)
                    node.replace_input_with(position, operand)

    def _fitted(self, operand: Value, axis: int, dim: Dim) -> Value:
        self._hold([dim])
        if (shared := unrepeated(operand, [axis])) is not None:
            return shared
        names = [symbol.name for symbol in dims.symbols_of(dim) if symbol in self._original]
        if len(names) > 1:
            return operand
        (name,) = names
        if source := self._static_inputs[name].get(operand):
            self._freed.lacking.setdefault(name, source)
            return operand
        if self._freed.sizes[name] == 1:  # as the windows' masks are, for each image of a batch
            rank = operand.rank or 0
            return op.Tile(operand, [dims.symbol(name) if n == axis else 1 for n in range(rank)])
        self._freed.bounded.add(name)
        return prefix(operand, axis, dim)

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

    def _reshape(self, node: Node, old: list[Dim]) -> None:
        """Put each freed size of the input into the target, which was `old`."""
        data = node.input(0)
        if data is None or (shape := _shape_of(data)) is None or len(node.inputs) < 2:
            return
        shape = self._unmerged(shape)
        old_input = [*map(self._was, shape)]
        freed = {axis: dim for axis, dim in enumerate(shape) if self._is_freed(dim)}
        starts = [dims.product(old[:place]) for place in range(len(old) + 1)]
        target = list(old)
        for axis, dim in freed.items():
            assert isinstance(dim, SymbolicDim)
            factor = dim // math.gcd(*(coefficient for _, coefficient in dim.terms))
            size = self._was(factor)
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

    def _widen(self, node: Node, positions: Iterable[int], own_axis: int) -> None:
        """Repeat static inputs, such as a class token, along the freed axes of the others."""
        shapes = [shape for value in node.inputs if (shape := _shape_of(value))]
        if len(shapes) < len(node.inputs):
            return
        widths = [next(filter(self._is_freed, sizes), 1) for sizes in zip(*shapes)]
        widths[own_axis % len(widths)] = 1
        for position in positions:
            shape = shapes[position]
            repeats = [width if isinstance(dim, int) else 1 for dim, width in zip(shape, widths)]
            if all(repeat == 1 for repeat in repeats):
                continue
            piece = node.inputs[position]
            long = [axis for axis, pair in enumerate(zip(shape, repeats)) if 1 not in pair]
            if piece is not None and long:
                piece = unrepeated(piece, long)
            if piece is not None:
                node.replace_input_with(position, op.Expand(piece, repeats))
                self._hold(repeats)


def _reached_without(model: Model, axis: str) -> dict[Value, str]:
    """The values that depend on an input which lacks the axis, each with such an input's name."""
    reached = {
        value: value.name or ""
        for value in model.graph.inputs
        if value.default is None and axis not in map(str, value.shape or ())
    }
    for node in model.graph:
        if sources := [reached[value] for value in node.inputs if value in reached]:
            reached.update(dict.fromkeys(node.outputs, sources[0]))
    return reached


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
