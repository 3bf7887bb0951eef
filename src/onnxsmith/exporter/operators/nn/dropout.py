"""Dropout. While it drops nothing, it returns the very tensor that it was given."""

from __future__ import annotations

from collections.abc import Sequence

from onnxsmith.exporter.operators.registry import Float, aten, decomposes, lowers
from onnxsmith.exporter.operators.support.dtypes import cast
from onnxsmith.exporter.operators.support.numerics import is_number
from onnxsmith.exporter.operators.support.shapes import full, shape
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.ir import DataType, Value
from onnxsmith.ops import op


@decomposes(aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
@decomposes(aten.dropout_, aten.feature_dropout_, aten.alpha_dropout_, aten.feature_alpha_dropout_)
def idle_dropout(x: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    return NotImplemented if train and p else x


@lowers(aten.native_dropout)
def dropout_with_mask(x: Value, p: Float, train: bool | None) -> Sequence[Value]:
    if train is False:
        return x, full(shape(x), True, DataType.BOOL)
    if is_number(p, 1):  # ONNX takes only a ratio below 1
        return x * 0, full(shape(x), False, DataType.BOOL)
    return op.Dropout(x, cast(p, DataType.FLOAT), True, _outputs=2)


@lowers(aten.dropout)
def dropout(x: Value, p: Float, train: bool = True) -> Value:
    return dropout_with_mask(x, p, train)[0] if train and not is_number(p, 0) else x


@lowers(aten.alpha_dropout)
def alpha_dropout(x: Value, p: float, train: bool) -> Value:
    """Dropped elements take SELU's lowest value; then mean and variance are restored."""
    if p == 1:
        return x * 0
    lowest = -1.7580993408473766
    kept = op.Where(dropout_with_mask(x, p, train)[1], x, lowest)
    return (kept - lowest * p) * ((1 - p) * (1 + p * lowest**2)) ** -0.5
