"""Comparisons, logical and bitwise operators, and `where`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from onnxsmith.exporter.operators.registry import aten, lowers, result_dtype
from onnxsmith.exporter.operators.support.dtypes import (
    cast,
    dtype_of,
    is_bool,
    is_float,
    like,
    truth,
)
from onnxsmith.exporter.operators.support.numerics import is_finite, sign_bit
from onnxsmith.exporter.operators.support.shapes import full, shape
from onnxsmith.ir import DataType, Value
from onnxsmith.ops import op

Binary = Callable[[Any, Any], Value]


@lowers(aten.eq, promote="common")
def equal(a: Value, b: Any) -> Value:
    return op.Equal(a, like(b, a))


@lowers(aten.ne, aten.not_equal, promote="common")
def not_equal(a: Value, b: Any) -> Value:
    return ~equal(a, b)


def _ordering(compare: Binary, *operators: Any) -> None:
    @lowers(*operators, promote="common")
    def ordering(a: Value, b: Any) -> Value:
        dtype = DataType.INT32 if is_bool(a) else a.dtype
        return compare(cast(a, dtype), cast(b, dtype))


_ordering(operator.lt, aten.lt, aten.less)
_ordering(operator.le, aten.le, aten.less_equal)
_ordering(operator.gt, aten.gt, aten.greater)
_ordering(operator.ge, aten.ge, aten.greater_equal)


def _bitwise(combine: Binary, *operators: Any) -> None:
    @lowers(*operators, promote="result")
    def bitwise(a: Any, b: Any) -> Value:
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


_bitwise(operator.and_, aten.bitwise_and, aten.__and__)
_bitwise(operator.or_, aten.bitwise_or, aten.__or__)
_bitwise(operator.xor, aten.bitwise_xor, aten.__xor__)
_bitwise(_shift("left"), aten.bitwise_left_shift, aten.__lshift__)
_bitwise(_shift("right"), aten.bitwise_right_shift, aten.__rshift__)
lowers(aten.bitwise_not)(operator.invert)
lowers(aten.logical_not)(lambda x: ~truth(x))
lowers(aten.logical_and)(lambda a, b: truth(a) & truth(b))
lowers(aten.logical_or)(lambda a, b: truth(a) | truth(b))
lowers(aten.logical_xor)(lambda a, b: truth(a) ^ truth(b))


@lowers(
    aten.where.self,
    aten.where.ScalarSelf,
    aten.where.ScalarOther,
    aten.where.Scalar,
    promote="result",
    keep=("condition",),
)
def choose(condition: Value, a: Any, b: Any) -> Value:
    condition, a, b = truth(condition), cast(a, result_dtype()), cast(b, result_dtype())
    return (condition & a) | (~condition & b) if is_bool(a) else op.Where(condition, a, b)


def _float_test(test: Callable[[Value], Value], *operators: Any, otherwise: bool = False) -> None:
    lowers(*operators)(
        lambda x: test(x) if is_float(x) else full(shape(x), otherwise, DataType.BOOL)
    )


_float_test(op.IsNaN, aten.isnan)
_float_test(op.IsInf, aten.isinf)
_float_test(lambda x: op.IsInf(x, detect_negative=0), aten.isposinf)
_float_test(lambda x: op.IsInf(x, detect_positive=0), aten.isneginf)
_float_test(is_finite, aten.isfinite, otherwise=True)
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
