"""The operators of `torch.onnx.ops`. Eager PyTorch decides where ONNX's text differs."""

from __future__ import annotations

from collections.abc import Sequence

from onnxsmith.exporter.operators.nn.attention import attention, bias_of, repeated_heads, scores_of
from onnxsmith.exporter.operators.registry import Float, lowers
from onnxsmith.exporter.operators.support.axes import permuted
from onnxsmith.exporter.operators.support.dtypes import cast, cast_like
from onnxsmith.exporter.operators.support.shapes import rank, reshape, shape
from onnxsmith.ir import DataType, Dim, Value, dims
from onnxsmith.ops import op


def _heads_apart(x: Value, heads: Dim) -> Value:
    batch, length, width = shape(x)
    return permuted(reshape(x, [batch, length, heads, width // heads]), [0, 2, 1, 3])


@lowers("onnx::Attention")
def onnx_attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    *,
    is_causal: bool,
    kv_num_heads: Dim,
    q_num_heads: Dim,
    qk_matmul_output_mode: int,
    scale: Float | None,
    softcap: float,
    softmax_precision: int | None,
) -> Sequence[Value]:
    if merged := rank(q) == 3:
        q, k, v = map(_heads_apart, (q, k, v), (q_num_heads, kv_num_heads, kv_num_heads))
    k = k if past_key is None else op.Concat(past_key, k, axis=2)
    v = v if past_value is None else op.Concat(past_value, v, axis=2)
    batch, heads, length, _ = shape(q)
    raw = scores_of(q, repeated_heads(k, heads), scale)
    masked = raw if mask is None and not is_causal else raw + bias_of(q, k, mask, is_causal)
    capped = op.Tanh(masked / softcap) * softcap if softcap > 0 else masked
    precise = cast(capped, DataType(softmax_precision) if softmax_precision else None)
    weights = cast_like(op.Softmax(precise, axis=-1), q)
    if softcap or softmax_precision or qk_matmul_output_mode:
        result = weights @ repeated_heads(v, heads)
    else:
        result = attention(q, k, v, mask, 0.0, is_causal, scale=scale, enable_gqa=True)
    if merged:
        result = reshape(permuted(result, [0, 2, 1, 3]), [batch, length, heads * shape(v)[3]])
    return result, k, v, (raw, masked, capped, weights)[qk_matmul_output_mode]


@lowers("onnx::RotaryEmbedding")
def rotary_embedding(*inputs: Value | None, **attributes: Dim) -> Value:
    given = {name: int(dims.static(number)) for name, number in attributes.items() if number}
    return op.RotaryEmbedding(*inputs, **given)
