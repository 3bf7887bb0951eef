"""Exporters spell out that a query with no key gives zeros, which Attention does by itself.

Without those nodes, the mask is again one that can be proved causal.
"""

from __future__ import annotations

import math
from typing import Any

from onnxsmith.ir import DataType, Value
from onnxsmith.ops import op
from onnxsmith.optimizer.fusions.masks import ABOVE_LOWEST, LOWEST
from onnxsmith.optimizer.fusions.operands import is_last_axis
from onnxsmith.optimizer.rules.graph_queries import fits_in
from onnxsmith.rewriter import either, int_list, rule, single_element
from onnxsmith.rewriter.attention_masks import may_hold


def _with_nan_rows(result: Value, mask: Value) -> Any:
    return either(result, result + op.ReduceMax(mask, [-1]) * 0)


def _zeroed_by_factor(
    q: Value, k: Value, v: Value, mask: Value, axes: Value, floor: Value, **attributes: Any
) -> Value:
    peak = op.ReduceMax(mask, axes)
    empty = either(op.Equal(peak, -math.inf), op.LessOrEqual(peak, floor))
    safe = op.Where(empty, 0, mask)
    return _with_nan_rows(op.Attention(q, k, v, safe, **attributes), safe) * op.Where(empty, 0, 1)


def _zeroed_by_choice(
    q: Value, k: Value, v: Value, mask: Value, axes: Value, **attributes: Any
) -> Value:
    bias = op.Cast(op.Not(mask), to=DataType.FLOAT) * LOWEST
    safe = op.Where(op.Equal(bias, LOWEST), ABOVE_LOWEST, bias)
    empty = op.Less(op.ReduceSum(op.Cast(mask, to=DataType.FLOAT), axes), 1)
    return op.Where(empty, 0, _with_nan_rows(op.Attention(q, k, v, safe, **attributes), bias))


@rule(_zeroed_by_factor, _zeroed_by_choice, since=23)
def fuse_empty_rows(
    q: Any,
    k: Value,
    v: Value,
    mask: Value,
    axes: Value,
    floor: Value | None,
    attributes: dict[str, Any],
) -> Value | None:
    if floor is not None and (single_element(floor) != LOWEST or may_hold(mask, LOWEST)):
        return None
    summed = int_list(axes) or []
    if q.rank != 4 or len(summed) != 1 or not is_last_axis(summed[0], mask):
        return None
    if attributes.get("is_causal") or not fits_in(mask.shape and mask.shape[:-1], q.shape[:-1]):
        return None
    return op.Attention(q, k, v, mask, **attributes)


RULES = [fuse_empty_rows]
