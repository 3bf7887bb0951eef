"""Operators that make a tensor from sizes and numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxsmith import ir
from onnxsmith.exporter.operators.registry import aten, lowers, request, result_dtype
from onnxsmith.exporter.operators.support.axes import positions, sized
from onnxsmith.exporter.operators.support.common import cast, dtype_of, full, shape
from onnxsmith.ir import DataType, Dim, Value, dims
from onnxsmith.ops import op

DOUBLE = DataType.DOUBLE


def element(number: Any, dtype: DataType) -> Value:
    """A number, dim or value as an element of `dtype`, truncated or wrapped as torch stores it."""
    if not isinstance(number, int | float):
        return cast(number, dtype)
    with np.errstate(all="ignore"):
        return ir.constant(np.array(number).astype(dtype.numpy()))


def filled(sizes: Sequence[Dim], number: Any, dtype: DataType | None = None) -> Value:
    """A tensor of one number, by default of the result's type."""
    return full(sizes, element(number, dtype or result_dtype()), None)


def _constant_family(number: int, plain: Sequence[Any], new: Sequence[Any], like: Any) -> None:
    lowers(*plain)(lambda sizes, *layout, dtype: filled(sizes, number))
    lowers(*new)(lambda x, sizes, *layout, dtype: filled(sizes, number))
    lowers(*like)(lambda x, dtype=None: filled(shape(x), number))


_constant_family(1, [aten.ones], [aten.new_ones], [aten.ones_like])
_constant_family(
    0,  # any value will do for memory that torch leaves unset
    [aten.zeros, aten.empty, aten.empty_strided, aten.empty_permuted],
    [aten.new_zeros, aten.new_empty, aten.new_empty_strided],
    [aten.zeros_like, aten.empty_like, aten.zero],
)
lowers(aten.full)(lambda sizes, number, dtype: filled(sizes, number))
lowers(aten.new_full)(lambda x, sizes, number, dtype: filled(sizes, number))
lowers(aten.full_like, aten.fill)(lambda x, number, dtype=None: filled(shape(x), number))
lowers(aten.scalar_tensor)(lambda number, dtype: filled((), number))


@lowers(aten.arange)
def arange(*given: Any, dtype: DataType | None) -> Value:
    start, end, step = {1: (0, *given, 1), 2: (*given, 1), 3: given}[len(given)]
    if result_dtype() == DataType.INT64:  # torch truncates the arguments for this type alone
        start, end, step = (_truncated(number) for number in (start, end, step))
    whole = [int(n) if isinstance(n, float) and n.is_integer() else n for n in (start, end, step)]
    if all(isinstance(number, Dim) for number in whole):
        return _whole_range(*whole)
    if all(isinstance(number, int | float) for number in whole):
        count: Any = math.ceil((end - start) / step)
    else:
        span = (cast(end, DOUBLE) - cast(start, DOUBLE)) / cast(step, DOUBLE)
        count = cast(op.Ceil(span), DataType.INT64)
    return cast(op.Range(0, count, 1), DOUBLE) * cast(step, DOUBLE) + cast(start, DOUBLE)


def _truncated(number: Any) -> Any:
    if isinstance(number, Value) and dtype_of(number).is_floating_point():
        return cast(number, DataType.INT64)
    return int(number) if isinstance(number, float | bool) else number


def _whole_range(start: Dim, end: Dim, step: Dim) -> Value:
    numbers = op.Range(start, end, step)
    if not isinstance(step, int):
        return numbers
    return sized(numbers, [dims.ceildiv(end - start, step)])  # torch refuses a backward range


@lowers(aten.linspace)
def linspace(start: Any, end: Any, steps: Dim, *, dtype: DataType | None = None) -> Value:
    """Each half is counted from its own end, so that both ends are exact."""
    if result_dtype().is_integer():
        start, end = element(start, result_dtype()), element(end, result_dtype())
    start, end, index = cast(start, DOUBLE), cast(end, DOUBLE), cast(positions(steps), DOUBLE)
    last = cast(dims.maximum(steps - 1, 1), DOUBLE)
    step = (end - start) / last
    in_first_half = index < cast(dims.maximum(steps // 2, 1), DOUBLE)
    return op.Where(in_first_half, start + step * index, end - step * (last - index))


@lowers(aten.logspace)
def logspace(start: Any, end: Any, steps: Dim, base: float, *, dtype: DataType | None) -> Value:
    return op.Pow(cast(base, DOUBLE), linspace(start, end, steps))


@lowers(aten.eye)
def eye(rows: Dim, columns: Dim | None = None, *, dtype: DataType | None) -> Value:
    return op.Equal(positions(rows, 1), positions(rows if columns is None else columns))


@lowers(aten.tril_indices, aten.triu_indices)
def triangle_indices(rows: Dim, columns: Dim, offset: int, *, dtype: DataType | None) -> Value:
    above = positions(columns) - positions(rows, 1)
    is_lower = request.get().operator.overloadpacket is aten.tril_indices
    return op.NonZero(above <= offset if is_lower else above >= offset)


def _window(length: Dim, periodic: bool, curve: Any) -> Value:
    """`curve` over points from 0 to 1. A window of one point is 1."""
    period = cast(dims.maximum(length - (not periodic), 1), DOUBLE)
    return op.Where(
        op.Equal(cast(length, DataType.INT64), 1),
        1.0,
        curve(cast(positions(length), DOUBLE) / period),
    )


def _cosine_window(length: Dim, periodic: bool, *weights: float) -> Value:
    def curve(x: Value) -> Any:
        terms = [w * op.Cos(x * (2 * math.pi * k)) for k, w in enumerate(weights[1:], 1)]
        return sum(terms, weights[0])

    return _window(length, periodic, curve)


@lowers(aten.hamming_window)
def hamming_window(
    length: Dim, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, *, dtype: Any
) -> Value:
    return _cosine_window(length, periodic, alpha, -beta)


@lowers(aten.hann_window)
def hann_window(length: Dim, periodic: bool = True, *, dtype: DataType | None) -> Value:
    return _cosine_window(length, periodic, 0.5, -0.5)


@lowers(aten.blackman_window)
def blackman_window(length: Dim, periodic: bool = True, *, dtype: DataType | None) -> Value:
    return _cosine_window(length, periodic, 0.42, -0.5, 0.08)


@lowers(aten.bartlett_window)
def bartlett_window(length: Dim, periodic: bool = True, *, dtype: DataType | None) -> Value:
    return _window(length, periodic, lambda x: 1.0 - op.Abs(x * 2.0 - 1.0))
