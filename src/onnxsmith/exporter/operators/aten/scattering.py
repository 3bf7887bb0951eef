"""Operators that write or accumulate at indices."""

from __future__ import annotations

from collections.abc import Sequence

from onnxsmith.exporter.operators.aten.indexing import Selection, only_mask, true_positions
from onnxsmith.exporter.operators.registry import Scalar, aten, lowers
from onnxsmith.exporter.operators.support.axes import (
    at_least_1d,
    flat,
    flatten,
    moved,
    narrowed,
    replaced,
    unsqueezed,
)
from onnxsmith.exporter.operators.support.broadcasting import (
    broadcast_shape,
    broadcast_tensors,
    broadcast_to,
)
from onnxsmith.exporter.operators.support.constants import element, filled
from onnxsmith.exporter.operators.support.dtypes import cast, cast_like, dtype_of, is_bool, widen
from onnxsmith.exporter.operators.support.numerics import is_number
from onnxsmith.exporter.operators.support.shapes import axis_of, rank, reshape, shape
from onnxsmith.ir import DataType, Dim, Value
from onnxsmith.ops import op

_REDUCTIONS = {
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "max",
    "amin": "min",
}


@lowers(aten.scatter, aten.scatter_reduce)
def scatter(
    x: Value,
    dim: int,
    indices: Value,
    source: Scalar,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> Value:
    if 0 in shape(indices):
        return x
    axis, indices = axis_of(x, dim), at_least_1d(indices)
    source = element(source, dtype_of(x))
    if rank(source) == 0:
        source = broadcast_to(source, shape(indices))
    for other, size in enumerate(shape(indices)):  # the source may be larger
        source = narrowed(source, other, 0, size)
    if reduce is None:
        return reshape(op.ScatterElements(at_least_1d(x), indices, source, axis=axis), shape(x))
    wide = cast(x, DataType.INT64) if is_bool(x) else widen(x)
    result = _reduced(
        at_least_1d(wide), indices, cast_like(source, wide), axis, reduce, include_self
    )
    return reshape(cast_like(result, x), shape(x))


def _reduced(
    x: Value, indices: Value, source: Value, axis: int, reduce: str, include_self: bool
) -> Value:
    def combine(start: Value, updates: Value, reduction: str | None) -> Value:
        return op.ScatterElements(start, indices, updates, axis=axis, reduction=reduction)

    reduction, dtype = _REDUCTIONS[reduce], dtype_of(x)
    is_extreme = reduction in ("max", "min")
    if not include_self:
        neutral = source if is_extreme else filled(shape(source), reduction == "mul", dtype)
        x = combine(x, neutral, None)
    result = combine(x, source, reduction)
    if reduce == "mean":
        ones = filled(shape(source), 1, dtype)
        counts = op.Max(combine(filled(shape(x), include_self, dtype), ones, "add"), 1)
        return result / counts if dtype.is_floating_point() else result // counts
    if is_extreme and dtype.is_floating_point():  # the runtime's comparison drops NaN
        nans = combine(op.Where(op.IsNaN(x), x, 0), op.Where(op.IsNaN(source), source, 0), "add")
        return op.Where(op.IsNaN(nans), nans, result)
    return result


@lowers(aten.scatter_add)
def scatter_add(x: Value, dim: int, indices: Value, source: Scalar) -> Value:
    return scatter(x, dim, indices, source, "sum")


def tally(indices: Value, length: Dim) -> Value:
    """How often each number below `length` occurs along the last axis of `indices`."""
    return scatter_add(filled([*shape(indices)[:-1], length], 0, DataType.INT64), -1, indices, 1)


@lowers(aten.index_reduce, aten.index_copy, aten.index_fill)
def index_reduce(
    x: Value,
    dim: int,
    indices: Value,
    source: Scalar,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> Value:
    axis, indices, target = axis_of(x, dim), at_least_1d(indices), at_least_1d(x)
    sizes = replaced(shape(target), axis, *shape(indices))
    spread = broadcast_to(unsqueezed(indices, range(1, len(sizes) - axis)), sizes)
    return scatter(x, axis, spread, source, reduce, include_self=include_self)


@lowers(aten.index_add)
def index_add(x: Value, dim: int, indices: Value, source: Value, *, alpha: Scalar = 1) -> Value:
    if not is_number(alpha, 1):
        scale = element(alpha, dtype_of(x))
        source = source & scale if is_bool(x) else source * scale
    return index_reduce(x, dim, indices, source, "sum")


@lowers(aten.put)
def put(x: Value, indices: Value, source: Value, accumulate: bool) -> Value:
    written = scatter(flat(x), 0, flat(indices), flat(source), "sum" if accumulate else None)
    return reshape(written, shape(x))


@lowers(aten.masked_scatter)
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    x, mask = broadcast_tensors([x, mask])
    return put(x, true_positions(mask), source, accumulate=False)


@lowers(aten.index_put, aten._unsafe_index_put, aten._index_put_impl)
def index_put(
    x: Value, indices: Sequence[Value | None], source: Value, accumulate: bool, unsafe: bool = False
) -> Value:
    source = cast(source, x.dtype)
    if not accumulate and (found := only_mask(indices)):
        axis, mask = found
        after = rank(x) - axis - rank(mask)
        sizes = _with_rank(source, axis + 1 + after)
        if sizes[axis] == 1:  # the same for every selected element, so nothing need be counted
            if rank(source) > after:
                source = reshape(source, replaced(sizes, axis, *[1] * rank(mask)))
            return op.Where(unsqueezed(mask, range(-after, 0)), source, x)
    chosen = Selection.of(indices)
    target, count = chosen.leading(x), len(chosen.axes)
    listed, others, place = broadcast_shape(chosen.indices), shape(target)[count:], chosen.place
    wanted = [*others[:place], *listed, *others[place:]]
    if rank(source) > len(wanted):
        source = reshape(source, _with_rank(source, len(wanted)))
    source = broadcast_to(source, wanted)
    source = moved(source, range(place, place + len(listed)), range(len(listed)))
    if accumulate:
        written = _accumulated(target, chosen.indices, source)
    else:
        written = op.ScatterND(target, chosen.coordinates(), source)
    return moved(written, range(count), chosen.axes)


def _with_rank(x: Value, count: int) -> tuple[Dim, ...]:
    """The sizes of `x`, with leading ones added or dropped."""
    return (*[1] * count, *shape(x))[rank(x) :]


def _accumulated(x: Value, indices: Sequence[Value], source: Value) -> Value:
    """ScatterND would do, but the runtime's threads race on an index that occurs twice."""
    row = indices[0]  # if it is negative, so is the row, and it counts from the end as well
    for index, size in zip(indices[1:], shape(x)[1:]):
        row = row * size + op.Where(index < 0, index + size, index)
    rows, row = flatten(x, 0, len(indices) - 1), flat(row)
    updates = reshape(source, [*shape(row), *shape(rows)[1:]])
    return reshape(index_add(rows, 0, row, updates), shape(x))
