"""The element type of a value, and casts between types."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import ml_dtypes
import numpy as np

from onnxsmith.exporter.operators.registry import Scalar, working_dtype
from onnxsmith.ir import DataType, Value
from onnxsmith.ops import current_builder, op

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")

HALVES = (DataType.FLOAT16, DataType.BFLOAT16)


def dtype_of(x: Value) -> DataType:
    return x.dtype or DataType.UNDEFINED


def cast(x: Scalar | complex | Sequence[Scalar], dtype: DataType | None) -> Value:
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


def finfo(x: Value) -> np.finfo[np.floating]:
    return ml_dtypes.finfo(dtype_of(x).numpy())


def lowest(dtype: DataType) -> float:
    return -math.inf if dtype.is_floating_point() else int(np.iinfo(dtype.numpy()).min)


def highest(dtype: DataType) -> float:
    return math.inf if dtype.is_floating_point() else int(np.iinfo(dtype.numpy()).max)


def cast_like(x: Scalar | complex, other: Value) -> Value:
    """A number, dim or value in the element type of `other`."""
    return cast(x, other.dtype)


def to_bool(x: Scalar) -> Value:
    return cast(x, DataType.BOOL)


def to_working_dtype(x: Scalar | Sequence[Scalar]) -> Value:
    """A number, dim or value in float32, or in float64 where the call has that type."""
    return cast(x, working_dtype())


def widen(x: Value) -> Value:
    """Half precision as float32, and any other type as it is."""
    return cast(x, DataType.FLOAT) if x.dtype in HALVES else x


def _widen_if_value(argument: Any) -> Any:
    return widen(argument) if isinstance(argument, Value) else argument


def widens_halves(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """Work on half-precision tensors in float32, as torch does, so that they round only once."""

    @functools.wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
        wide_args = map(_widen_if_value, args)
        wide_kwargs = {name: _widen_if_value(x) for name, x in kwargs.items()}
        return function(*wide_args, **wide_kwargs)

    return wrapper
