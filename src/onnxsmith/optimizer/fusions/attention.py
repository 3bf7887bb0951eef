"""Attention."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from onnxsmith.ir import DataType, Shape, Value
from onnxsmith.ops import op
from onnxsmith.ops.fused_types import FUSED_TYPES
from onnxsmith.optimizer.fusions import masks
from onnxsmith.optimizer.fusions.nans import nan_sources
from onnxsmith.optimizer.fusions.operands import factor, fits, is_last_axis, once
from onnxsmith.optimizer.rules.graph_queries import made_by
from onnxsmith.rewriter import Match, Pattern, either, get_dim, int_list, rule, same_dim, same_shape

_SWAP = [0, 1, 3, 2]


def _attention(
    q: Pattern,
    keys: Pattern,
    v: Pattern,
    times: Pattern,
    over: Pattern,
    cap: Pattern,
    bias: Pattern,
    mask: Pattern,
    keep: Pattern,
    drop: Pattern,
    fill: Pattern,
    axis: Pattern,
    to: Pattern,
) -> Pattern:
    scores = q @ keys
    scores = either(scores * times, scores / over, scores)
    scores = either(scores, op.Tanh(scores / cap) * cap)
    replaced = op.Where(keep, scores, fill), op.Where(drop, fill, scores)
    scores = either(scores, either(scores, scores + bias) + mask, *replaced)
    precise = op.Cast(op.Softmax(op.Cast(scores, to=DataType.FLOAT), axis=axis), to=to)
    plain = op.Softmax(scores, axis=axis)
    guarded = [op.Where(op.IsNaN(weights), 0, weights) for weights in (plain, precise)]
    return either(*(weights @ v for weights in (plain, precise, *guarded)))


@rule(_attention, since=23, exclusive=True)
def fuse_attention(
    q: Value,
    keys: Value,
    v: Value,
    times: Value | None,
    over: Value | None,
    cap: Value | None,
    bias: Value | None,
    mask: Value | None,
    keep: Value | None,
    drop: Value | None,
    fill: Value | None,
    axis: int,
    to: int | None,
    match: Match,
) -> Value | None:
    if not (_are_heads(q, keys, v) and is_last_axis(axis, q) and to in (None, q.dtype)):
        return match.decline("the operands are not known to be [batch, heads, sequence, size]")
    guarded = any(node.op_type == "IsNaN" for node in match.nodes)
    if (guarded or fill is not None) and _may_hide_nan(q, keys, v, match):
        return match.decline("the mask or the guard may hide NaN scores, which the operator shows")
    q, q_scale = _unscaled(q)
    keys, k_scale = _unscaled(keys)
    numbers = [1.0 if value is None else factor(value, q) for value in (times, over, cap)]
    multiplier, divisor, softcap = (math.nan if x is None else x for x in numbers)
    scale = q_scale * k_scale * multiplier / (divisor or math.nan)
    if not (1e-30 < scale < 1e30 and 0 < softcap < math.inf):
        return match.decline("the scale is not a positive constant")
    if fill is not None and (mask := _additive(match, q, keep, drop, fill)) is None:
        return match.decline("masked scores are not replaced by -inf or the lowest number")
    if bias is not None and (unbiased := mask) is not None:
        mask = once(match, (bias, mask, "sum"), lambda: bias + unbiased)
    if mask is not None and not (_broadcasts(mask, q) and masks.is_exact(mask)):
        return match.decline("the mask may enlarge the scores, or round them away")
    k = _transposed(keys)
    result = op.Attention(
        q,
        k,
        v,
        None if mask is None else masks.for_attention(match, mask, q, k),
        scale=float(np.float32(scale)),
        softcap=None if cap is None else softcap,
        softmax_precision=None if to in (None, DataType.FLOAT) else DataType.FLOAT,
    )
    return result if guarded or mask is None else masks.with_nan_rows(match, result, mask)


def _are_heads(q: Value, keys: Value, v: Value) -> bool:
    if q.dtype not in FUSED_TYPES or not q.rank == keys.rank == v.rank == 4:
        return False
    (batch, heads, *_), k_sizes, v_sizes = (value.shape or () for value in (q, keys, v))
    if any(size == 0 for value in (q, keys, v) for size in value.shape or ()):
        return False
    same_batch = same_dim(batch, k_sizes[0]) and same_shape(k_sizes[:2], v_sizes[:2])
    # A single key could be broadcast by the mask, which the operator does not do.
    same_length = k_sizes[3] != 1 or v_sizes[2] == 1
    return same_batch and same_length and fits(k_sizes[1], heads)


def _may_hide_nan(q: Value, keys: Value, v: Value, match: Match) -> bool:
    """A NaN that also reaches the values shows in the result, whatever becomes of the scores."""
    return not (nan_sources(q, match) | nan_sources(keys, match)) <= nan_sources(v, match)


def _unscaled(value: Value) -> tuple[Value, float]:
    """`value` as a tensor times a number."""
    if (node := made_by(value, "Mul", "Div")) is not None:
        divides = node.op_type == "Div"
        orders = [node.inputs] if divides else [node.inputs, node.inputs[::-1]]
        for tensor, other in orders:
            if tensor is not None and (number := factor(other, tensor)):
                return tensor, 1 / number if divides else number
    return value, 1.0


def _transposed(keys: Value) -> Value:
    node = made_by(keys, "Transpose")
    if node is None or (source := node.inputs[0]) is None or "perm" not in node.attributes:
        return op.Transpose(keys, perm=_SWAP)
    perm = [node.attributes["perm"][axis] for axis in _SWAP]
    return source if perm == sorted(perm) else op.Transpose(source, perm=perm)


def _broadcasts(mask: Value, q: Value) -> bool:
    """A mask with more keys than the scores cannot run, so only its other axes need a proof."""
    if not mask.shape or len(mask.shape) > 4:
        return False
    return all(
        fits(get_dim(mask, -back), get_dim(q, -back)) for back in range(2, len(mask.shape) + 1)
    )


def _additive(
    match: Match, q: Value, keep: Value | None, drop: Value | None, fill: Value
) -> Value | None:
    """A mask whose sum with a score is `fill`, as it is only if that absorbs every score."""
    if (number := factor(fill, q)) not in (-math.inf, masks.LOWEST):
        return None
    choice = (keep, 0, fill) if drop is None else (drop, fill, 0)
    return once(match, (keep, drop, number, q.dtype), lambda: op.Where(*choice))


@rule(
    lambda q, k, v, mask, k_grouped, k_merged, v_grouped, v_merged, k_zero, v_zero, **attributes: (
        op.Attention(
            q,
            op.Reshape(op.Expand(k, k_grouped), k_merged, allowzero=k_zero),
            op.Reshape(op.Expand(v, v_grouped), v_merged, allowzero=v_zero),
            mask,
            **attributes,
        )
    ),
    since=23,
)
def fuse_grouped_query(
    q: Value, k: Value, v: Value, mask: Value | None, attributes: dict[str, Any], match: Match
) -> Value | None:
    """The operator shares each key and value head among its query heads by itself."""
    pairs = list(zip((k, v), match.root.inputs[1:]))
    if not (same_dim(get_dim(k, 1), get_dim(v, 1)) and all(_repeats(*pair) for pair in pairs)):
        return None
    attributes = {name: x for name, x in attributes.items() if not name.endswith("_num_heads")}
    return op.Attention(q, _ungrouped(k), _ungrouped(v), mask, **attributes)


def _repeats(single: Value, repeated: Value | None) -> bool:
    """Whether `repeated` is `single` with each head repeated along a new third axis."""
    reshape = made_by(repeated, "Reshape")
    expanded = reshape.inputs[0] if reshape else None
    if single.shape is None or len(single.shape) != 5 or single.shape[2] != 1:
        return False
    batch, heads, _, *rest = single.shape
    copies = get_dim(expanded, 2)
    if not (isinstance(heads, int) and isinstance(copies, int) and copies > 0):
        return False
    merged = batch, heads * copies, *rest
    return same_shape(expanded, (batch, heads, copies, *rest)) and same_shape(repeated, merged)


def _ungrouped(single: Value) -> Value:
    sizes, node = single.shape or (), made_by(single, "Unsqueeze", "Reshape")
    source = node.inputs[0] if node else None
    if source is not None and same_shape(source, sizes[:2] + sizes[3:]):
        return source
    return op.Squeeze(single, [2])


@rule(
    lambda x, flat, full, flat_zero, full_zero: op.Reshape(
        op.Transpose(op.Reshape(x, flat, allowzero=flat_zero), perm=[0, 2, 1]),
        full,
        allowzero=full_zero,
    ),
    since=14,
    exclusive=True,
)
def transpose_keys_directly(x: Value, flat: Value, full: Value, match: Match) -> Value | None:
    """Some exporters merge batch and heads to swap the last two axes, which hides the sizes."""
    inner, outer = _asked_shape(flat), _asked_shape(full)
    if x.shape is None or len(outer) != 4 or not same_shape(x.shape[-2:], inner[1:]):
        return None
    batch, heads, width, length = outer
    if not (same_shape(x.shape[-2:], (length, width)) and isinstance(heads, int) and heads > 0):
        return None
    sizes = batch, heads, length, width
    if not (same_dim(batch, x.shape[0]) and match.can_compute(*sizes)) or 0 in sizes:
        return None
    heads_apart = x if same_shape(x, sizes) else op.Reshape(x, sizes, allowzero=1)
    return op.Transpose(heads_apart, perm=_SWAP)


def _asked_shape(shape: Value) -> Shape:
    return shape.symbolic or tuple(int_list(shape) or ())


RULES = [transpose_keys_directly, fuse_attention, fuse_grouped_query]
