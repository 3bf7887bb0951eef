"""Pushing a selection, such as `[:, 0]`, up to where its rows are made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from onnxsmith.ir import Dim, Model, Node, Value
from onnxsmith.ops import op
from onnxsmith.ops.size_tensors import SizeTensors
from onnxsmith.optimizer.dead_work.axes import (
    axis_of,
    listed_axes,
    operand,
    parallel_axes,
    shape_of,
)
from onnxsmith.optimizer.dead_work.editing import (
    copy_node,
    editing,
    input_sizes,
    reads_known_sizes,
    release_shape_readers,
    selects_few,
)
from onnxsmith.optimizer.rules.graph_queries import VIEWS, made_by
from onnxsmith.rewriter import same_dim

Axes: TypeAlias = tuple[int, ...]

_PRODUCTS = frozenset({"Attention", "Gemm", "MatMul"})
_PAIR = (0, 1)  # the axes from which a GatherND picks a token of a sequence


def push_slices(model: Model) -> int:
    """Returns the number of matrix products that now run on the selected rows alone."""
    narrowed, sizes = 0, input_sizes(model)
    with editing(model, "push_slices") as builder:
        for node in reversed(model.graph):
            if not selects_few(node) or (axes := _selected_axes(node)) is None:
                continue
            region = _Region(node, axes, sizes)
            if products := sum(member.op_type in _PRODUCTS for member in region.members):
                region.rebuild(builder.sizes)
                narrowed += products
    return narrowed


def _selected_axes(node: Node) -> Axes | None:
    if node.op_type == "Slice":
        listed = listed_axes(node)
        return tuple(listed) if listed and len(listed) == 1 else None
    indices = shape_of(node.inputs[1])
    if node.op_type == "Gather" and len(indices) <= 1:
        return (axis_of(node),)
    if node.op_type == "GatherND" and indices[1:] == (2,) and not node.attributes.get("batch_dims"):
        return _PAIR
    return None


class _Region:
    """The nodes of whose results nothing is read but what `selection` selects."""

    def __init__(self, selection: Node, axes: Axes, sizes: SizeTensors) -> None:
        self.selection, self.axes, self.sizes = selection, axes, sizes
        # For each node, from last to first: the selected axes of its result, and of its inputs.
        self.members: dict[Node, tuple[Axes, dict[int, Axes]]] = {}
        self.wanted: dict[tuple[Node, int], Axes] = {(selection, 0): axes}
        self.narrowed: dict[tuple[Value, Axes], Value] = {}
        waiting = [operand(selection, 0)]
        while waiting:
            waiting += self._admit(waiting.pop())
        self._trim()

    def _trim(self) -> None:
        """Selecting ahead of the first products gains little, and would break up patterns."""
        for node in reversed(list(self.members)):
            if node.op_type not in _PRODUCTS and self.members.keys().isdisjoint(
                node.predecessors()
            ):
                del self.members[node]

    def _admit(self, value: Value) -> list[Value]:
        """Take in the producer once all of its readers are in. Returns the values to try next."""
        node = value.producer()
        if node is None or node in self.members:
            return []
        uses = (use for output in node.outputs for use in output.uses())
        axes, *others = {
            self.wanted.get(u) for u in uses if not reads_known_sizes(u[0], self.sizes)
        }
        if axes is None or others or any(output.is_graph_output() for output in node.outputs):
            return []
        if (sources := self._sources(node, axes)) is None:
            return []
        self.members[node] = axes, sources
        self.wanted.update({(node, position): own for position, own in sources.items()})
        return [operand(node, position) for position in sources]

    def _sources(self, node: Node, axes: Axes) -> dict[int, Axes] | None:
        """The axes to select from in each input, or None if the node needs all of its rows."""
        parallel = parallel_axes(node)
        if not parallel.keys() >= set(axes) or _extends_cache(node):
            return None
        needed = self._narrowed_shape(node, axes) if node.op_type in (*VIEWS, "Expand") else []
        if not all(map(self.sizes.can_compute, needed)):
            return None
        sources, result = {}, shape_of(node.outputs[0])
        for position, value in enumerate(node.inputs):
            own = tuple(parallel[axis][position] for axis in axes if position in parallel[axis])
            lengths = [shape_of(value)[axis] for axis in own]
            if value is None or all(length == 1 for length in lengths):
                continue
            spans = len(own) == len(axes) and all(map(same_dim, lengths, (result[a] for a in axes)))
            is_weight = value.const_value is not None and node.op_type in _PRODUCTS
            if not spans or is_weight or (len(own) > 1 and own != _PAIR):
                return None
            sources[position] = own
        return sources if sources or node.op_type == "Expand" else None

    def _narrowed_shape(self, node: Node, axes: Axes) -> list[Dim]:
        shape, result = list(shape_of(node.outputs[0])), shape_of(self.selection.outputs[0])
        if self.axes == _PAIR:
            shape[axes[0]], shape[axes[1]] = result[0], 1
        else:
            shape[axes[0]] = 1 if self._drops_axis() else result[self.axes[0]]
        return shape

    def _drops_axis(self) -> bool:
        return self.selection.outputs[0].rank != operand(self.selection, 0).rank

    def rebuild(self, sizes: SizeTensors) -> None:
        """Each value keeps its rank, so that the nodes keep their attributes."""
        for node, (axes, sources) in reversed(self.members.items()):
            inputs = [
                self._select(operand(node, position), sources[position])
                if position in sources
                else value
                for position, value in enumerate(node.inputs)
            ]
            shape = self._narrowed_shape(node, axes)
            if node.op_type in VIEWS:
                made: Sequence[Value] = [op.Reshape(inputs[0], shape, allowzero=1)]
            elif node.op_type == "Expand":
                made = [op.Expand(inputs[0], shape)]
            else:
                made = copy_node(node, inputs)
            for old, new in zip(node.outputs, made):
                self.narrowed[old, axes] = new
                release_shape_readers(old, sizes)
        result = self.narrowed[operand(self.selection, 0), self.axes]
        if self._drops_axis():
            result = op.Squeeze(result, [self.axes[-1]])
        self.selection.outputs[0].replace_all_uses_with(result)

    def _select(self, value: Value, axes: Axes) -> Value:
        if (value, axes) not in self.narrowed:
            node = self.selection
            if node.op_type == "Slice":
                made = op.Slice(value, *node.inputs[1:3], [axes[0]], node.input(4))
            elif node.op_type == "Gather":
                made = op.Gather(value, node.inputs[1], axis=axes[0])
            else:
                made = op.GatherND(value, node.inputs[1])
            self.narrowed[value, axes] = (
                op.Unsqueeze(made, [axes[-1]]) if self._drops_axis() else made
            )
        return self.narrowed[value, axes]


def _extends_cache(node: Node) -> bool:
    """GroupQueryAttention, which fills a cache in place, needs a query for each new key."""
    return node.op_type == "Attention" and made_by(node.inputs[1], "Concat") is not None
