"""One-hot codes, counts and histograms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxsmith.exporter.lowering.axes import flat, positions, size_from, unsqueezed, window
from onnxsmith.exporter.lowering.common import cast, numel
from onnxsmith.exporter.lowering.creation import filled, linspace
from onnxsmith.exporter.lowering.registry import aten, lowers
from onnxsmith.exporter.lowering.scattering import scatter_add
from onnxsmith.exporter.lowering.searching import searchsorted
from onnxsmith.ir import DataType, Dim, Value
from onnxsmith.ops import op

INT64 = DataType.INT64


def _classes(labels: Value, at_least: Dim) -> Dim:
    """One more than the largest label."""
    return size_from(op.ReduceMax(op.Concat(flat(labels) + 1, [at_least], axis=0), keepdims=0))


@lowers(aten.one_hot)
def one_hot(labels: Value, classes: Dim) -> Value:
    classes = _classes(labels, 0) if classes == -1 else classes
    return op.Equal(unsqueezed(labels, [-1]), positions(classes))


def _totals(bins: Value, weights: Value | None, count: Dim) -> Value:
    return scatter_add(filled([count], 0), 0, bins, 1 if weights is None else flat(weights))


@lowers(aten.bincount)
def bincount(labels: Value, weights: Value | None, minlength: Dim) -> Value:
    labels = cast(labels, INT64)
    return _totals(labels, weights, _classes(labels, minlength))


def _range(x: Value, given: Sequence[Any] | None, margin: float) -> tuple[Value, Value]:
    """The given range, or else that of the data, widened by `margin` if it is a point."""
    if given is None:
        is_empty = op.Equal(cast(numel(x), INT64), 0)
        low = op.Where(is_empty, 0, op.ReduceMin(x, keepdims=0))
        high = op.Where(is_empty, 1, op.ReduceMax(x, keepdims=0))
    else:
        low, high = (cast(end, x.dtype) for end in given)
    extra = cast(op.Equal(low, high), x.dtype) * margin
    return low - extra, high + extra


def _binned(
    x: Value, bins: Value, weights: Value | None, count: Dim, low: Value, high: Value
) -> Value:
    """The last bin includes its upper edge. What lies outside goes to one more, and is dropped."""
    bins = op.Where((x >= low) & (x <= high), op.Min(bins, count - 1), count)
    return window(_totals(bins, weights, count + 1), 0, 0, count)


@lowers(aten.histc)
def histc(x: Value, count: Dim, least: Any, most: Any) -> Value:
    x = cast(flat(x), DataType.DOUBLE if x.dtype == DataType.DOUBLE else DataType.FLOAT)
    low, high = _range(x, None, 1.0)
    least, most = cast(least, x.dtype), cast(most, x.dtype)
    from_data = op.Equal(least, most)
    low, high = op.Where(from_data, low, least), op.Where(from_data, high, most)
    bins = cast((x - low) * cast(count, x.dtype) / (high - low), INT64)
    return _binned(x, bins, None, count, low, high)


@lowers(aten.histogram)
def histogram(
    x: Value, bins: Any, *, range: Any = None, weight: Value | None, density: bool
) -> tuple[Value, Value]:
    x = flat(x)
    if not isinstance(bins, Value):
        bins = cast(linspace(*_range(x, range, 0.5), bins + 1), x.dtype)
    count = numel(bins) - 1
    found = searchsorted(bins, x, right=True) - 1
    totals = _binned(x, found, weight, count, op.Gather(bins, 0), op.Gather(bins, -1))
    if density:
        widths = window(bins, 0, 1, count) - window(bins, 0, 0, count)
        totals = totals / op.ReduceSum(totals) / widths
    return totals, bins
