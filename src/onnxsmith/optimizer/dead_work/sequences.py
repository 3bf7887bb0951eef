"""Attention on packed tokens: for each sequence at its own length, or on the padded batch.

A loop over the sequences spares the products of padding, and costs time for each of its turns.
The file holds both ways, and takes the faster one for the batch at hand.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from onnxsmith import ops
from onnxsmith.ir import DataType, Node, Value, dims
from onnxsmith.ops import op
from onnxsmith.optimizer.dead_work.axes import shape_of
from onnxsmith.optimizer.dead_work.editing import copy_node
from onnxsmith.optimizer.dead_work.liveness import LiveRows

# What a turn of the loop costs, in pairs of a query and a key times the width of a query.
_TURN_COST = 1 << 19
# So few turns cost next to nothing, and let the small batches of a verification try the loop too.
_FREE_TURNS = 2


class PackedAttention:
    def __init__(self, rows: LiveRows, *, by_sequence: bool) -> None:
        self.rows, self.by_sequence = rows, by_sequence
        self._plan: tuple[Value, Value] | None = None
        self._masks: dict[Value, Value] = {}
        self._starts = op.Unsqueeze(rows.starts, [1])
        self._ends = op.Unsqueeze(rows.starts + rows.lengths, [1])

    def attend(self, node: Node, packed: Sequence[Value], mask: Value, width: int) -> Value:
        """The result of the Attention `node`, as a row of that width for each live token."""
        q, k, _ = packed
        heads = {}
        if q.rank == 3:
            heads = {"q_num_heads": shape_of(q)[1], "kv_num_heads": shape_of(k)[1]}
        operands = [join_heads(x) for x in packed]

        def attention(inputs: list[Value], mask: Value | None) -> Value:
            return copy_node(node, [*inputs, mask], heads)[0]

        def padded() -> Value:
            result = attention([op.Gather(x, self.rows.slots) for x in operands], node.input(3))
            return op.Gather(op.Reshape(result, [-1, width]), self.rows.numbers)

        if not self.by_sequence:
            return padded()
        pays, turns = self._loop(width)
        masks = self._masks_by_sequence(mask, turns)

        def one_sequence(index: Value) -> Value:
            inputs = [op.Unsqueeze(self._part(x, index), [0]) for x in operands]
            return op.Squeeze(attention(inputs, op.SequenceAt(masks, index)), [0])

        def looped() -> Value:
            none = op.SequenceConstruct(np.zeros((0, width), (q.dtype or DataType.FLOAT).numpy()))
            parts = _collect(turns, one_sequence, none)
            return op.ConcatFromSequence(parts, axis=0)

        (result,) = ops.branch(pays, lambda: [looped()], lambda: [padded()])
        result.shape = (shape_of(q)[0], width)
        return result

    def _part(self, packed: Value, index: Value) -> Value:
        return op.Slice(packed, op.Gather(self._starts, index), op.Gather(self._ends, index), [0])

    def _loop(self, width: int) -> tuple[Value, Value]:
        """Whether to loop, and how often. Without tokens, the loop spares Attention its failure."""
        if self._plan is None:
            batch, length = self.rows.tokens
            pairs = op.ReduceSum(self.rows.lengths * self.rows.lengths, keepdims=0)
            turns_paid = dims.maximum(batch - _FREE_TURNS, 0)
            affordable = batch * length * length - turns_paid * (_TURN_COST // width)
            is_empty, pays = op.Equal(pairs, 0), op.Less(pairs, affordable)
            self._plan = op.Or(pays, is_empty), op.Where(op.And(pays, op.Not(is_empty)), batch, 0)
        return self._plan

    def _masks_by_sequence(self, mask: Value, turns: Value) -> Value:
        """The rows and columns of each sequence's live tokens, cut out once for all layers."""
        if mask not in self._masks:
            length = self.rows.tokens.length

            def cut(index: Value) -> Value:
                places = self._part(self.rows.numbers, index) - index * length
                own = mask
                if shape_of(mask)[0] != 1:
                    own = op.Gather(mask, op.Unsqueeze(index, [0]))
                rows = places * 0 if shape_of(mask)[2] == 1 else places
                return op.Gather(op.Gather(own, rows, axis=2), places, axis=3)

            self._masks[mask] = _collect(turns, cut, op.SequenceEmpty(dtype=mask.dtype))
        return self._masks[mask]


def join_heads(rows: Value) -> Value:
    return rows if rows.rank == 2 else op.Reshape(rows, [0, dims.product(shape_of(rows)[1:])])


def _collect(count: Value, make: Callable[[Value], Value], start: Value) -> Value:
    """The sequence `start`, and then `make(index)` for each index below `count`."""

    def step(index: Value, parts: Value) -> list[Value]:
        return [op.SequenceInsert(parts, make(index))]

    return ops.loop(count, step, [start])[0]
