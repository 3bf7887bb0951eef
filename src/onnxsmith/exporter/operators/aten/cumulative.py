"""Running sums, products and extremes, and differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxsmith.exporter.operators.aten.stable_math import logaddexp
from onnxsmith.exporter.operators.registry import aten, lowers
from onnxsmith.exporter.operators.support.dtypes import (
    cast,
    is_bool,
    is_float,
    widen,
    widens_halves,
)
from onnxsmith.exporter.operators.support.numerics import is_finite, where
from onnxsmith.exporter.operators.support.shapes import axis_of, expand, rank, reshape, shape
from onnxsmith.ir import DataType, Value, dims
from onnxsmith.ops import Op, loop, op

_SHORT_SUM = 1024


@lowers(aten.cumsum, promote="result")
def cumsum(x: Value, dim: int, *, dtype: DataType | None = None) -> Value:
    if rank(x) == 0:
        return x
    axis = axis_of(x, dim)
    is_short = dims.less_equal(shape(x)[axis], _SHORT_SUM)
    if is_short or not is_float(x) or x.dtype == DataType.DOUBLE:
        return op.CumSum(x, axis)
    return _compensated_sums(widen(x), axis, rounds=2)


def _compensated_sums(x: Value, axis: int, rounds: int) -> Value:
    """A long sum drifts, so what each step loses to rounding is summed too, and given back."""
    sums = op.CumSum(x, axis)
    if not rounds:
        return sums
    lost = x - (sums - op.CumSum(x, axis, exclusive=1))
    return sums + _compensated_sums(where(is_finite(sums), lost, 0), axis, rounds - 1)


@lowers(aten.cumprod, promote="result")
@widens_halves
def cumprod(x: Value, dim: int, *, dtype: DataType | None = None) -> Value:
    return op.CumProd(x, axis_of(x, dim)) if rank(x) else x


def _prefix_scan(
    combine: Callable[..., Sequence[Value]], starts: Sequence[Value], axis: int
) -> Sequence[Value]:
    """A prefix scan in log2(n) rounds, each of which doubles the span that an element covers.

    `combine` gets the values one span earlier, then the current ones.
    """
    length = shape(starts[0])[axis]
    positions = op.Range(0, length, 1)
    along_axis = [length, *[1] * (rank(starts[0]) - axis - 1)]

    def step(_: Value, span: Value, *current: Value) -> list[Value]:
        earlier = [op.Gather(x, op.Max(positions - span, 0), axis=axis) for x in current]
        reaches = reshape(positions >= span, along_axis)
        merged = [op.Where(reaches, *pair) for pair in zip(combine(*earlier, *current), current)]
        return [span * 2 < length, span * 2, *merged]

    return loop(None, step, [1, *starts], condition=True)[1:]


def _running_extreme(x: Value, dim: int, beats: Op) -> Sequence[Value]:
    if rank(x) == 0:
        return x, cast(0, DataType.INT64)

    def combine(earlier: Value, earlier_index: Value, later: Value, index: Value) -> list[Value]:
        wins = beats(later, earlier)
        wins = wins | op.IsNaN(later) if is_float(x) else wins
        return [op.Where(wins, later, earlier), op.Where(wins, index, earlier_index)]

    axis, sizes = axis_of(x, dim), shape(x)
    index = reshape(op.Range(0, sizes[axis], 1), [sizes[axis], *[1] * (rank(x) - axis - 1)])
    values = cast(x, DataType.INT32) if is_bool(x) else x
    return _prefix_scan(combine, [values, expand(index, sizes)], axis)


lowers(aten.cummax)(lambda x, dim: _running_extreme(x, dim, op.GreaterOrEqual))
lowers(aten.cummin)(lambda x, dim: _running_extreme(x, dim, op.LessOrEqual))


@lowers(aten.logcumsumexp, aten._logcumsumexp)
@widens_halves
def logcumsumexp(x: Value, dim: int) -> Value:
    if rank(x) == 0:
        return x
    return _prefix_scan(lambda a, b: [logaddexp(a, b)], [x], axis_of(x, dim))[0]


@lowers(aten.diff, promote="result")
def diff(x: Value, n: int, dim: int, prepend: Value | None, append: Value | None) -> Value:
    axis = axis_of(x, dim)
    if n and (prepend is not None or append is not None):
        x = op.Concat(*(part for part in (prepend, x, append) if part is not None), axis=axis)
    for _ in range(n):
        later, earlier = op.Slice(x, [1], [dims.INT64_MAX], [axis]), op.Slice(x, [0], [-1], [axis])
        x = later ^ earlier if is_bool(x) else later - earlier
    return x
