"""Floating-point care that elementwise operators and reductions share."""

from __future__ import annotations

import math
from collections.abc import Iterable

from onnxsmith.exporter.operators.registry import Scalar
from onnxsmith.exporter.operators.support.dtypes import cast, is_float
from onnxsmith.ir import DataType, Value
from onnxsmith.ops import op

INF, NAN = math.inf, math.nan


def is_number(x: object, number: float) -> bool:
    """Whether an argument that may be computed in the graph is this plain number."""
    return isinstance(x, int | float) and x == number


def where(condition: Value, a: Scalar, b: Scalar, dtype: DataType | None = None) -> Value:
    """A Where that takes numbers too. ONNX Runtime keeps the sign of a zero only in `b`."""
    dtype = dtype or next(x.dtype for x in (a, b) if isinstance(x, Value))
    return op.Where(condition, cast(a, dtype), cast(b, dtype))


def is_finite(x: Value) -> Value:
    return op.Abs(x) < INF


def sign_bit(x: Value) -> Value:
    """Whether `x` is negative or -0.0, whose reciprocal is -inf."""
    return op.Min(x, op.Reciprocal(x)) < 0 if is_float(x) else x < 0


def with_sign(magnitude: Scalar, x: Value) -> Value:
    return magnitude * where(sign_bit(x), -1, 1, x.dtype)


def trunc(x: Value) -> Value:
    return op.Where(x > 0, op.Floor(x), op.Ceil(x))


def log1p_exp(x: Value) -> Value:
    """log(1 + exp(x)), which never overflows."""
    if x.dtype != DataType.DOUBLE:
        return op.Softplus(x)
    return op.Relu(x) + op.Log1p(op.Exp(-op.Abs(x)))  # ONNX Runtime has no Softplus for float64


def polynomial(x: Value, coefficients: Iterable[float]) -> Value:
    """Horner's rule. The coefficients run from the constant term up."""
    *lower, highest = map(float, coefficients)
    total = x * highest + lower.pop()
    for coefficient in reversed(lower):
        total = total * x + coefficient
    return total


def nonzero_or_one(x: Value) -> Value:
    return where(op.Equal(x, 0), 1, x)
