"""Operators on runs of elements: bags of embeddings, and elements repeated in place."""

from __future__ import annotations

import math

from onnxsmith.exporter.operators.aten.scattering import index_reduce, scatter, tally
from onnxsmith.exporter.operators.registry import Scalar, Unsupported, aten, lowers, request
from onnxsmith.exporter.operators.support.axes import (
    flat,
    flatten,
    narrowed,
    positions,
    replaced,
    size_from,
    unsqueezed,
)
from onnxsmith.exporter.operators.support.broadcasting import broadcast_to
from onnxsmith.exporter.operators.support.constants import filled
from onnxsmith.exporter.operators.support.dtypes import cast, dtype_of
from onnxsmith.exporter.operators.support.padding import pad_constant
from onnxsmith.exporter.operators.support.shapes import axis_of, rank, shape
from onnxsmith.ir import DataType, Dim, Value
from onnxsmith.ops import op

_SEGMENT_REDUCTIONS = {
    "sum": ("sum", 0),
    "mean": ("sum", 0),
    "prod": ("prod", 1),
    **dict.fromkeys(["max", "amax"], ("amax", -math.inf)),
    **dict.fromkeys(["min", "amin"], ("amin", math.inf)),
}


def _segment_of_each(ends: Value, total: Dim) -> Value:
    """For each position below `total`, how many segments have ended by then."""
    last = rank(ends) - 1
    return narrowed(op.CumSum(tally(ends, total + 1), last), last, 0, total)


@lowers(aten.repeat_interleave.Tensor)
def repeated_positions(repeats: Value, *, output_size: Dim | None) -> Value:
    repeats = cast(repeats, DataType.INT64)
    total = size_from(op.ReduceSum(repeats, keepdims=0)) if output_size is None else output_size
    return _segment_of_each(op.CumSum(repeats, 0), total)


@lowers(aten.repeat_interleave.self_int, aten.repeat_interleave.self_Tensor)
def repeat_interleave(
    x: Value, repeats: Dim | Value, dim: int | None, *, output_size: Dim | None
) -> Value:
    x, axis = (flat(x), 0) if dim is None else (x, axis_of(x, dim))
    if isinstance(repeats, Value):
        each = broadcast_to(repeats, [shape(x)[axis]])
        return op.Gather(x, repeated_positions(each, output_size=output_size), axis=axis)
    x = unsqueezed(x, [axis + 1])
    return flatten(broadcast_to(x, replaced(shape(x), axis + 1, repeats)), axis, axis + 1)


@lowers(aten.segment_reduce)
def segment_reduce(
    x: Value,
    reduce: str,
    *,
    lengths: Value | None,
    offsets: Value | None,
    axis: int,
    initial: Scalar | None,
    indices: Value | None,
    unsafe: bool,
) -> Value:
    axis = axis_of(x, axis)
    if offsets is not None and not isinstance(shape(x)[axis], int):
        raise Unsupported("torch does not check offsets against a length that varies")
    if offsets is None:
        offsets = pad_constant(op.CumSum(lengths, axis), [1, 0], 0)
    # What lies before or after all segments goes to an extra one, which is thrown away.
    segments = _segment_of_each(offsets, shape(x)[axis]) - 1
    segments = broadcast_to(unsqueezed(segments, range(axis + 1, rank(x))), shape(x))
    sizes = replaced(shape(x), axis, shape(offsets)[axis])
    reduction, neutral = _SEGMENT_REDUCTIONS[reduce]
    result = scatter(
        filled(sizes, neutral if initial is None else initial), axis, segments, x, reduction
    )
    if reduce == "mean":
        counts = scatter(filled(sizes, 0), axis, segments, 1, "sum")
        result = result / (counts if initial is None else op.Max(counts, 1))
    return narrowed(result, axis, 0, sizes[axis] - 1)


@lowers(aten.embedding_bag, aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    weight: Value,
    indices: Value,
    offsets: Value,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Value | None,
    include_last_offset: bool,
    padding_idx: Dim | None = None,
) -> list[Value | None]:
    indices = flat(indices)
    bags = shape(offsets)[0] - 1 if include_last_offset else shape(offsets)[0]
    bag = _segment_of_each(narrowed(offsets, 0, 0, bags), shape(indices)[0]) - 1
    if padding_idx is not None and padding_idx < 0:
        from_end = request.get().operator.overloadpacket is aten.embedding_bag
        padding_idx = padding_idx + shape(weight)[0] if from_end else None
    if padding_idx is not None:
        bag = op.Where(op.Equal(indices, padding_idx), bags, bag)  # one more bag, to throw away
    reduce = ("sum", "mean", "amax")[mode]
    # Torch lets the last bag run to the end, but its fast kernel reads only up to the last offset.
    is_fast = reduce != "amax" and padding_idx is None and weight.dtype != DataType.DOUBLE
    if include_last_offset and is_fast:
        is_read = positions(shape(indices)[0]) < cast(op.Gather(offsets, -1), DataType.INT64)
        rows = op.Gather(weight, op.Where(is_read, indices, 0))
        rows = op.Where(unsqueezed(is_read, [1]), rows, 0)
    else:
        rows = op.Gather(weight, indices)
    if per_sample_weights is not None:
        rows = rows * unsqueezed(flat(per_sample_weights), [1])
    zeros = filled([bags + 1, shape(weight)[1]], 0, dtype_of(weight))
    pooled = index_reduce(zeros, 0, bag, rows, reduce, include_self=reduce == "sum")
    return [narrowed(pooled, 0, 0, bags), None, None, None]


@lowers(aten.embedding_renorm)
def embedding_renorm(weight: Value, indices: Value, max_norm: float, power: float) -> Value:
    indices = flat(indices)
    rows = op.Gather(weight, indices)
    if power == float("inf"):
        norms = op.ReduceMax(op.Abs(rows), [1])
    else:
        norms = op.ReduceSum(op.Abs(rows) ** power, [1]) ** (1 / power)
    scaled = op.Where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
    return index_reduce(weight, 0, indices, scaled)
