"""What transformers.js can run: ONNX Runtime 1.30 under Node, and its builds for browsers."""

from __future__ import annotations

import math

import numpy as np

from onnxsmith.ir import DataType, Dim, Value
from onnxsmith.ops import op
from onnxsmith.optimizer import runtime_fusions
from onnxsmith.optimizer.fusions.operands import once
from onnxsmith.optimizer.pipeline import TargetFusions
from onnxsmith.optimizer.runtime_fusions import layers
from onnxsmith.rewriter import Match, get_dim, rule, same_dim
from onnxsmith.rewriter.attention_masks import may_hold
from onnxsmith.targets.target import IntegerWeights, Target


@rule(lambda q, k, v, mask, **attributes: op.Attention(q, k, v, mask, **attributes), since=23)
def spell_out_attention(
    q: Value, k: Value, v: Value, mask: Value | None, attributes: dict[str, float], match: Match
) -> Value | None:
    """WebGPU has no Attention, and the runtime's own operators for it are wrong on some drivers.

    The query heads that share a key head are multiplied as one head, so no key is repeated.
    """
    heads, length, width = (get_dim(q, axis) for axis in (1, 2, 3))
    groups, keys, result_width = get_dim(k, 1), get_dim(k, 2), get_dim(v, 3)
    if not (isinstance(heads, int) and isinstance(groups, int) and isinstance(width, int)):
        return None
    if length is None or keys is None or not match.can_compute(length, keys, result_width):
        return None
    if q.dtype != DataType.FLOAT or attributes.get("softcap"):
        return None
    # The operator pads a mask that is too short, where a sum would broadcast it.
    if mask is not None and (attributes.get("is_causal") or not same_dim(get_dim(mask, -1), keys)):
        return None

    def with_heads(x: Value, count: int, last: Dim | None) -> Value:
        return x if heads == groups else op.Reshape(x, [0, count, heads // count * length, last])

    scaled = q * (attributes.get("scale") or 1 / math.sqrt(width))
    scores = with_heads(scaled, groups, width) @ op.Transpose(k, perm=[0, 1, 3, 2])
    scores, live = with_heads(scores, heads, keys), None
    if mask is not None:
        bias, live = _bias(match, mask)
        scores = scores + bias
    elif attributes.get("is_causal"):
        scores = scores + once(
            match,
            (length, keys),
            lambda: op.Trilu(op.Expand(np.float32("-inf"), [length, keys]), 1),
        )
    result = with_heads(op.Softmax(scores, axis=-1), groups, keys) @ v
    result = with_heads(result, heads, result_width)
    return result if live is None else result * live


def _bias(match: Match, mask: Value) -> tuple[Value, Value | None]:
    """The mask as numbers, and a factor that is 0 for the queries that it leaves no key."""
    zero, bias = np.float32(0), mask
    if mask.dtype == DataType.BOOL:
        bias = once(match, (mask, "numbers"), lambda: op.Where(mask, zero, -math.inf))
    if not may_hold(bias, -math.inf):
        return bias, None
    empty = once(match, (mask, "empty"), lambda: op.Equal(op.ReduceMax(bias, [-1]), -math.inf))
    return (
        once(match, (mask, "bias"), lambda: op.Where(empty, zero, bias)),
        once(match, (mask, "live"), lambda: op.Where(empty, zero, 1)),
    )


WEB = Target(
    "web",
    fusions=TargetFusions(
        opset=runtime_fusions.OPSET,
        before_inference=[runtime_fusions.read_sums],
        preparing=runtime_fusions.PREPARING,
        rules=[spell_out_attention, *layers.RULES],
    ),
    integer_weights=IntegerWeights.MATMUL_NBITS,
    gathers_blocks=False,
    rounds_activations=False,
    serves_transformers_js=True,
    missing_types=(DataType.DOUBLE, DataType.BFLOAT16, DataType.INT16, DataType.UINT16),
)
