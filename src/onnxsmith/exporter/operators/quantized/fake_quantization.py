"""Fake quantization and PT2E's operators, as QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

from typing import NamedTuple

from onnxsmith.exporter.operators.registry import Scalar, Unsupported, aten, lowers, result_dtype
from onnxsmith.exporter.operators.support.axes import flat, unsqueezed
from onnxsmith.exporter.operators.support.axis_reductions import extreme
from onnxsmith.exporter.operators.support.dtypes import (
    cast,
    cast_like,
    dtype_of,
    highest,
    is_float,
    lowest,
    widen,
)
from onnxsmith.exporter.operators.support.shapes import axis_of, expand, numel, rank, reshape, shape
from onnxsmith.ir import DataType, Dim, Value
from onnxsmith.ops import op

FLOAT, BYTES = DataType.FLOAT, (DataType.UINT8, DataType.INT8)


class Grid(NamedTuple):
    """The numbers `(q - zero) * scale` for whole q from `low` to `high`.

    With an `axis`, scale and zero are vectors along it. Otherwise they broadcast.
    """

    scale: Value
    zero: Value
    low: int | Value
    high: int | Value
    axis: int | None = None

    def spread(self, x: Value) -> tuple[Value, Value]:
        """The scale and the zero point as floats that broadcast over `x`."""
        after = range(1, 0 if self.axis is None else rank(x) - self.axis)
        return unsqueezed(self.scale, after), unsqueezed(cast(self.zero, FLOAT), after)

    def suits_onnx(self, dtype: DataType) -> bool:
        is_regular = self.axis is not None or rank(self.scale) == 0
        return dtype in BYTES and is_regular and not is_float(self.zero)


def _per_tensor(scale: Scalar, zero: Scalar, low: int | Value, high: int | Value) -> Grid:
    return Grid(reshape(cast(scale, FLOAT), []), reshape(cast(zero, None), []), low, high)


def _per_channel(
    x: Value, scale: Value, zero: Value | None, axis: int, low: int | Value, high: int | Value
) -> Grid:
    zero = expand(cast(0, None), shape(scale)) if zero is None else zero
    return Grid(flat(cast(scale, FLOAT)), flat(zero), low, high, axis_of(x, axis))


def _per_row(scale: Value, zero: Value | None, low: int, high: int) -> Grid:
    return Grid(cast(scale, FLOAT), cast(0 if zero is None else zero, None), low, high)


def _levels(x: Value, grid: Grid) -> Value:
    scale, zero = grid.spread(x)
    steps = x * op.Reciprocal(scale)
    levels = op.Round(steps + zero) if is_float(grid.zero) else op.Round(steps) + zero
    return op.Min(op.Max(levels, cast_like(grid.low, x)), cast_like(grid.high, x))


def quantize(x: Value, grid: Grid, dtype: DataType) -> Value:
    x = cast(x, FLOAT)
    if dtype.is_floating_point():
        raise Unsupported(f"it quantizes to {dtype}")
    if not grid.suits_onnx(dtype):
        return _levels(x, grid)
    scale, zero = grid.spread(x)
    # A narrower range is clipped first, so that runtimes still see the two nodes as a pair.
    if not (isinstance(grid.low, int) and grid.low <= lowest(dtype)):
        x = op.Max(x, (cast_like(grid.low, x) - zero) * scale)
    if not (isinstance(grid.high, int) and grid.high >= highest(dtype)):
        x = op.Min(x, (cast_like(grid.high, x) - zero) * scale)
    return op.QuantizeLinear(x, grid.scale, cast(grid.zero, dtype), axis=grid.axis)


def dequantize(q: Value, grid: Grid) -> Value:
    if grid.suits_onnx(dtype_of(q)):
        return op.DequantizeLinear(q, grid.scale, cast_like(grid.zero, q), axis=grid.axis)
    scale, zero = grid.spread(q)
    return (cast(q, FLOAT) - zero) * scale


def _fake(x: Value, grid: Grid) -> Value:
    fitting = (t for t in BYTES if lowest(t) <= grid.low and grid.high <= highest(t))
    return dequantize(quantize(x, grid, next(fitting, DataType.INT32)), grid)


@lowers(aten.fake_quantize_per_tensor_affine)
def fake_per_tensor(x: Value, scale: Scalar, zero: Scalar, low: int, high: int) -> Value:
    return _fake(x, _per_tensor(scale, zero, low, high))


@lowers(aten.fake_quantize_per_channel_affine, "quantized_decomposed::fake_quant_per_channel")
def fake_per_channel(x: Value, scale: Value, zero: Value, axis: int, low: int, high: int) -> Value:
    return _fake(x, _per_channel(x, scale, zero, axis, low, high))


lowers(aten.fake_quantize_per_tensor_affine_cachemask)(lambda *args: (fake_per_tensor(*args), None))
lowers(aten.fake_quantize_per_channel_affine_cachemask)(
    lambda *args: (fake_per_channel(*args), None)
)


def _learnt_zero(zero: Value, low: int, high: int) -> Value:
    return cast(op.Clip(op.Round(zero), low, high), DataType.INT64)


@lowers(aten._fake_quantize_learnable_per_tensor_affine)
def learnt_per_tensor(x: Value, scale: Value, zero: Value, low: int, high: int, _: float) -> Value:
    return fake_per_tensor(x, scale, _learnt_zero(zero, low, high), low, high)


@lowers(aten._fake_quantize_learnable_per_channel_affine)
def learnt_per_channel(
    x: Value, scale: Value, zero: Value, axis: int, low: int, high: int, _: float
) -> Value:
    return fake_per_channel(x, scale, _learnt_zero(zero, low, high), axis, low, high)


@lowers("quantized_decomposed::quantize_per_tensor")
def quantize_per_tensor(
    x: Value, scale: Scalar, zero: Scalar, low: int | Value, high: int | Value, dtype: DataType
) -> Value:
    return quantize(x, _per_tensor(scale, zero, low, high), result_dtype())


@lowers("quantized_decomposed::dequantize_per_tensor")
def dequantize_per_tensor(
    q: Value,
    scale: Scalar,
    zero: Scalar,
    low: int | Value,
    high: int | Value,
    dtype: DataType,
    *,
    out_dtype: DataType | None,
) -> Value:
    return dequantize(q, _per_tensor(scale, zero, low, high))


@lowers("quantized_decomposed::quantize_per_channel")
def quantize_per_channel(
    x: Value, scale: Value, zero: Value, axis: int, low: int, high: int, dtype: DataType
) -> Value:
    return quantize(x, _per_channel(x, scale, zero, axis, low, high), result_dtype())


@lowers("quantized_decomposed::dequantize_per_channel")
def dequantize_per_channel(
    q: Value,
    scale: Value,
    zero: Value | None,
    axis: int,
    low: int,
    high: int,
    dtype: DataType,
    *,
    out_dtype: DataType | None,
) -> Value:
    return dequantize(q, _per_channel(q, scale, zero, axis, low, high))


@lowers("quantized_decomposed::quantize_per_token")
def quantize_per_token(
    x: Value, scale: Value, zero: Value, low: int, high: int, dtype: DataType
) -> Value:
    return _levels(cast(x, FLOAT), _per_row(scale, cast(zero, FLOAT), low, high))


lowers("quantized_decomposed::dequantize_per_token")(
    lambda q, *args: dequantize(q, _per_row(*args[:4]))
)


def _per_group(x: Value, scale: Value, size: Dim) -> Value:
    """`x` with one row for each group of `size` elements."""
    size = shape(x)[-1] if shape(scale)[-1] == 1 else size
    return reshape(x, [numel(scale), size])


def _column(x: Value) -> Value:
    return reshape(x, [numel(x), 1])


@lowers("quantized_decomposed::quantize_per_channel_group")
def quantize_groups(
    x: Value, scale: Value, zero: Value, low: int, high: int, dtype: DataType, size: int
) -> Value:
    zero = _column(zero)
    levels = quantize_per_token(_per_group(x, scale, size), _column(scale), zero, low, high, dtype)
    return reshape(levels, shape(x))


@lowers("quantized_decomposed::dequantize_per_channel_group")
def dequantize_groups(
    q: Value,
    scale: Value,
    zero: Value | None,
    low: int,
    high: int,
    dtype: DataType,
    size: int,
    out_dtype: DataType,
) -> Value:
    zero = None if zero is None else _column(zero)
    rows = _per_group(q, scale, size)
    return reshape(dequantize(rows, _per_row(_column(scale), zero, low, high)), shape(q))


lowers("quantized_decomposed::convert_element_type")(cast)


def _range_with_zero(x: Value, dim: int | None = None) -> tuple[Value, Value]:
    x, keepdim = widen(x), dim is not None
    return op.Min(extreme(x, dim, keepdim, largest=False), 0), op.Max(extreme(x, dim, keepdim), 0)


def _affine(ends: tuple[Value, Value], low: int, high: int, eps: float) -> tuple[Value, Value]:
    scale = op.Max((ends[1] - ends[0]) / (high - low), eps)
    return scale, op.Clip(low - op.Round(ends[0] / scale), low, high)


@lowers("quantized_decomposed::choose_qparams")
def choose_affine(x: Value, low: int, high: int, eps: float, dtype: DataType) -> list[Value]:
    return [flat(part) for part in _affine(_range_with_zero(x), low, high, eps)]


@lowers("quantized_decomposed::choose_qparams_symmetric")
def choose_symmetric(x: Value, low: int, high: int, eps: float, dtype: DataType) -> list[Value]:
    scale = op.Max(extreme(op.Abs(widen(x))) / ((high - low) / 2), eps)
    return [flat(scale), cast([128 if dtype == DataType.UINT8 else 0], None)]


@lowers("quantized_decomposed::choose_qparams_per_token_asymmetric")
@lowers("quantized_decomposed::_choose_qparams_per_token_asymmetric_impl")
def choose_per_token(x: Value, dtype: DataType) -> tuple[Value, Value]:
    return _affine(_range_with_zero(x, -1), -128, 127, 2.0**-23)


lowers(aten._int_mm)(op.MatMulInteger)
