"""Operators that make a tensor from sizes and numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from onnxsmith import ir
from onnxsmith.exporter.operators.registry import (
    Float,
    OperatorKey,
    Scalar,
    aten,
    lowers,
    request,
    result_dtype,
    working_dtype,
)
from onnxsmith.exporter.operators.support.axes import positions, with_shape
from onnxsmith.exporter.operators.support.constants import element, filled
from onnxsmith.exporter.operators.support.dtypes import cast, dtype_of, to_working_dtype
from onnxsmith.exporter.operators.support.shapes import shape
from onnxsmith.exporter.tensors import TORCH_TYPES, to_numpy
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.ir import DataType, Dim, SymbolicDim, Value, dims
from onnxsmith.ops import op

DOUBLE = DataType.DOUBLE
_FINEST_STEP = 1 << 10  # sums of whole multiples of its inverse do not round
_LONGEST_TABLE = 1 << 16  # up to this length, a fixed sequence is stored as torch computes it


def _register_constants(
    number: int,
    plain: Sequence[OperatorKey],
    new: Sequence[OperatorKey],
    like: Sequence[OperatorKey],
) -> None:
    lowers(*plain)(lambda sizes, *layout, dtype: filled(sizes, number))
    lowers(*new)(lambda x, sizes, *layout, dtype: filled(sizes, number))
    lowers(*like)(lambda x, dtype=None: filled(shape(x), number))


_register_constants(1, [aten.ones], [aten.new_ones], [aten.ones_like])
_register_constants(
    0,  # any value will do for memory that torch leaves unset
    [aten.zeros, aten.empty, aten.empty_strided, aten.empty_permuted],
    [aten.new_zeros, aten.new_empty, aten.new_empty_strided],
    [aten.zeros_like, aten.empty_like, aten.zero],
)
lowers(aten.full)(lambda sizes, number, dtype: filled(sizes, number))
lowers(aten.new_full)(lambda x, sizes, number, dtype: filled(sizes, number))
lowers(aten.full_like, aten.fill)(lambda x, number, dtype=None: filled(shape(x), number))
lowers(aten.scalar_tensor)(lambda number, dtype: filled((), number))


def _precomputed(length: Scalar | None, *numbers: Scalar) -> Value | None:
    """The call's result as a constant, if it is short and its arguments are plain `numbers`."""
    if not isinstance(length, int | float) or length > _LONGEST_TABLE:
        return None
    if not all(isinstance(number, int | float) for number in numbers):
        return None
    operator, dtype = request.get().operator.overloadpacket, TORCH_TYPES[result_dtype()]
    return ir.constant(to_numpy(operator(*numbers, dtype=dtype, device=torch.device("cpu"))))


