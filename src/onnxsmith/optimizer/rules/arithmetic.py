"""Elementwise arithmetic in fewer steps."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from onnxsmith.ir import DataType, Node, Value
from onnxsmith.ops import adapters, op
from onnxsmith.optimizer.rules.graph_queries import held, made_by
from onnxsmith.rewriter import Match, either, rule, single_element

_WIDE_FLOATS = (DataType.FLOAT, DataType.DOUBLE)


@rule.on("Clip", "Relu", since=6)
def merge_clips(node: Node, match: Match) -> Value | None:
    """Clip and Relu in a row become one Clip."""
    inner = made_by(node.inputs[0], "Clip", "Relu", private=True)
    if inner is None or not (dtype := node.outputs[0].dtype):
        return None
    first, second = _bounds(inner, match), _bounds(node, match)
    if first is None or second is None or inner.op_type == node.op_type == "Relu":
        return None
    low, high = (min(max(bound, second[0]), second[1]) for bound in first)
    return op.Clip(inner.inputs[0], np.array(low, dtype.numpy()), np.array(high, dtype.numpy()))


@rule.on("Add", "Mul", since=7)
def merge_constant_operands(node: Node, match: Match) -> Value | None:
    """(x * a) * b becomes x * (a * b) for scalars, and so do sums of integers."""
    value, second = _with_scalar(node)
    inner = made_by(value, node.op_type, private=True)
    if inner is None or (found := _with_scalar(inner))[0] is None:
        return None
    (x, first), dtype = found, second.dtype
    a, b = first.numpy(), second.numpy()
    with np.errstate(all="ignore"):
        merged = np.asarray(a * b if node.op_type == "Mul" else a + b)
    if not dtype.is_integer():
        # Adding and taking away a large number is a way to round, and factors on opposite
        # sides of 1 may be there to keep clear of overflow.
        if node.op_type == "Add" or dtype not in _WIDE_FLOATS or (abs(a) < 1) != (abs(b) < 1):
            return None
        if not 1e-30 < abs(merged.item()) < 1e30:
            return None
    return x * merged if node.op_type == "Mul" else x + merged


@rule(lambda condition, yes, no: op.Where(op.Not(condition), yes, no), exclusive=True)
def remove_not_before_where(condition: Value, yes: Value, no: Value) -> Value:
    """Where(Not(c), a, b) is Where(c, b, a)."""
    return op.Where(condition, no, yes)


@rule(lambda x, y: either(x * op.Reciprocal(op.Sqrt(y)), x * (1 / op.Sqrt(y))), exclusive=True)
def divide_by_root(x: Value, y: Value) -> Value:
    """x * (1 / Sqrt(y)) becomes x / Sqrt(y). A root is never so small that this overflows."""
    return x / op.Sqrt(y)


def _bounds(node: Node, match: Match) -> tuple[Any, Any] | None:
    if node.op_type == "Relu":
        return 0, math.inf
    view = adapters.modern(node, match.opset_version)
    if view is None or len(view[0]) < 3:
        return None
    low, high = map(single_element, view[0][1:])
    return (low, high) if low is not None and high is not None and low <= high else None


def _with_scalar(node: Node) -> tuple[Any, Any]:
    """The node's other operand and its one-element constant, or two Nones."""
    for other, value in (node.inputs, node.inputs[::-1]):
        if (tensor := held(value)) is not None and tensor.size == 1:
            return other, tensor
    return None, None


RULES = [merge_clips, remove_not_before_where]
FINISHING = [merge_constant_operands, divide_by_root]
