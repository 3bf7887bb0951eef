"""Finding values: in sorted sequences, in sets, and among their equals."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from onnxsmith.exporter.operators.aten.indexing import true_positions
from onnxsmith.exporter.operators.aten.scattering import tally
from onnxsmith.exporter.operators.aten.sorting import run_numbers, run_starts, sort
from onnxsmith.exporter.operators.registry import Results, Scalar, aten, lowers
from onnxsmith.exporter.operators.support.axes import flat, moved, unsqueezed
from onnxsmith.exporter.operators.support.axis_reductions import any_true
from onnxsmith.exporter.operators.support.constants import filled
from onnxsmith.exporter.operators.support.dtypes import cast, dtype_of
from onnxsmith.exporter.operators.support.padding import pad_constant
from onnxsmith.exporter.operators.support.shapes import numel, rank, reshape, shape
from onnxsmith.ir import DataType, Value, dims
from onnxsmith.ops import loop, op

INT64 = DataType.INT64
_FEW = 32  # up to this many candidates, comparing with each is quicker than a search


def _bisect(rows: Value, wanted: Value, lies_before: Callable[[Value, Value], Value]) -> Value:
    """For each wanted value, how many elements of its sorted row lie before it."""
    length = shape(rows)[-1]
    rows = pad_constant(rows, [0, 1], 0)  # a finished search may look one past the end

    def halve(_: Value, low: Value, high: Value) -> list[Value]:
        middle = (low + high) / 2
        go_right = lies_before(op.GatherElements(rows, middle, axis=-1), wanted) & (low < high)
        return [op.Where(go_right, middle + 1, low), op.Where(go_right, high, middle)]

    if isinstance(length, int):
        steps: int | Value = length.bit_length()
    else:
        steps = cast(op.Log(cast(length + 1, DataType.FLOAT)) / math.log(2), INT64) + 2
    return loop(steps, halve, [filled(shape(wanted), end, INT64) for end in (0, length)])[0]


@lowers(aten.searchsorted, promote="common", keep=["sorter"])
def searchsorted(
    rows: Value,
    wanted: Scalar,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    wanted = cast(wanted, rows.dtype)
    if sorter is not None:
        rows = op.GatherElements(rows, sorter, axis=-1)
    beyond = op.Greater if right or side == "right" else op.GreaterOrEqual
    found = _bisect(rows, flat(wanted) if rank(rows) == 1 else wanted, lambda a, b: ~beyond(a, b))
    return reshape(found, shape(wanted))


@lowers(aten.bucketize, promote="common")
def bucketize(x: Scalar, boundaries: Value, *, out_int32: bool, right: bool) -> Value:
    return searchsorted(boundaries, x, right=right)


@lowers(aten.isin, promote="common")
def isin(x: Scalar, candidates: Scalar, *, assume_unique: bool, invert: bool) -> Value:
    dtype = next(operand.dtype for operand in (x, candidates) if isinstance(operand, Value))
    x, candidates = cast(x, dtype), flat(cast(candidates, dtype))
    if dims.less_equal(numel(candidates), _FEW):
        found = any_true(op.Equal(unsqueezed(x, [-1]), candidates), -1)
    else:
        ordered, _ = sort(candidates)
        below, up_to = (_bisect(ordered, flat(x), test) for test in (op.Less, op.LessOrEqual))
        found = reshape(below < up_to, shape(x))
    return ~found if invert else found


def _runs(x: Value, axis: int, starts: Value) -> tuple[Value, Value, Value]:
    """The first of each run along an axis, the run of each element, and the runs' lengths."""
    firsts, runs = true_positions(starts), run_numbers(starts)
    return op.Gather(x, firsts, axis=axis), runs, tally(runs, numel(firsts))


def _asked(results: Sequence[Value], inverse: bool, counts: bool) -> list[Value | None]:
    return [results[0], results[1] if inverse else None, results[2] if counts else None]


def _distinct(x: Value) -> tuple[Value, Value, Value]:
    """Not ONNX's Unique, because torch counts each NaN as a value of its own."""
    ordered, order = sort(flat(x))
    values, runs, counts = _runs(ordered, 0, run_starts(ordered))
    return values, reshape(op.ScatterElements(runs, order, runs), shape(x)), counts


@lowers(aten._unique2)
def unique(x: Value, in_order: bool, inverse: bool, counts: bool) -> list[Value | None]:
    return _asked(_distinct(x), inverse, counts)


lowers(aten._unique)(lambda x, in_order, inverse: unique(x, in_order, inverse, False)[:2])


@lowers(aten.unique_dim)
def unique_slices(x: Value, dim: int, in_order: bool, *asked: bool) -> list[Value]:
    axis = dim % rank(x)
    ranks = _distinct(x)[1] if dtype_of(x).is_floating_point() else cast(x, INT64)
    _, firsts, inverse, counts = op.Unique(ranks, axis=axis, _outputs=4)
    return [op.Gather(x, firsts, axis=axis), inverse, counts]


@lowers(aten.unique_consecutive)
def unique_consecutive(x: Value, inverse: bool, counts: bool, dim: int | None) -> Results:
    is_flat = rank(x) == 0 or (rank(x) == 1 and dim == 0)  # torch reads that as no dim
    if dim is not None and not is_flat:
        return unique_consecutive_slices(x, dim)
    values, runs, lengths = _runs(flat(x), 0, run_starts(flat(x)))
    return _asked([values, reshape(runs, shape(x)), lengths], inverse, counts)


@lowers(aten.unique_dim_consecutive)
def unique_consecutive_slices(x: Value, dim: int, *asked: bool) -> tuple[Value, Value, Value]:
    columns = op.Flatten(moved(x, [dim], [-1]), axis=rank(x) - 1)
    return _runs(x, dim % rank(x), any_true(run_starts(columns), 0))
