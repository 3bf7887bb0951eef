"""Sums, extremes, moments and norms over axes."""

from __future__ import annotations

from onnxsmith.exporter.operators.registry import Results, Scalar, Unsupported, aten, lowers
from onnxsmith.exporter.operators.support.axis_reductions import (
    Axes,
    all_true,
    any_true,
    average,
    axes_of,
    count_of,
    count_true,
    extreme,
    is_long_sum,
    log_sum_exp,
    merged_axes,
    product,
    reduce,
    total,
    with_kept_axes,
)
from onnxsmith.exporter.operators.support.dtypes import (
    cast,
    cast_like,
    is_bool,
    is_float,
    to_bool,
    widens_halves,
)
from onnxsmith.exporter.operators.support.numerics import INF, where
from onnxsmith.exporter.operators.support.shapes import shape
from onnxsmith.exporter.torch_internals import OpOverloadPacket
from onnxsmith.ir import DataType, Value
from onnxsmith.ops import Op, op


@lowers(aten.sum, promote="result")
def sum_(
    x: Value, dim: Axes = None, keepdim: bool = False, *, dtype: DataType | None = None
) -> Value:
    return any_true(x, dim, keepdim) if is_bool(x) else total(x, dim, keepdim)


@lowers(aten.mean, promote="result")
def mean(
    x: Value, dim: Axes = None, keepdim: bool = False, *, dtype: DataType | None = None
) -> Value:
    return average(x, dim, keepdim)


@lowers(aten.prod, promote="result")
def prod(
    x: Value, dim: Axes = None, keepdim: bool = False, *, dtype: DataType | None = None
) -> Value:
    return product(x, dim, keepdim)


@lowers(aten.nansum)
def nansum(x: Value, dim: Axes, keepdim: bool, *, dtype: DataType | None) -> Value:
    if is_float(x):
        return sum_(cast(where(op.IsNaN(x), 0, x), dtype), dim, keepdim)
    return sum_(cast(x, dtype or DataType.INT64), dim, keepdim)


@lowers(aten.nanmean, promote="result")
@widens_halves
def nanmean(x: Value, dim: Axes, keepdim: bool, *, dtype: DataType | None) -> Value:
    return nansum(x, dim, keepdim, dtype=None) / total(cast_like(~op.IsNaN(x), x), dim, keepdim)


@lowers(aten.count_nonzero)
def count_nonzero(x: Value, dim: Axes) -> Value:
    return count_true(to_bool(x), dim)


@lowers(aten.hash_tensor)
def hash_tensor(x: Value, dim: Axes, *, keepdim: bool, mode: int) -> Value:
    """The exclusive or of the elements' 64 bits: each bit is the parity of its count."""
    bits = op.BitCast(cast(x, DataType.DOUBLE), to=DataType.INT64) if is_float(x) else x
    places = [*(1 << place for place in range(63)), -(1 << 63)]
    is_set = to_bool(op.Unsqueeze(cast(bits, DataType.INT64), [-1]) & places)
    counts = (
        count_true(is_set, axes_of(x, dim), keepdim) if shape(x) else cast(is_set, DataType.INT64)
    )
    return total(counts % 2 * places, -1)


