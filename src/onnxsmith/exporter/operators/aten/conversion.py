"""Changes of element type."""

from __future__ import annotations

import functools

from onnxsmith.exporter.operators.aten.slicing import unbind
from onnxsmith.exporter.operators.aten.views import unflatten
from onnxsmith.exporter.operators.registry import aten, lowers, result_dtype
from onnxsmith.exporter.operators.support.axes import flatten, unsqueezed
from onnxsmith.exporter.operators.support.broadcasting import broadcast_to
from onnxsmith.exporter.operators.support.dtypes import cast, dtype_of
from onnxsmith.exporter.operators.support.shapes import shape
from onnxsmith.ir import DataType, Value
from onnxsmith.ops import op


@lowers(aten.to, aten._to_copy, aten.type_as)
def to(x: Value, *target: object, **options: object) -> Value:
    return cast(x, result_dtype())


@lowers(aten.copy.default)
def copy(x: Value, source: Value) -> Value:
    return broadcast_to(cast(source, x.dtype), shape(x))


@lowers(aten.view.dtype, aten.view_copy.dtype)
def reinterpret(x: Value, dtype: DataType) -> Value:
    """The same bytes as another type. Only floats need BitCast, which came with opset 26."""
    if (old := dtype_of(x)) == dtype:
        return x
    bits = op.BitCast(x, to=_integer(old)) if old.is_floating_point() else x
    if old.bitwidth > dtype.bitwidth:
        bits = _split_bits(cast(bits, DataType.INT64), old.bitwidth, dtype.bitwidth)
    elif old.bitwidth < dtype.bitwidth:
        bits = _join_bits(cast(bits, DataType.INT64), old.bitwidth, dtype.bitwidth)
    bits = cast(bits, _integer(dtype))
    return op.BitCast(bits, to=dtype) if dtype.is_floating_point() else bits


def _integer(dtype: DataType) -> DataType:
    return DataType[f"INT{dtype.bitwidth}"]


def _split_bits(x: Value, wide: int, narrow: int) -> Value:
    pieces = unsqueezed(x, [-1]) // [1 << shift for shift in range(0, wide, narrow)]
    return flatten(pieces, -2, -1)


def _join_bits(x: Value, narrow: int, wide: int) -> Value:
    highest, *lower = unbind(unflatten(x, -1, [-1, wide // narrow]), -1)[::-1]
    return functools.reduce(lambda a, b: a * 2**narrow + b % 2**narrow, lower, highest)
