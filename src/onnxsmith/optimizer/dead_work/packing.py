"""Running the row-wise nodes on the live tokens only.

A packed value has one axis of live tokens, and then the other axes of the value that it stands for.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnxsmith.ir import Dim, Node, Value, dims
from onnxsmith.ops import current_builder, op
from onnxsmith.optimizer.dead_work import sequences
from onnxsmith.optimizer.dead_work.axes import (
    DEFAULT_AXES,
    ELEMENTWISE,
    NORMALIZATIONS,
    REDUCTIONS,
    axis_of,
    listed_axes,
    operand,
    parallel_axes,
    permutation,
    shape_of,
)
from onnxsmith.optimizer.dead_work.editing import copy_node, release_shape_readers
from onnxsmith.optimizer.dead_work.flow import Flow, row_axes
from onnxsmith.optimizer.dead_work.liveness import is_token_major, live_rows
from onnxsmith.optimizer.rules.graph_queries import VIEWS
from onnxsmith.rewriter import same_dim


class Layout(NamedTuple):
    """The axes of the sequences and of their tokens, or the one axis into which they are merged."""

    axes: tuple[int, ...]
    is_merged_token_major: bool = False

    def other_axes(self, value: Value) -> list[int]:
        return [axis for axis in range(len(shape_of(value))) if axis not in self.axes]

    def row_shape(self, value: Value) -> list[Dim]:
        return [shape_of(value)[axis] for axis in self.other_axes(value)]


class Packer:
    def __init__(self, flow: Flow, *, by_sequence: bool) -> None:
        self.flow = flow
        self.rows = live_rows(flow)
        self.attention = sequences.PackedAttention(self.rows, by_sequence=by_sequence)
        self.packed: dict[tuple[Value, Layout], Value] = {}
        self.replaced: dict[Value, Layout] = {}
        self.unpacked: dict[Value, Value] = {}
        self.expanded: dict[tuple[Value, tuple[Dim, ...]], Value] = {}

    def run(self, nodes: Sequence[Node]) -> int:
        """Returns the number of layers with weights that were packed."""
        builder, layers = current_builder(), set(self.flow.layers)
        own_origin = builder.origin
        for node in nodes:
            for value in node.outputs:
                if value in self.flow.computed:
                    release_shape_readers(value, builder.sizes)
        for node in nodes:
            builder.origin = node.origin or own_origin
            layout = self._layout(node.outputs[0]) if node.outputs else None
            reads_packed = not self.replaced.keys().isdisjoint(node.inputs)
            is_wanted = (reads_packed or node in layers) and node not in self.flow.needing_all_rows
            if layout and is_wanted and self._pack(node, layout):
                self.replaced.update(dict.fromkeys(node.outputs, layout))
            elif reads_packed:
                node.set_inputs([x if x is None else self._unpack(x) for x in node.inputs])
        return sum(layer.outputs[0] in self.replaced for layer in layers)

    def _layout(self, value: Value) -> Layout | None:
        """How the value is packed, if it has a row of a fixed shape for each token."""
        stale = self.flow.stale.get(value)
        if stale is None or stale.zeros or (axes := row_axes(value, stale)) is None:
            return None
        layout = Layout(axes, len(axes) == 1 and is_token_major(stale))
        is_fixed = all(isinstance(size, int) and size > 0 for size in layout.row_shape(value))
        return layout if is_fixed else None

    def _pack(self, node: Node, layout: Layout) -> bool:
        if any(self._layout(output) != layout for output in node.outputs):
            return False
        if node.op_type in (*VIEWS, "Transpose"):
            results = self._rearranged(node, layout)
        elif node.op_type == "Attention":
            results = self._attended(node)
        else:
            results = self._computed(node, layout)
        self.packed.update({(old, layout): new for old, new in zip(node.outputs, results)})
        return bool(results)

    def _rearranged(self, node: Node, layout: Layout) -> Sequence[Value]:
        source, result = operand(node, 0), node.outputs[0]
        if (own := self._layout(source)) is None:
            return []
        rows = self._take(source, own)
        if node.op_type == "Transpose":
            before = own.other_axes(source)
            order = [1 + before.index(axis) for axis in permutation(node) if axis in before]
            rows = _transposed(rows, [0, *order])
        return [_with_row_shape(rows, layout.row_shape(result))]

    def _attended(self, node: Node) -> Sequence[Value]:
        operands = [operand(node, position) for position in range(3)]
        layout = self._layout(node.outputs[0])
        if layout is None or any(self._layout(x) != layout for x in operands):
            return []
        if node not in self.flow.masks or layout.axes != (0, len(shape_of(operands[0])) - 2):
            return []
        q, k, v = (self._take(x, layout) for x in operands)
        row_shape, mask = layout.row_shape(node.outputs[0]), self.flow.masks[node].value
        result = self.attention.attend(node, (q, k, v), mask, dims.static(dims.product(row_shape)))
        return [_with_row_shape(result, row_shape)]

    def _computed(self, node: Node, layout: Layout) -> Sequence[Value]:
        parallel = parallel_axes(node)
        if not parallel.keys() >= set(layout.axes) or not _has_packed_form(node, layout, parallel):
            return []
        lined_up = [
            tuple(parallel[axis][position] for axis in layout.axes if position in parallel[axis])
            for position in range(len(node.inputs))
        ]
        broadcasts = node.op_type in (*ELEMENTWISE, *NORMALIZATIONS, "Gemm")
        rows = [shape_of(node.outputs[0])[axis] for axis in layout.axes]
        if not broadcasts and not all(_spans(*each, rows) for each in zip(node.inputs, lined_up)):
            return []
        inputs: list[Value | None] = []
        for value, axes in zip(node.inputs, lined_up):
            if value is not None and axes and broadcasts:
                value = self._take_broadcast(value, axes, node.outputs[0], layout)
            elif value is not None and axes:
                value = self._take(value, layout._replace(axes=axes))
            inputs.append(value if value is None or axes else self._unpack(value))
        return _respelled(node, inputs, layout._replace(axes=lined_up[0]))

    def _take_broadcast(
        self, value: Value, axes: tuple[int, ...], result: Value, layout: Layout
    ) -> Value:
        own, whole = shape_of(value), shape_of(result)
        if value not in self.flow.stale and all(own[axis] == 1 for axis in axes):
            return op.Squeeze(value, list(axes))
        rows = [whole[axis] for axis in layout.axes]
        if len(own) == len(whole) and _spans(value, axes, rows):
            return self._take(value, layout)
        wanted = tuple(size if axis in layout.axes else 1 for axis, size in enumerate(whole))
        if (value, wanted) not in self.expanded:
            self.expanded[value, wanted] = op.Expand(self._unpack(value), wanted)
        return self._take(self.expanded[value, wanted], layout)

    def _take(self, value: Value, layout: Layout) -> Value:
        """The live rows of a value."""
        if (value, layout) not in self.packed:
            rows = _transposed(self._unpack(value), [*layout.axes, *layout.other_axes(value)])
            batch, length = self.rows.tokens
            numbers = self.rows.numbers
            if layout.is_merged_token_major:
                numbers = op.Mod(numbers, length) * batch + op.Div(numbers, length)
            if len(layout.axes) > 1:
                rows = _merge_first_axes(rows, batch * length)
            self.packed[value, layout] = op.Gather(rows, numbers)
        return self.packed[value, layout]

    def _unpack(self, value: Value) -> Value:
        """A value in its own shape. The row of a dead token repeats that of a live one."""
        if (layout := self.replaced.get(value)) is None:
            return value
        if value not in self.unpacked:
            slots = self.rows.slots
            if len(layout.axes) == 1:
                slots = op.Transpose(slots) if layout.is_merged_token_major else slots
                slots = op.Reshape(slots, [-1])
            order = [*layout.axes, *layout.other_axes(value)]
            rows = op.Gather(self.packed[value, layout], slots)
            self.unpacked[value] = _transposed(rows, [order.index(a) for a in sorted(order)])
        return self.unpacked[value]


def _spans(value: Value | None, axes: tuple[int, ...], rows: list[Dim]) -> bool:
    """Whether an input is read whole, or has a row for each token."""
    if not axes:
        return True
    own = [shape_of(value)[axis] for axis in axes]
    return len(own) == len(rows) and all(map(same_dim, own, rows))


def _has_packed_form(node: Node, layout: Layout, parallel: dict[int, dict[int, int]]) -> bool:
    lined_up = {position for axis in layout.axes for position in parallel[axis]}
    if node.op_type == "MatMul":
        return lined_up == {0} and len(shape_of(node.inputs[1])) <= 2
    if node.op_type == "Gather":
        return lined_up == {0}
    return node.op_type not in ("CumSum", "Expand", "GatherElements")


def _respelled(node: Node, inputs: list[Value | None], first: Layout) -> Sequence[Value]:
    """The node on packed inputs. `first` is the layout of its first input."""
    if node.op_type == "RotaryEmbedding":
        return [_rotated(node, inputs)]

    def packed_axis(axis: int) -> int:
        return 1 + first.other_axes(operand(node, 0)).index(axis)

    if node.op_type in DEFAULT_AXES:
        return copy_node(node, inputs, {"axis": packed_axis(axis_of(node))})
    if node.op_type in (*REDUCTIONS, "Slice"):
        axes = [packed_axis(axis) for axis in listed_axes(node) or ()]
        if "axes" in node.attributes:
            return copy_node(node, inputs, {"axes": axes})
        place = 3 if node.op_type == "Slice" else 1
        inputs = [*inputs[:place], current_builder().literal(axes), *inputs[place + 1 :]]
    return copy_node(node, inputs)


def _rotated(node: Node, inputs: list[Value | None]) -> Value:
    """The operator takes the live tokens as one long sequence, with their heads joined."""
    rows, *rest = inputs
    assert rows is not None
    row_shape = list(shape_of(rows)[1:])
    heads = row_shape[0] if len(row_shape) == 2 else node.attributes["num_heads"]
    by_token = (0, 1) if node.input(3) is None else (2,)
    rest = [op.Unsqueeze(x, [0]) if place in by_token else x for place, x in enumerate(rest)]
    joined = op.Unsqueeze(sequences.join_heads(rows), [0])
    (result,) = copy_node(node, [joined, *rest], {"num_heads": heads})
    return _with_row_shape(op.Squeeze(result, [0]), row_shape)


def _transposed(value: Value, order: list[int]) -> Value:
    return value if order == sorted(order) else op.Transpose(value, perm=order)


def _with_row_shape(rows: Value, shape: list[Dim]) -> Value:
    return rows if list(shape_of(rows)[1:]) == shape else op.Reshape(rows, [0, *shape])


def _merge_first_axes(value: Value, size: Dim) -> Value:
    rest = shape_of(value)[2:]
    if all(isinstance(length, int) and length > 0 for length in rest):
        return op.Reshape(value, [-1, *rest])
    return op.Reshape(value, op.Concat([size], op.Shape(value, start=2), axis=0), allowzero=1)
