"""GroupQueryAttention where there is a cache, and MultiHeadAttention elsewhere.

Both are given the graph's own mask, as a bias, so padding and windows keep their meaning.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxsmith.ir import DataType, Dim, Value
from onnxsmith.ops import op
from onnxsmith.optimizer.fusions import masks
from onnxsmith.optimizer.fusions.operands import once
from onnxsmith.optimizer.rules.graph_queries import made_by
from onnxsmith.optimizer.runtime_fusions.causality import hides_the_future
from onnxsmith.optimizer.runtime_fusions.common import KERNEL_TYPES, runtime, typed
from onnxsmith.rewriter import Match, get_dim, rule, same_dim, same_shape

_HEADS_LAST = [0, 2, 1, 3]


def _cached_attention(
    q: Value, k: Value, v: Value, past_k: Value, past_v: Value, mask: Value, axis: int,
    **attributes: Any,
) -> tuple[Value, Value, Value]:  # fmt: skip
    keys, values = op.Concat(past_k, k, axis=axis), op.Concat(past_v, v, axis=axis)
    return op.Attention(q, keys, values, mask, **attributes), keys, values


@rule(_cached_attention, since=23)
def fuse_group_query_attention(
    q: Any, k: Any, v: Any, past_k: Value, past_v: Value, mask: Value | None, axis: int,
    attributes: dict[str, float], match: Match,
) -> tuple[Value, ...] | None:  # fmt: skip
    if axis not in (2, -2) or not _is_plain(q, k, v, attributes) or mask is None:
        return None
    (batch, heads, new, width), past = q.shape, get_dim(past_k, 2)
    if not (same_shape(k, v) and same_dim(k.shape[2], new) and same_dim(get_dim(past_v, 2), past)):
        return None
    if width % 8 or not match.can_compute(batch, new, past):
        return match.decline("the head size is no multiple of 8, or the lengths are not known")
    total = past + new
    if not hides_the_future(mask, new, total):
        return match.decline("the operator is causal, and the mask is not known to be")
    bias, live = _bias(match, mask, q, total)
    # Given these lengths, the operator takes any batch in any step, and reads every position.
    last, length = (_per_row(match, size, batch) for size in (total - 1, new))
    result, keys, values = runtime.GroupQueryAttention(
        *(_joined_and_rotated(match, q), _joined_and_rotated(match, k), _joined(v)),
        *(past_k, past_v, last, _int32(match, total), None, None, None),
        *(bias, None, None, None, None, None, length),
        num_heads=heads,
        kv_num_heads=k.shape[1],
        scale=attributes.get("scale"),
    )
    return _apart(result, q, live), *map(typed, (keys, values), match.outputs[1:])


@rule(lambda q, k, v, mask, **attributes: op.Attention(q, k, v, mask, **attributes), since=23)
def fuse_multi_head_attention(
    q: Any, k: Any, v: Any, mask: Value | None, attributes: dict[str, float], match: Match
) -> Value | None:
    if not (_is_plain(q, k, v, attributes) and q.dtype == DataType.FLOAT):
        return None
    if not (k.shape[1] == q.shape[1] and same_shape(k, v)):
        return None
    if mask is not None and not match.can_compute(q.shape[2], k.shape[2]):
        return None
    bias, live = (None, None) if mask is None else _bias(match, mask, q, k.shape[2])
    if all(made_by(x, "Transpose") for x in (k, v)):  # the operator also takes their heads apart
        k, v = _joined(k), _joined(v)
    result = runtime.MultiHeadAttention(
        _joined(q), k, v, None, None, bias, num_heads=q.shape[1], scale=attributes.get("scale")
    )
    return _apart(result, q, live)


def _is_plain(q: Any, k: Any, v: Any, attributes: dict[str, float]) -> bool:
    """Whether the heads are apart and of known sizes, and no attribute asks for anything more.

    GroupQueryAttention has a `softcap` too, but the WebGPU provider ignores it.
    """
    if q.dtype not in KERNEL_TYPES or not q.rank == k.rank == v.rank == 4:
        return False
    harmless = {"scale", "q_num_heads", "kv_num_heads", "softmax_precision"}
    asks_more = any(x and x != -1 for name, x in attributes.items() if name not in harmless)
    is_known = all(isinstance(x.shape[axis], int) for x in (q, k, v) for axis in (1, 3))
    return is_known and not asks_more and bool(same_dim(q.shape[0], k.shape[0]))


def _joined(x: Any) -> Value:
    return op.Reshape(op.Transpose(x, perm=_HEADS_LAST), [0, 0, x.shape[1] * x.shape[3]])


def _apart(result: Value, q: Any, live: Value | None) -> Value:
    batch, heads, length, width = q.shape
    typed(result, q, (batch, length, heads * width))
    if live is not None and live.rank == 3:
        result, live = result * live, None
    result = op.Transpose(op.Reshape(result, [0, 0, heads, width]), perm=_HEADS_LAST)
    return result if live is None else result * live


def _bias(match: Match, mask: Value, q: Any, keys: Dim) -> tuple[Value, Value | None]:
    """The mask as numbers, and a factor that is 0 for the queries that it leaves no key.

    These operators may give NaN there, and Attention gives zeros.
    """
    sizes, zero = (q.shape[2], keys), np.zeros((), q.dtype.numpy())

    def shared(name: str, build: Callable[[], Value]) -> Value:
        return once(match, (name, mask, sizes, q.dtype), build)

    def numbers() -> Value:
        made = op.Where(mask, zero, -math.inf) if mask.dtype == DataType.BOOL else mask
        is_whole = made.rank == 4 and same_shape((made.shape or ())[2:], sizes)
        return made if is_whole else op.Expand(made, [1, 1, *sizes])

    def factor() -> Value:
        made = op.Where(empty, zero, 1)
        return op.Squeeze(made, [1]) if get_dim(made, 1) == 1 else made

    bias = shared("numbers", numbers)
    held = None if mask.dtype == DataType.BOOL else masks.extremes(mask)
    if held is not None and -math.inf not in held:
        return bias, None
    empty = shared("empty", lambda: op.Equal(op.ReduceMax(bias, [-1]), -math.inf))
    return shared("bias", lambda: op.Where(empty, 0, bias)), shared("live", factor)


def _int32(match: Match, size: Dim | tuple[Dim]) -> Value:
    return once(match, size, lambda: match.builder.literal(size, DataType.INT32))


def _per_row(match: Match, size: Dim, batch: Dim) -> Value:
    return once(match, (size, batch), lambda: op.Expand(_int32(match, (size,)), [batch]))


def _joined_and_rotated(match: Match, x: Any) -> Value:
    """`x` with its heads joined. A rotation moves after the join, so that the transposes cancel.

    GroupQueryAttention could rotate too, but the WebGPU provider ignores its `position_ids`, and
    each row of a padded batch has positions of its own.
    """
    rotation = made_by(x, "RotaryEmbedding")
    if rotation is None or rotation.input(3) is not None:
        return _joined(x)
    if rotation.attributes.get("rotary_embedding_dim"):
        return _joined(x)
    batch, heads, new, width = x.shape

    def flat(table: Value | None) -> Value:  # the graph computes a row for each token of this call
        return once(match, (table, "flat"), lambda: op.Reshape(table, [-1, width // 2]))

    def row_numbers() -> Value:
        return op.Reshape(op.Range(0, batch * new, 1), [batch, new])

    rotated = runtime.RotaryEmbedding(
        _joined(rotation.inputs[0]),
        once(match, (batch, new, "rows"), row_numbers),
        flat(rotation.inputs[1]),
        flat(rotation.inputs[2]),
        interleaved=rotation.attributes.get("interleaved") or None,
    )
    return typed(rotated, x, (batch, new, heads * width))


RULES = [fuse_group_query_attention, fuse_multi_head_attention]
