"""Numbers as tensors, rounded and wrapped as torch stores them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxsmith import ir
from onnxsmith.exporter.operators.registry import Scalar, result_dtype
from onnxsmith.exporter.operators.support.dtypes import cast
from onnxsmith.exporter.operators.support.shapes import full
from onnxsmith.ir import DataType, Dim, Value


def element(number: Scalar, dtype: DataType) -> Value:
    """A number, dim or value as an element of `dtype`, truncated or wrapped as torch stores it."""
    if not isinstance(number, int | float):
        return cast(number, dtype)
    with np.errstate(all="ignore"):
        return ir.constant(np.array(number).astype(dtype.numpy()))


def filled(sizes: Sequence[Dim], number: Scalar, dtype: DataType | None = None) -> Value:
    """A tensor of one number, by default of the result's type."""
    return full(sizes, element(number, dtype or result_dtype()), None)
