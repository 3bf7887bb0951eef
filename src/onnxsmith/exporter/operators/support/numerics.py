"""Floating-point care that elementwise operators and reductions share."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import ml_dtypes
import numpy as np

from onnxsmith.exporter.operators.registry import working_dtype
from onnxsmith.exporter.operators.support.common import cast, dtype_of
from onnxsmith.ir import DataType, Value
from onnxsmith.ops import op

HALVES = (DataType.FLOAT16, DataType.BFLOAT16)
INF, NAN = math.inf, math.nan


def is_float(x: Value) -> bool:
    return dtype_of(x).is_floating_point()


def is_bool(x: Value) -> bool:
    return x.dtype == DataType.BOOL


def finfo(x: Value) -> Any:
    return ml_dtypes.finfo(dtype_of(x).numpy())


def is_number(x: Any, number: float) -> bool:
    """Whether an argument that may be computed in the graph is this plain number."""
    return isinstance(x, int | float) and x == number


def widen(x: Any) -> Any:
    return cast(x, DataType.FLOAT) if isinstance(x, Value) and x.dtype in HALVES else x


def precise(x: Any) -> Value:
    """A number, dim or value in float32, or in float64 where the call has that type."""
    return cast(x, working_dtype())


def widened(function: Callable[..., Any]) -> Callable[..., Any]:
    """Work on half-precision tensors in float32, as torch does, so that they round only once."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return function(*map(widen, args), **{name: widen(x) for name, x in kwargs.items()})

    return wrapper


def like(x: Any, other: Value) -> Value:
    """A number, dim or value in the element type of `other`."""
    return cast(x, other.dtype)


def truth(x: Value) -> Value:
    return cast(x, DataType.BOOL)


def where(condition: Value, a: Any, b: Any, dtype: DataType | None = None) -> Value:
    """Where, which takes numbers too. ONNX Runtime keeps the sign of a zero only in `b`."""
    dtype = dtype or (a.dtype if isinstance(a, Value) else b.dtype)
    return op.Where(condition, cast(a, dtype), cast(b, dtype))


def is_finite(x: Value) -> Value:
    return op.Abs(x) < INF


def sign_bit(x: Value) -> Value:
    """Whether `x` is negative or -0.0, whose reciprocal is -inf."""
    return op.Min(x, op.Reciprocal(x)) < 0 if is_float(x) else x < 0


def with_sign(magnitude: Any, x: Value) -> Value:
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


def lowest(dtype: DataType) -> Any:
    return -INF if dtype.is_floating_point() else int(np.iinfo(dtype.numpy()).min)


def highest(dtype: DataType) -> Any:
    return INF if dtype.is_floating_point() else int(np.iinfo(dtype.numpy()).max)
