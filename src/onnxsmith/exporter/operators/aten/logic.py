"""Comparisons, logical and bitwise operators, and `where`."""

from __future__ import annotations

import operator
from collections.abc import Callable

from onnxsmith.exporter.operators.registry import OperatorKey, Scalar, aten, lowers, result_dtype
from onnxsmith.exporter.operators.support.dtypes import (
    cast,
    cast_like,
    dtype_of,
    is_bool,
    is_float,
    to_bool,
)
from onnxsmith.exporter.operators.support.numerics import is_finite, sign_bit
from onnxsmith.exporter.operators.support.shapes import full, shape
from onnxsmith.ir import DataType, Value
from onnxsmith.ops import op

Binary = Callable[[Value, Value], Value]


@lowers(aten.eq, promote="common")
def equal(a: Value, b: Scalar) -> Value:
    return op.Equal(a, cast_like(b, a))


@lowers(aten.ne, aten.not_equal, promote="common")
def not_equal(a: Value, b: Scalar) -> Value:
    return ~equal(a, b)


def _register_comparison(compare: Binary, *operators: OperatorKey) -> None:
    @lowers(*operators, promote="common")
    def ordering(a: Value, b: Scalar) -> Value:
        dtype = DataType.INT32 if is_bool(a) else a.dtype
        return compare(cast(a, dtype), cast(b, dtype))


_register_comparison(operator.lt, aten.lt, aten.less)
_register_comparison(operator.le, aten.le, aten.less_equal)
_register_comparison(operator.gt, aten.gt, aten.greater)
_register_comparison(operator.ge, aten.ge, aten.greater_equal)


def _register_bitwise(combine: Binary, *operators: OperatorKey) -> None:
    @lowers(*operators, promote="result")
    def bitwise(a: Scalar, b: Scalar) -> Value:
        return combine(cast(a, result_dtype()), cast(b, result_dtype()))


def _shift(direction: str) -> Binary:
    def shift(x: Value, count: Value) -> Value:
        """Torch takes a count that is negative or too large to shift every bit out."""
        width = dtype_of(x).bitwidth
        x, count = cast(x, DataType.INT64), cast(count, DataType.INT64)
        in_range = (count >= 0) & (count < width)
        powers = [1 << place for place in range(63)]
        if direction == "left":
            return x * op.Gather([*powers, -(1 << 63), 0], op.Where(in_range, count, 64))
        last = count > 62
        divisor = op.Gather(powers, op.Where(in_range & ~last, count, 0))
        return op.Where(in_range & ~last, x // divisor, -cast(x < 0, DataType.INT64))

    return shift


_register_bitwise(operator.and_, aten.bitwise_and, aten.__and__)
_register_bitwise(operator.or_, aten.bitwise_or, aten.__or__)
_register_bitwise(operator.xor, aten.bitwise_xor, aten.__xor__)
_register_bitwise(_shift("left"), aten.bitwise_left_shift, aten.__lshift__)
_register_bitwise(_shift("right"), aten.bitwise_right_shift, aten.__rshift__)
lowers(aten.bitwise_not)(operator.invert)
lowers(aten.logical_not)(lambda x: ~to_bool(x))
lowers(aten.logical_and)(lambda a, b: to_bool(a) & to_bool(b))
lowers(aten.logical_or)(lambda a, b: to_bool(a) | to_bool(b))
lowers(aten.logical_xor)(lambda a, b: to_bool(a) ^ to_bool(b))


@lowers(
    aten.where.self,
    aten.where.ScalarSelf,
    aten.where.ScalarOther,
    aten.where.Scalar,
    promote="result",
    keep=("condition",),
)
def choose(condition: Value, a: Scalar, b: Scalar) -> Value:
    condition, a, b = to_bool(condition), cast(a, result_dtype()), cast(b, result_dtype())
    return (condition & a) | (~condition & b) if is_bool(a) else op.Where(condition, a, b)


def _register_float_test(
    test: Callable[[Value], Value], *operators: OperatorKey, otherwise: bool = False
) -> None:
    lowers(*operators)(
        lambda x: test(x) if is_float(x) else full(shape(x), otherwise, DataType.BOOL)
    )


_register_float_test(op.IsNaN, aten.isnan)
_register_float_test(op.IsInf, aten.isinf)
_register_float_test(lambda x: op.IsInf(x, detect_negative=0), aten.isposinf)
_register_float_test(lambda x: op.IsInf(x, detect_positive=0), aten.isneginf)
_register_float_test(is_finite, aten.isfinite, otherwise=True)
lowers(aten.isreal)(lambda x: full(shape(x), True, DataType.BOOL))


@lowers(aten.signbit)
def signbit(x: Value) -> Value:
    return x & False if is_bool(x) else sign_bit(x)


@lowers(aten.isclose)
def isclose(a: Value, b: Value, rtol: float, atol: float, equal_nan: bool) -> Value:
    same = op.Equal(a, b)
    if not is_float(a):
        a, b = cast(a, DataType.FLOAT), cast(b, DataType.FLOAT)
    elif equal_nan:
        same = same | (op.IsNaN(a) & op.IsNaN(b))
    error = op.Abs(a - b)
    return same | ((error < float("inf")) & (error <= op.Abs(b * rtol) + atol))
