"""Elementwise arithmetic in fewer steps."""

from __future__ import annotations

import math

import numpy as np

from onnxsmith.ir import DataType, Node, Value
from onnxsmith.ir.tensors import Array
from onnxsmith.ops import op
from onnxsmith.optimizer.rules.graph_queries import held, is_private
from onnxsmith.rewriter import Match, Pattern, either, rule, single_element

_WIDE_FLOATS = (DataType.FLOAT, DataType.DOUBLE)


def _clips(
    x: Pattern, low: Pattern, high: Pattern, outer_low: Pattern, outer_high: Pattern
) -> Pattern:
    clipped = op.Clip(x, low, high)
    return either(op.Clip(either(clipped, op.Relu(x)), outer_low, outer_high), op.Relu(clipped))


@rule(_clips, since=6)
def merge_clips(
    x: Value,
    low: Value | None,
    high: Value | None,
    outer_low: Value | None,
    outer_high: Value | None,
    match: Match,
) -> Value | None:
    """Clip and Relu in a row become one Clip."""
    outer, inner = match.nodes
    if not is_private(inner) or not (dtype := outer.outputs[0].dtype):
        return None
    first = _bounds(inner, low, high)
    second = _bounds(outer, outer_low, outer_high)
    if first is None or second is None:
        return None
    merged = (min(max(bound, second[0]), second[1]) for bound in first)
    return op.Clip(x, *(np.array(bound, dtype.numpy()) for bound in merged))


@rule(lambda x, first, second: either((x * first) * second, (x + first) + second), since=7)
def merge_constant_operands(x: Value, first: Value, second: Value, match: Match) -> Value | None:
    """(x * a) * b becomes x * (a * b) for scalars, and so do sums of integers."""
    if (a := _scalar(first)) is None or (b := _scalar(second)) is None:
        return None
    if not is_private(match.nodes[1]):
        return None
    is_product = match.root.op_type == "Mul"
    dtype = DataType.from_numpy(b.dtype)
    with np.errstate(all="ignore"):
        merged = np.asarray(a * b if is_product else a + b)
    if not dtype.is_integer():
        # Adding and taking away a large number is a way to round, and factors on opposite
        # sides of 1 may be there to keep clear of overflow.
        if not is_product or dtype not in _WIDE_FLOATS or (abs(a) < 1) != (abs(b) < 1):
            return None
        if not 1e-30 < abs(merged.item()) < 1e30:
            return None
    return x * merged if is_product else x + merged


@rule(lambda condition, yes, no: op.Where(op.Not(condition), yes, no), exclusive=True)
def remove_not_before_where(condition: Value, yes: Value, no: Value) -> Value:
    """Where(Not(c), a, b) is Where(c, b, a)."""
    return op.Where(condition, no, yes)


@rule(lambda x, y: either(x * op.Reciprocal(op.Sqrt(y)), x * (1 / op.Sqrt(y))), exclusive=True)
def divide_by_root(x: Value, y: Value) -> Value:
    """x * (1 / Sqrt(y)) becomes x / Sqrt(y). A root is never so small that this overflows."""
    return x / op.Sqrt(y)


def _bounds(node: Node, low: Value | None, high: Value | None) -> tuple[float, float] | None:
    if node.op_type == "Relu":
        return 0, math.inf
    lowest, highest = single_element(low), single_element(high)
    if lowest is None or highest is None or not lowest <= highest:
        return None
    return lowest, highest


def _scalar(value: Value) -> Array | None:
    tensor = held(value)
    return tensor.numpy() if tensor is not None and tensor.size == 1 else None


RULES = [merge_clips, remove_not_before_where]
FINISHING = [merge_constant_operands, divide_by_root]
