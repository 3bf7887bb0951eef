"""Reducing over axes as torch does, whatever ONNX Runtime makes of NaN, int64 and empty tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TypeAlias

from onnxsmith.exporter.operators.support.axes import replaced, with_shape
from onnxsmith.exporter.operators.support.dtypes import (
    cast,
    cast_like,
    dtype_of,
    is_bool,
    is_float,
    to_bool,
    widen,
)
from onnxsmith.exporter.operators.support.numerics import NAN, where
from onnxsmith.exporter.operators.support.shapes import axis_of, rank, reshape, shape
from onnxsmith.ir import DataType, Dim, Value, dims
from onnxsmith.ops import Op, op

Axes: TypeAlias = int | Sequence[int] | None  # as in torch, None or an empty list means all

# ONNX Runtime adds up in order, so the error of a float32 sum grows with its length.
_SHORT_SUM = 1 << 14
_BLOCK = 1 << 10  # a longer one is a sum of sums of at most this many
_UNROLLED_FACTORS = 8


def axes_of(x: Value, dim: Axes) -> list[int]:
    chosen = [dim] if isinstance(dim, int) else dim
    if not chosen or rank(x) == 0:
        return list(range(rank(x)))
    return sorted(axis_of(x, axis) for axis in chosen)


def count_of(x: Value, dim: Axes) -> Dim:
    """How many elements go into each result."""
    return dims.product(shape(x)[axis] for axis in axes_of(x, dim))


def reduce(operator: Op, x: Value, dim: Axes, keepdim: bool) -> Value:
    axes = axes_of(x, dim)
    if not axes:
        return x
    return operator(x, None if len(axes) == rank(x) else axes, keepdims=int(keepdim))


def merged_axes(x: Value, dim: Axes) -> tuple[Value, int]:
    """`x` with the chosen axes merged into one, and that axis."""
    axes = axes_of(x, dim)
    if len(axes) == 1:
        return x, axes[0]
    others = [axis for axis in range(rank(x)) if axis not in axes]
    moved = x if others + axes == sorted(others + axes) else op.Transpose(x, perm=others + axes)
    return reshape(moved, [*(shape(x)[axis] for axis in others), count_of(x, dim)]), len(others)


def with_kept_axes(result: Value, x: Value, dim: Axes, keepdim: bool) -> Value:
    """The `result` of reducing `x`, with the reduced axes put back if they are to be kept."""
    axes = axes_of(x, dim)
    return op.Unsqueeze(result, axes) if keepdim and axes else result


def is_long_sum(x: Value, dim: Axes) -> bool:
    return x.dtype != DataType.DOUBLE and not dims.less_equal(count_of(x, dim), _SHORT_SUM)


def _long_total(x: Value, dim: Axes, keepdim: bool) -> Value:
    """Sum each run of neighbouring axes as one axis: the last run here, and then the others."""
    axes, sizes = axes_of(x, dim), shape(x)
    first = last = axes[-1]
    while first - 1 in axes:
        first -= 1
    before, after = sizes[:first], sizes[last + 1 :]
    merged = reshape(x, [*before, dims.product(sizes[first : last + 1]), *after])
    if is_long_sum(merged, first):
        merged = op.ReduceSum(_in_blocks(merged, first), [first + 1], keepdims=0)
    result = op.ReduceSum(merged, [first], keepdims=int(keepdim))
    if keepdim and last > first:
        result = op.Unsqueeze(result, list(range(first, last)))
    earlier = [axis for axis in axes if axis < first]
    return total(result, earlier, keepdim) if earlier else result


def _in_blocks(x: Value, axis: int) -> Value:
    """`x` with an axis split in two, of which the second is short. Zeros fill it up."""
    sizes, length = shape(x), shape(x)[axis]
    blocks = length // _BLOCK + 1
    width = length // blocks + 1
    if isinstance(length, int):
        even = (n for n in range(_BLOCK, _BLOCK // 16, -1) if length % n == 0)
        width = next(even, width)
        blocks = dims.ceildiv(length, width)
    if blocks * width != length:
        pads = replaced([0] * 2 * len(sizes), len(sizes) + axis, blocks * width - length)
        x = with_shape(op.Pad(x, list(pads)), replaced(sizes, axis, blocks * width))
    return reshape(x, replaced(sizes, axis, blocks, width))


def _is_small(x: Value) -> bool:
    """Whether int64 values are known to be sizes, or to have come from a narrower type."""
    node = x.producer()
    source = node.inputs[0] if node and node.op_type == "Cast" else None
    return x.symbolic is not None or (source is not None and dtype_of(source).bitwidth < 64)


def total(x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    if is_float(x) and is_long_sum(x, dim):
        return cast_like(_long_total(widen(x), dim, keepdim), x)
    if is_float(x):
        return reduce(op.ReduceSum, x, dim, keepdim)
    wide = cast(x, DataType.INT64)
    if _is_small(wide):
        return cast_like(reduce(op.ReduceSum, wide, dim, keepdim), x)
    high = wide / 2**32  # ONNX Runtime sums integers in float64, so each half goes on its own
    parts = [reduce(op.ReduceSum, part, dim, keepdim) for part in (high, wide - high * 2**32)]
    return cast_like(parts[0] * 2**32 + parts[1], x)


def count_true(mask: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return total(cast(mask, DataType.INT64), dim, keepdim)


def average(x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    count = count_of(x, dim)
    if dims.less_equal(1, count) and not is_long_sum(x, dim):
        return reduce(op.ReduceMean, x, dim, keepdim)
    wide = widen(x)
    return cast_like(
        total(wide, dim, keepdim) / cast_like(count, wide), x
    )  # the mean of nothing is NaN


def product(x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    if is_bool(x):
        return all_true(x, dim, keepdim)
    if is_float(x) or x.symbolic is not None:
        return reduce(op.ReduceProd, x, dim, keepdim)
    # ONNX Runtime's ReduceProd takes integers through float64, and does not wrap round.
    factors, axis = merged_axes(cast(x, DataType.INT64), dim)
    sizes = list(shape(factors))
    if isinstance(count := sizes[axis], int) and 0 < count <= _UNROLLED_FACTORS:
        result = functools.reduce(op.Mul, (op.Gather(factors, i, axis=axis) for i in range(count)))
    else:
        sizes[axis] = 1
        padded = op.Concat(op.Expand(cast_like(1, factors), sizes), factors, axis=axis)
        result = op.Gather(op.CumProd(padded, axis), -1, axis=axis)
    return cast_like(with_kept_axes(result, x, dim, keepdim), x)


def any_true(x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return reduce(op.ReduceMax, cast(to_bool(x), DataType.INT32), dim, keepdim) > 0


def all_true(x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return to_bool(reduce(op.ReduceMin, cast(to_bool(x), DataType.INT32), dim, keepdim))


def extreme(x: Value, dim: Axes = None, keepdim: bool = False, *, largest: bool = True) -> Value:
    """The largest or smallest element, which is NaN if any is."""
    if is_bool(x):
        return (any_true if largest else all_true)(x, dim, keepdim)
    result = reduce(op.ReduceMax if largest else op.ReduceMin, x, dim, keepdim)
    return where(any_true(op.IsNaN(x), dim, keepdim), NAN, result) if is_float(x) else result


def log_sum_exp(x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    peak = reduce(op.ReduceMax, x, dim, True)
    peak = where(op.IsInf(peak), 0, peak)
    result = op.Log(total(op.Exp(x - peak), dim, True)) + peak
    axes = axes_of(x, dim)
    return op.Squeeze(result, axes) if axes and not keepdim else result
