"""Tensors of positions, from which attention masks are made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from onnxsmith.ir import DataType, Dim, Value
from onnxsmith.ops import op
from onnxsmith.optimizer.fusions.operands import is_last_axis
from onnxsmith.optimizer.rules.graph_queries import made_by
from onnxsmith.rewriter import Match, get_dim, rule, same_dim, single_element

_DEEPEST = 10
_COUNTING = (DataType.INT32, DataType.INT64)


class Ramp(NamedTuple):
    """Integers that are `offset` plus, on each axis in `slopes`, the index times its slope.

    Axes count from the back, as in broadcasting. Each has its slope and its length.
    """

    offset: Dim
    slopes: dict[int, tuple[int, Dim | None]]


def ramp_of(value: Value | None, depth: int = _DEEPEST) -> Ramp | None:
    if value is None or value.dtype not in _COUNTING:
        return None
    if value.symbolic is not None and len(value.symbolic) == 1:
        return Ramp(value.symbolic[0], {})
    if (number := single_element(value)) is not None:
        return Ramp(number, {})
    node = made_by(value, "Range", "Add", "Sub", "Unsqueeze", "Reshape", "Cast", "Expand")
    if node is None or not depth or (first := ramp_of(node.inputs[0], depth - 1)) is None:
        return None
    if node.op_type == "Range" and single_element(node.inputs[2]) == 1:
        return Ramp(first.offset, {-1: (1, get_dim(value, 0))})
    if node.op_type in ("Add", "Sub"):
        return ramp_sum(
            first, ramp_of(node.inputs[1], depth - 1), 1 if node.op_type == "Add" else -1
        )
    if node.op_type in ("Unsqueeze", "Reshape") and (moves := axis_moves(node)) is not None:
        if moves.keys() >= first.slopes.keys():
            return Ramp(first.offset, {moves[a]: x for a, x in first.slopes.items()})
        return None
    return first if node.op_type in ("Cast", "Expand") else None


def ramp_sum(a: Ramp | None, b: Ramp | None, sign: int) -> Ramp | None:
    if a is None or b is None or a.slopes.keys() & b.slopes.keys():
        return None
    slopes = {axis: (sign * slope, length) for axis, (slope, length) in b.slopes.items()}
    return Ramp(a.offset + sign * b.offset, a.slopes | slopes)


def axis_moves(node: Any) -> dict[int, int] | None:
    """Where each axis goes, if the node only adds or drops axes of length 1."""
    before, after = (_long_axes(value.shape) for value in (node.inputs[0], node.outputs[0]))
    if None in (node.inputs[0].shape, node.outputs[0].shape) or len(before) != len(after):
        return None
    same = all(map(same_dim, before.values(), after.values()))
    return dict(zip(before, after)) if same else None


def _long_axes(shape: Sequence[Dim | None] | None) -> dict[int, Dim | None]:
    return {axis: size for axis, size in enumerate(shape or (), -len(shape or ())) if size != 1}


@rule(lambda x, rows, columns, axis: op.GatherND(x, op.Concat(rows, columns, axis=axis)))
def unwrap_mask_lookup(
    x: Any, rows: Value, columns: Value, axis: int, match: Match
) -> Value | None:
    """x[rows, columns], for every row and column in order, is x with more axes."""
    shape = match.outputs[0].shape
    if x.rank != 2 or shape is None or not is_last_axis(axis, rows):
        return None
    places = _long_axes(shape)
    wanted = [Ramp(0, {place - 1: (1, size)}) for place, size in zip(places, x.shape)]
    if tuple(places.values()) != x.shape or [ramp_of(rows), ramp_of(columns)] != wanted:
        return None
    added = [place for place in range(-len(shape), 0) if place not in places]
    return op.Unsqueeze(x, added) if added else x


RULES = [unwrap_mask_lookup]
