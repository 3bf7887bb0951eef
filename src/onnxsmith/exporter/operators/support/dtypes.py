"""The element type of a value, and casts between types."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from onnxsmith.exporter.operators.registry import working_dtype
from onnxsmith.ir import DataType, Value
from onnxsmith.ops import current_builder, op

HALVES = (DataType.FLOAT16, DataType.BFLOAT16)


def dtype_of(x: Value) -> DataType:
    return x.dtype or DataType.UNDEFINED


def cast(x: Any, dtype: DataType | None) -> Value:
    """A value, number, dim or list of them as a value of `dtype`."""
    if isinstance(x, int) and dtype is not None and dtype.is_integer():
        x = np.array(x).astype(dtype.numpy()).item()  # wraps round, as in torch
    if not isinstance(x, Value):
        return current_builder().literal(x, dtype)
    return x if dtype in (None, x.dtype) else op.Cast(x, to=dtype)


def is_float(x: Value) -> bool:
    return dtype_of(x).is_floating_point()


def is_bool(x: Value) -> bool:
    return x.dtype == DataType.BOOL


def finfo(x: Value) -> Any:
    return ml_dtypes.finfo(dtype_of(x).numpy())


def lowest(dtype: DataType) -> Any:
    return -math.inf if dtype.is_floating_point() else int(np.iinfo(dtype.numpy()).min)


def highest(dtype: DataType) -> Any:
    return math.inf if dtype.is_floating_point() else int(np.iinfo(dtype.numpy()).max)


def like(x: Any, other: Value) -> Value:
    """A number, dim or value in the element type of `other`."""
    return cast(x, other.dtype)


def truth(x: Value) -> Value:
    return cast(x, DataType.BOOL)


def precise(x: Any) -> Value:
    """A number, dim or value in float32, or in float64 where the call has that type."""
    return cast(x, working_dtype())


def widen(x: Any) -> Any:
    return cast(x, DataType.FLOAT) if isinstance(x, Value) and x.dtype in HALVES else x


def widened(function: Callable[..., Any]) -> Callable[..., Any]:
    """Work on half-precision tensors in float32, as torch does, so that they round only once."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return function(*map(widen, args), **{name: widen(x) for name, x in kwargs.items()})

    return wrapper
