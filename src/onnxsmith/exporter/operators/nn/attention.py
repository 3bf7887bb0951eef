"""Scaled dot-product attention. A query that may attend to no key gives zeros."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxsmith.exporter.operators.nn.dropout import dropout
from onnxsmith.exporter.operators.registry import (
    Float,
    Results,
    aten,
    lowers,
    request,
    require_at_least,
)
from onnxsmith.exporter.operators.support.axes import replaced, transposed
from onnxsmith.exporter.operators.support.axis_reductions import log_sum_exp
from onnxsmith.exporter.operators.support.dtypes import (
    cast_like,
    finfo,
    is_bool,
    to_working_dtype,
    widen,
)
from onnxsmith.exporter.operators.support.numerics import INF, is_number, where
from onnxsmith.exporter.operators.support.shapes import expand, full, rank, reshape, shape
from onnxsmith.ir import DataType, Dim, Value, dims
from onnxsmith.ops import current_builder, op
from onnxsmith.ops.fused_types import FUSED_TYPES
from onnxsmith.rewriter.attention_masks import LOWEST, above_lowest, is_exact


@lowers(aten.scaled_dot_product_attention)
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    dropout_p: Float = 0.0,
    is_causal: bool = False,
    *,
    scale: Float | None = None,
    enable_gqa: bool = False,
) -> Value:
    if is_number(dropout_p, 0) and _fits_operator(q, k, v, mask, scale):
        if mask is not None:
            mask = bias_of(q, k, mask, is_causal) if is_causal or not is_bool(mask) else mask
            mask = mask if is_bool(mask) else _with_live_rows(mask)
            mask = expand(mask, [*shape(mask)[:-2], shape(q)[2], shape(k)[2]])
        for size in (*shape(q), shape(k)[2]):
            require_at_least(size, 1, "ONNX Runtime's Attention takes no empty tensor")
        causal = 1 if is_causal and mask is None else None
        return op.Attention(q, k, v, mask, is_causal=causal, scale=scale)
    if enable_gqa:
        k, v = (repeated_heads(x, shape(q)[-3]) for x in (k, v))
    weights, live = _weights(q, k, mask, is_causal, scale)
    result = dropout(weights, dropout_p) @ v
    return result if live is None else result * live


def _with_live_rows(bias: Value) -> Value:
    """ONNX Runtime gives zeros for a row of the lowest finite number, where torch attends."""
    if bias.dtype != DataType.FLOAT16 or is_exact(bias):
        return above_lowest(bias)
    # Torch adds in float32, where the scores survive. Softmax ignores a shift of the whole row.
    peak = op.ReduceMax(bias, [-1]) if rank(bias) else bias
    return bias - op.Max(peak, float(finfo(bias).min))


def _fits_operator(q: Value, k: Value, v: Value, mask: Value | None, scale: Float | None) -> bool:
    """Attention broadcasts only the mask, reads a scale of 0 as none, and takes its root."""
    if current_builder().opset_version < 23 or q.dtype not in FUSED_TYPES:
        return False
    if not rank(q) == rank(k) == rank(v) == 4 or any(0 in shape(x) for x in (q, k, v)):
        return False
    (batch, heads, *_), (k_batch, groups, *_) = shape(q), shape(k)
    return (
        (batch, groups) == (k_batch, shape(v)[1])
        and shape(v)[0] == batch
        and dims.divide_exactly(heads, groups) is not None
        and (mask is None or mask.dtype in (DataType.BOOL, q.dtype))
        and (scale is None or (isinstance(scale, float) and scale > 0))
    )


def repeated_heads(x: Value, heads: Dim) -> Value:
    """Keys or values with each head repeated for the query heads that share it."""
    if (groups := shape(x)[-3]) in (heads, 1):
        return x
    copies = op.Expand(op.Unsqueeze(x, [rank(x) - 2]), [heads // groups, 1, 1])
    return reshape(copies, replaced(shape(x), rank(x) - 3, heads))


def bias_of(q: Value, k: Value, mask: Value | None, is_causal: bool) -> Value:
    """What is added to the scores. It reads only sizes of `q` and `k`, so layers share it."""
    if mask is not None:
        mask = where(mask, 0, -INF, q.dtype) if is_bool(mask) else cast_like(mask, q)
        if not is_causal:
            return mask
    future = op.Trilu(full([shape(q)[-2], shape(k)[-2]], -INF, q.dtype), 1)
    return future if mask is None else mask + future


def scores_of(q: Value, k: Value, scale: Float | None) -> Value:
    if scale is None and isinstance(width := shape(q)[-1], int):
        scale = 1 / math.sqrt(width or 1)
    elif scale is None:
        scale = op.Reciprocal(op.Sqrt(to_working_dtype(dims.maximum(width, 1))))
    # Scaling the queries keeps half-precision products in range.
    return (q if is_number(scale, 1) else q * cast_like(scale, q)) @ transposed(k)


def _weights(
    q: Value, k: Value, mask: Value | None, is_causal: bool, scale: Float | None
) -> tuple[Value, Value | None]:
    """The attention weights, and a factor that is 0 for the queries whose mask hides every key."""
    scores, live = scores_of(q, k, scale), None
    if mask is not None:
        bias = bias_of(q, k, mask, is_causal)
        peak = op.ReduceMax(bias, [-1]) if rank(bias) else bias
        # OpenVINO's maximum is never below the lowest finite number.
        is_plain = is_bool(mask) and not is_causal and q.dtype == DataType.FLOAT
        dead = op.LessOrEqual(peak, LOWEST) if is_plain else op.Equal(peak, -INF)
        scores, live = scores + where(dead, 0, bias), where(dead, 0, 1, q.dtype)
    elif is_causal:
        scores = scores + bias_of(q, k, None, True)
    return op.Softmax(scores, axis=-1), live


@lowers(aten._scaled_dot_product_attention_math)
def attention_with_weights(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    dropout_p: Float,
    is_causal: bool,
    kept: Value | None,
    *,
    scale: Float | None,
    enable_gqa: bool,
) -> Sequence[Value]:
    if enable_gqa:
        k, v = (repeated_heads(x, shape(q)[-3]) for x in (k, v))
    weights, live = _weights(q, k, mask, is_causal, scale)
    weights = weights if live is None else weights * live
    if kept is None:
        weights = dropout(weights, dropout_p)
    elif dropout_p:
        weights = weights * cast_like(kept, weights)
        return weights @ v / (1 - dropout_p), weights
    return weights @ v, weights


@lowers(aten._scaled_dot_product_flash_attention_for_cpu)
def flash_attention_for_cpu(
    q: Value,
    k: Value,
    v: Value,
    dropout_p: Float,
    is_causal: bool,
    *,
    attn_mask: Value | None,
    scale: Float | None,
) -> Sequence[Value]:
    result = attention(q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=True)
    q, k = widen(q), widen(repeated_heads(k, shape(q)[-3]))
    scores = scores_of(q, k, scale)
    if attn_mask is not None or is_causal:
        scores = scores + bias_of(q, k, attn_mask, is_causal)
    totals = log_sum_exp(scores, -1)
    return result, where(op.Equal(totals, -INF), 0, totals)


@lowers(aten._scaled_dot_product_flash_attention.default)
def flash_attention(
    q: Value,
    k: Value,
    v: Value,
    dropout_p: Float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: Float | None,
) -> Results:
    result = attention(q, k, v, None, dropout_p, is_causal, scale=scale, enable_gqa=True)
    return result, *[None] * 8  # the rest serves the backward pass


@lowers(aten._scaled_dot_product_efficient_attention, aten._scaled_dot_product_cudnn_attention)
def efficient_attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    compute_log_sumexp: bool,
    dropout_p: Float,
    is_causal: bool,
    return_debug_mask: bool = False,
    *,
    scale: Float | None,
) -> Results:
    result = attention(q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=True)
    return result, *[None] * (len(request.get().dtypes) - 1)
