"""One-hot codes, counts and histograms."""

from __future__ import annotations

from collections.abc import Sequence

from onnxsmith.exporter.operators.aten.creation import spaced
from onnxsmith.exporter.operators.aten.scattering import scatter_add
from onnxsmith.exporter.operators.aten.searching import searchsorted
from onnxsmith.exporter.operators.aten.slicing import unbind
from onnxsmith.exporter.operators.registry import Scalar, Unsupported, aten, lowers
from onnxsmith.exporter.operators.support.axes import (
    flat,
    narrowed,
    positions,
    size_from,
    unsqueezed,
)
from onnxsmith.exporter.operators.support.constants import filled
from onnxsmith.exporter.operators.support.dtypes import HALVES, cast, is_float
from onnxsmith.exporter.operators.support.shapes import numel, reshape
from onnxsmith.ir import DataType, Dim, Value, dims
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


def _range(x: Value, given: Sequence[Scalar] | None, margin: float) -> tuple[Value, Value]:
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
    points: Sequence[tuple[Value, Value, Value, Value]],
    counts: Sequence[Dim],
    weights: Value | None,
) -> Value:
    """Totals on a grid. Each axis has the coordinates, their bins, and its two outer edges.

    The last bin includes its upper edge. What lies outside goes to an extra bin, which is dropped.
    """
    cells: int | Value = 0
    inside: bool | Value = True
    for (x, bins, low, high), count in zip(points, counts):
        cells = op.Min(bins, count - 1) + cells * count
        inside = (x >= low) & (x <= high) & inside
    total = dims.product(counts)
    totals = _totals(op.Where(inside, cells, total), weights, total + 1)
    return reshape(narrowed(totals, 0, 0, total), counts)


@lowers(aten.histc)
def histc(x: Value, count: Dim, least: Scalar, most: Scalar) -> Value:
    if x.dtype in HALVES:
        raise Unsupported("torch rounds its bins in half precision; call .float() first")
    x = flat(x) if is_float(x) else cast(flat(x), DataType.DOUBLE)
    low, high = _range(x, None, 1.0)
    least, most = cast(least, x.dtype), cast(most, x.dtype)
    from_data = op.Equal(least, most)
    low, high = op.Where(from_data, low, least), op.Where(from_data, high, most)
    bins = cast((x - low) * cast(count, x.dtype) / (high - low), INT64)
    return _binned([(x, bins, low, high)], [count], None)


@lowers(aten.histogram)
def histogram(
    x: Value,
    bins: Dim | Value,
    *,
    range: Sequence[Scalar] | None = None,
    weight: Value | None,
    density: bool,
) -> tuple[Value, list[Value]]:
    return histogramdd(unsqueezed(flat(x), [1]), [bins], range, weight, density)


@lowers(aten.histogramdd)
def histogramdd(
    x: Value,
    bins: Dim | Value | list[Dim | Value],
    ranges: Sequence[Scalar] | None,
    weights: Value | None,
    density: bool,
) -> tuple[Value, list[Value]]:
    points, all_edges = [], []
    for axis, column in enumerate(map(flat, unbind(x, -1))):
        edges = bins[axis] if isinstance(bins, list) else bins
        if not isinstance(edges, Value):
            ends = _range(column, ranges and ranges[2 * axis : 2 * axis + 2], 0.5)
            edges = spaced(*ends, edges + 1, x.dtype)
        found = searchsorted(edges, column, right=True) - 1
        points.append((column, found, op.Gather(edges, 0), op.Gather(edges, -1)))
        all_edges.append(edges)
    counts = [numel(edges) - 1 for edges in all_edges]
    totals = _binned(points, counts, weights)
    if density:
        totals = totals / op.ReduceSum(totals)
        for axis, (edges, count) in enumerate(zip(all_edges, counts)):
            widths = narrowed(edges, 0, 1, count) - narrowed(edges, 0, 0, count)
            totals = totals / unsqueezed(widths, range(1, len(counts) - axis))
    return totals, all_edges