@lowers(aten.any)
def any_(x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return to_bool(x) if dim == [] else any_true(x, dim, keepdim)


@lowers(aten.all)
def all_(x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return to_bool(x) if dim == [] else all_true(x, dim, keepdim)


lowers(aten._is_any_true)(any_true)
lowers(aten._is_all_true)(all_true)
lowers(aten.logsumexp, aten.special_logsumexp, promote="result")(widens_halves(log_sum_exp))


@lowers(aten.amax, aten.max.default)
def amax(x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return extreme(x, dim, keepdim)


@lowers(aten.amin, aten.min.default)
def amin(x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return extreme(x, dim, keepdim, largest=False)


@lowers(aten.aminmax, aten._aminmax)
def aminmax(x: Value, dim: Axes = None, keepdim: bool = False) -> tuple[Value, Value]:
    return amin(x, dim, keepdim), amax(x, dim, keepdim)


def _position(operator: Op, x: Value, dim: int | None, keepdim: bool) -> Value:
    """Where the first extreme element is. As in torch, a NaN beats every number."""
    flat, axis = merged_axes(cast(x, DataType.INT32) if is_bool(x) else x, dim)
    position = operator(flat, axis=axis, keepdims=0)
    if is_float(x):
        nans = cast(op.IsNaN(flat), DataType.INT32)
        has_nan = op.ReduceMax(nans, [axis], keepdims=0) > 0
        position = op.Where(has_nan, op.ArgMax(nans, axis=axis, keepdims=0), position)
    return with_kept_axes(position, x, dim, keepdim)


@lowers(aten.argmax)
def argmax(x: Value, dim: int | None, keepdim: bool) -> Value:
    return _position(op.ArgMax, x, dim, keepdim)


@lowers(aten.argmin)
def argmin(x: Value, dim: int | None, keepdim: bool) -> Value:
    return _position(op.ArgMin, x, dim, keepdim)


@lowers(aten.max.dim)
def max_with_index(x: Value, dim: int, keepdim: bool) -> tuple[Value, Value]:
    return amax(x, dim, keepdim), argmax(x, dim, keepdim)


@lowers(aten.min.dim)
def min_with_index(x: Value, dim: int, keepdim: bool) -> tuple[Value, Value]:
    return amin(x, dim, keepdim), argmin(x, dim, keepdim)


@widens_halves
def _variance(x: Value, dim: Axes, correction: Scalar | None, keepdim: bool) -> Value:
    deviation = x - average(x, dim, True)
    correction = 1 if correction is None else correction
    if isinstance(correction, int | float) and correction == 0:
        return average(deviation * deviation, dim, keepdim)
    freedom = op.Max(cast_like(count_of(x, dim), x) - cast_like(correction, x), 0)
    return total(deviation * deviation, dim, keepdim) / freedom


def _register_moments(operator: OpOverloadPacket, *, root: bool, with_mean: bool) -> None:
    def moments(x: Value, dim: Axes, correction: Scalar | None, keepdim: bool) -> Results:
        variance = _variance(x, dim, correction, keepdim)
        spread = op.Sqrt(variance) if root else variance
        return (spread, average(x, dim, keepdim)) if with_mean else spread

    # The older overloads take `unbiased`, which is a correction of 1 or 0.
    lowers(operator.correction, operator.dim)(
        lambda x, dim, unbiased=None, keepdim=False, correction=None: moments(
            x, dim, correction if unbiased is None else int(unbiased), keepdim
        )
    )
    lowers(operator.default)(lambda x, unbiased: moments(x, None, int(unbiased), False))


_register_moments(aten.var, root=False, with_mean=False)
_register_moments(aten.std, root=True, with_mean=False)
_register_moments(aten.var_mean, root=False, with_mean=True)
_register_moments(aten.std_mean, root=True, with_mean=True)


@lowers(aten.linalg_vector_norm, aten.norm, promote="result", keep=("ord", "p"))
@widens_halves
def vector_norm(
    x: Value,
    order: Scalar | None = None,
    dim: Axes = None,
    keepdim: bool = False,
    *,
    dtype: DataType | None = None,
) -> Value:
    order = 2 if order is None else order
    if not isinstance(order, int | float):
        raise Unsupported("the order of the norm is not a constant")
    if order == 2 and is_long_sum(x, dim):
        return op.Sqrt(total(x * x, dim, keepdim))
    if order == 2 and shape(x):
        return reduce(op.ReduceL2, x, dim, keepdim)
    if order == 0:
        return total(cast_like(to_bool(x), x), dim, keepdim)
    size = op.Abs(x)
    if order == 1:
        return total(size, dim, keepdim)
    if abs(order) == INF:
        return op.Max(extreme(size, dim, keepdim, largest=order > 0), 0)
    return total(size ** float(order), dim, keepdim) ** (1 / order)


@lowers(aten.dist, promote="result", keep=("p",))
def dist(a: Value, b: Value, order: Scalar) -> Value:
    return vector_norm(a - b, order)
