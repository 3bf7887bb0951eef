"""Additive attention masks, and the two places where Attention reads them unlike a Softmax.

The operator gives zeros for a row of -inf, where a Softmax gives NaN. ONNX Runtime also gives
zeros for a row of the lowest finite number, where a Softmax weighs all keys alike.
"""

from __future__ import annotations

import math

from onnxsmith.ir import Value
from onnxsmith.ops import op
from onnxsmith.optimizer.fusions.operands import once, size_of
from onnxsmith.rewriter import Match, get_dim, same_dim
from onnxsmith.rewriter.attention_masks import ABOVE_LOWEST as ABOVE_LOWEST
from onnxsmith.rewriter.attention_masks import LOWEST as LOWEST
from onnxsmith.rewriter.attention_masks import above_lowest, may_hold
from onnxsmith.rewriter.attention_masks import extremes as extremes
from onnxsmith.rewriter.attention_masks import is_exact as is_exact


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
    if not may_hold(mask, -math.inf):
        return result
    return result + once(match, (mask, "nan"), lambda: op.ReduceMax(mask, [-1]) * 0)