def _precomputes(length_at: int) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Store the result as a constant if possible. The argument at `length_at` is its length."""

    def decorate(function: Callable[..., Value]) -> Callable[..., Value]:
        @functools.wraps(function)
        def lowering(*given: Scalar, dtype: DataType | None) -> Value:
            table = _precomputed(given[length_at], *given)
            return function(*given) if table is None else table

        return lowering

    return decorate


@lowers(aten.arange)
def arange(*given: Scalar, dtype: DataType | None) -> Value:
    start, end = (0, given[0]) if len(given) == 1 else given[:2]
    step = given[2] if len(given) == 3 else 1
    if result_dtype() == DataType.INT64:  # torch truncates the arguments for this type alone
        start, end, step = (_truncated(number) for number in (start, end, step))
    first, last, stride = (_int_if_whole(number) for number in (start, end, step))
    if isinstance(first, Dim) and isinstance(last, Dim) and isinstance(stride, Dim):
        return _whole_range(first, last, stride)
    count: Dim | Value | None = _exact_count(first, last, stride)
    if (table := _precomputed(count, *given)) is not None:
        return table
    # Torch counts in float64, and so must the graph where no integer form is exact.
    real = DOUBLE if count is None or result_dtype().is_integer() else working_dtype()
    if count is None:
        span = (cast(end, DOUBLE) - cast(start, DOUBLE)) / cast(step, DOUBLE)
        count = cast(op.Ceil(span), DataType.INT64)
    return cast(op.Range(0, count, 1), real) * cast(step, real) + cast(start, real)


def _int_if_whole(number: Scalar) -> Scalar:
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _exact_count(start: Scalar, end: Scalar, step: Scalar) -> Dim | None:
    """How many steps lead from a start to an end, unless that depends on rounding at run time."""
    if isinstance(start, Value) or isinstance(end, Value) or isinstance(step, Value | SymbolicDim):
        return None
    if isinstance(start, int | float) and isinstance(end, int | float):
        return math.ceil((end - start) / step)
    start, end, step = (_int_if_whole(number * _FINEST_STEP) for number in (start, end, step))
    if isinstance(start, Dim) and isinstance(end, Dim) and isinstance(step, int):
        return dims.ceildiv(end - start, step)
    return None


def _truncated(number: Scalar) -> Scalar:
    if isinstance(number, Value) and dtype_of(number).is_floating_point():
        return cast(number, DataType.INT64)
    return int(number) if isinstance(number, float | bool) else number


def _whole_range(start: Dim, end: Dim, step: Dim) -> Value:
    numbers = op.Range(start, end, step)
    if not isinstance(step, int):
        return numbers
    return with_shape(numbers, [dims.ceildiv(end - start, step)])  # torch refuses a backward range


def spaced(start: Scalar, end: Scalar, steps: Dim, dtype: DataType | None) -> Value:
    """Each half is counted from its own end, so that both ends are exact."""
    start, end, index = cast(start, dtype), cast(end, dtype), positions(steps)
    step = (end - start) / cast(dims.maximum(steps - 1, 1), dtype)
    rising = start + step * cast(index, dtype)
    falling = end - step * cast(op.Sub(steps - 1, index), dtype)
    return op.Where(index < dims.maximum(steps // 2, 1), rising, falling)


@lowers(aten.linspace)
@_precomputes(length_at=2)
def linspace(start: Scalar, end: Scalar, steps: Dim) -> Value:
    if not (dtype := result_dtype()).is_integer():
        return spaced(start, end, steps, dtype)
    return spaced(element(start, dtype), element(end, dtype), steps, DOUBLE)  # as torch truncates


@lowers(aten.logspace)
@_precomputes(length_at=2)
def logspace(start: Scalar, end: Scalar, steps: Dim, base: float) -> Value:
    if (dtype := result_dtype()).is_integer():
        exponents = spaced(element(start, dtype), element(end, dtype), steps, DOUBLE)
    else:
        exponents = spaced(start, end, steps, working_dtype())
    return op.Pow(cast(base, exponents.dtype), exponents)


@lowers(aten.eye)
def eye(rows: Dim, columns: Dim | None = None, *, dtype: DataType | None) -> Value:
    return op.Equal(positions(rows, 1), positions(rows if columns is None else columns))


@lowers(aten.tril_indices, aten.triu_indices)
def triangle_indices(rows: Dim, columns: Dim, offset: int, *, dtype: DataType | None) -> Value:
    above = positions(columns) - positions(rows, 1)
    is_lower = request.get().operator.overloadpacket is aten.tril_indices
    return op.NonZero(above <= offset if is_lower else above >= offset)


def _window(length: Dim, periodic: bool, curve: Callable[[Value], Float]) -> Value:
    """`curve` over points from 0 to 1. A window of one point is 1."""
    period = to_working_dtype(dims.maximum(length if periodic else length - 1, 1))
    return op.Where(
        op.Equal(cast(length, DataType.INT64), 1),
        1.0,
        curve(to_working_dtype(positions(length)) / period),
    )


def _cosine_window(length: Dim, periodic: bool, *weights: float) -> Value:
    def curve(x: Value) -> Float:
        terms = [w * op.Cos(x * (2 * math.pi * k)) for k, w in enumerate(weights[1:], 1)]
        return sum(terms, weights[0])

    return _window(length, periodic, curve)


@lowers(aten.hamming_window)
@_precomputes(length_at=0)
def hamming_window(
    length: Dim, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46
) -> Value:
    return _cosine_window(length, periodic, alpha, -beta)


@lowers(aten.hann_window)
@_precomputes(length_at=0)
def hann_window(length: Dim, periodic: bool = True) -> Value:
    return _cosine_window(length, periodic, 0.5, -0.5)


@lowers(aten.blackman_window)
@_precomputes(length_at=0)
def blackman_window(length: Dim, periodic: bool = True) -> Value:
    return _cosine_window(length, periodic, 0.42, -0.5, 0.08)


@lowers(aten.bartlett_window)
@_precomputes(length_at=0)
def bartlett_window(length: Dim, periodic: bool = True) -> Value:
    return _window(length, periodic, lambda x: 1.0 - op.Abs(x * 2.0 - 1.0))
