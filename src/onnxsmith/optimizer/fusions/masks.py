"""Additive attention masks, and the two places where Attention reads them unlike a Softmax.

The operator gives zeros for a row of -inf, where a Softmax gives NaN. ONNX Runtime also gives
zeros for a row of the lowest finite number, where a Softmax weighs all keys alike.
"""

from __future__ import annotations

import math

import numpy as np

from onnxsmith.ir import DataType, Value
from onnxsmith.ops import op
from onnxsmith.optimizer.fusions.common import once, size_of
from onnxsmith.optimizer.rules.graph_queries import made_by
from onnxsmith.rewriter import Match, constant_array, get_dim, same_dim

LOWEST = float(np.finfo(np.float32).min)
ABOVE_LOWEST = float(np.nextafter(np.float32(LOWEST), np.float32(0)))
_MOVE_ELEMENTS = ("Expand", "Reshape", "Slice", "Squeeze", "Unsqueeze", "Transpose", "Identity")
_ORDINARY = 64  # added to a half-precision score, anything larger rounds most of it away


def extremes(mask: Value | None) -> set[float] | None:
    """The very large elements that `mask` may hold, or None if it may hold anything."""
    found: set[float] = set()
    stack, seen = [mask], set()
    while stack:
        if (value := stack.pop()) in seen:
            continue
        seen.add(value)
        if node := made_by(value, "Where", "Trilu", *_MOVE_ELEMENTS):
            stack += node.inputs[1:] if node.op_type == "Where" else node.inputs[:1]
        elif node := made_by(value, "ConstantOfShape"):
            found.update(np.ravel(node.attributes.get("value", 0)).tolist())
        elif (array := constant_array(value)) is not None:
            found.update(np.unique(array[abs(array) > _ORDINARY]).tolist())
        else:
            return None
    return {element for element in found if abs(element) > _ORDINARY}


def _may_hold(mask: Value, number: float) -> bool:
    return (found := extremes(mask)) is None or number in found


def is_exact(mask: Value) -> bool:
    """Whether the precision in which the mask is added makes no visible difference."""
    return mask.dtype == DataType.FLOAT or extremes(mask) in (set(), {-math.inf})


def above_lowest(mask: Value) -> Value:
    """The mask with the next number in place of the lowest, so that no row of it gives zeros."""
    if mask.dtype != DataType.FLOAT or not _may_hold(mask, LOWEST):
        return mask
    return op.Where(op.Equal(mask, LOWEST), ABOVE_LOWEST, mask)


def for_attention(match: Match, mask: Value, q: Value, k: Value) -> Value:
    """The mask as the operator needs it: its last two axes are not broadcast there."""
    sizes = get_dim(q, 2), get_dim(k, 2)

    def build() -> Value:
        made = above_lowest(mask)
        if same_dim(get_dim(made, -2), sizes[0]) and same_dim(get_dim(made, -1), sizes[1]):
            return made
        return op.Expand(made, [size_of(match, q, 2), size_of(match, k, 2)])

    return once(match, (mask, sizes), build)


def with_nan_rows(match: Match, result: Value, mask: Value) -> Value:
    """`result`, with NaN again wherever the mask leaves a query no key."""
    if not _may_hold(mask, -math.inf):
        return result
    return result + once(match, (mask, "nan"), lambda: op.ReduceMax(mask, [-1]) * 0)
