"""Sorting, and the statistics that read a sorted axis. NaN is larger than everything."""

from __future__ import annotations

import math

from onnxsmith.exporter.operators.aten.concatenation import roll
from onnxsmith.exporter.operators.aten.scattering import tally
from onnxsmith.exporter.operators.registry import (
    Results,
    Scalar,
    Unsupported,
    aten,
    lowers,
    request,
)
from onnxsmith.exporter.operators.support.axes import (
    at_least_1d,
    concatenated,
    flat,
    moved,
    positions,
    replaced,
)
from onnxsmith.exporter.operators.support.axis_reductions import count_true
from onnxsmith.exporter.operators.support.constants import filled
from onnxsmith.exporter.operators.support.dtypes import cast, is_float
from onnxsmith.exporter.operators.support.shapes import axis_of, rank, reshape, shape
from onnxsmith.ir import DataType, Dim, Value, dims
from onnxsmith.ops import op

INT64 = DataType.INT64
Pair = tuple[Value, Value]


def _top_k(x: Value, k: Dim, dim: int, largest: bool) -> Pair:
    axis = axis_of(x, dim)
    if rank(x) == 0:
        return x, cast(0, INT64)
    if k == 0:  # which ONNX's checker rejects
        sizes = replaced(shape(x), axis, 0)
        return filled(sizes, 0, x.dtype), filled(sizes, 0, INT64)
    # ONNX Runtime keeps ties in order and takes NaN as the largest, as torch does.
    values, order = op.TopK(x, [k], axis=axis, largest=int(largest))
    return values, order


def _refusing_tied_indices(
    x: Value, values: Value, indices: Value
) -> tuple[Value, Value | Unsupported]:
    """Torch picks among equal elements in no set order, and integers are often equal."""
    reason = "torch's choice among equal integers cannot be repeated; use sort(stable=True)"
    return values, indices if is_float(x) else Unsupported(reason)


@lowers(aten.topk)
def topk(x: Value, k: Dim, dim: int, largest: bool, in_order: bool) -> Results:
    return _refusing_tied_indices(x, *_top_k(x, k, dim, largest))


@lowers(aten.sort.default, aten.sort.stable)
def sort(x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Pair:
    return _top_k(x, shape(x)[dim] if rank(x) else 1, dim, descending)


lowers(aten.argsort)(lambda *args, **options: sort(*args, **options)[1])
lowers(aten.msort)(lambda x: sort(x, 0)[0])


def _sorted_rows(x: Value, dim: int) -> Pair:
    """`x` sorted along `dim`, which becomes the last axis, and the order."""
    return sort(moved(at_least_1d(x), [dim], [-1]))


def _reduced_shape(x: Value, dim: int, keepdim: bool) -> tuple[Dim, ...]:
    if rank(x) == 0:
        return ()
    kept = [1] if keepdim else []
    return replaced(shape(x), axis_of(x, dim), *kept)


def _picked(rows: Pair, place: Dim | Value, sizes: tuple[Dim, ...]) -> list[Value]:
    """One element of each row: the same for all if `place` is a size, else each row's own."""
    take = op.GatherElements if isinstance(place, Value) else op.Gather
    return [reshape(take(part, place, axis=-1), sizes) for part in rows]


def _skips_nan() -> bool:
    return request.get().operator.overloadpacket in (aten.nanmedian, aten.nanquantile)


@lowers(aten.kthvalue)
def kthvalue(x: Value, k: Dim, dim: int, keepdim: bool) -> Results:
    return _refusing_tied_indices(
        x, *_picked(_sorted_rows(x, dim), k - 1, _reduced_shape(x, dim, keepdim))
    )


@lowers(aten.median.dim, aten.nanmedian.dim)
def median(x: Value, dim: int, keepdim: bool) -> list[Value]:
    rows = _sorted_rows(x, dim)
    length = shape(rows[0])[-1]
    place: Dim | Value = (length - 1) // 2
    if is_float(x):
        numbers = count_true(~op.IsNaN(rows[0]), -1, True)
        if _skips_nan():
            place = op.Where(numbers > 0, (numbers - 1) / 2, place)
        else:
            place = op.Where(numbers < length, numbers, place)
    return _picked(rows, place, _reduced_shape(x, dim, keepdim))


@lowers(aten.median.default, aten.nanmedian.default)
def median_of_all(x: Value) -> Value:
    x = flat(x)
    (length,) = shape(x)
    if_empty = filled([dims.maximum(1 - length, 0)], math.nan, x.dtype)
    return median(concatenated([x, if_empty], 0), 0, keepdim=False)[0]


def run_starts(x: Value) -> Value:
    """Which elements differ from the one before them on the last axis."""
    return ~op.Equal(x, roll(x, [1], [-1])) | op.Equal(positions(shape(x)[-1]), 0)


def run_numbers(starts: Value) -> Value:
    return op.CumSum(cast(starts, INT64), rank(starts) - 1) - 1


@lowers(aten.mode)
def mode(x: Value, dim: int, keepdim: bool) -> Results:
    rows = _sorted_rows(x, dim)
    runs = run_numbers(run_starts(rows[0]))
    longest = op.ArgMax(tally(runs, shape(runs)[-1]), axis=rank(runs) - 1)
    last = count_true(runs <= longest, -1, True) - 1
    return _refusing_tied_indices(x, *_picked(rows, last, _reduced_shape(x, dim, keepdim)))


@lowers(aten.quantile, aten.nanquantile)
def quantile(x: Value, q: Scalar, dim: int | None, keepdim: bool, *, interpolation: str) -> Value:
    q = cast(q, x.dtype)
    if dim is not None:
        sizes = _reduced_shape(x, dim, keepdim)
    else:
        sizes = (1,) * rank(x) if keepdim else ()
    rows, _ = sort(flat(x)) if dim is None else _sorted_rows(x, dim)
    length, numbers = shape(rows)[-1], count_true(~op.IsNaN(rows), -1, True)
    ranks = flat(q) * cast(op.Max(numbers - 1, 0), x.dtype)
    if not _skips_nan():
        ranks = op.Where(numbers < length, cast(length - 1, x.dtype), ranks)

    def at(place: Value) -> Value:
        return op.GatherElements(rows, cast(place, INT64), axis=-1)

    if rounding := {"lower": op.Floor, "higher": op.Ceil, "nearest": op.Round}.get(interpolation):
        found = at(rounding(ranks))
    else:
        low, high = at(op.Floor(ranks)), at(op.Ceil(ranks))
        share = ranks - op.Floor(ranks) if interpolation == "linear" else cast(0.5, x.dtype)
        found = op.Where(share < 0.5, low + share * (high - low), high - (high - low) * (1 - share))
    return reshape(moved(found, [-1], [0]), [*shape(q), *sizes])
