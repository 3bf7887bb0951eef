"""Grouped matrix products, with which a mixture of experts applies each expert to its tokens."""

from __future__ import annotations

from collections.abc import Sequence

from onnxsmith.exporter.operators.registry import Unsupported, aten, lowers
from onnxsmith.exporter.operators.support.axes import transposed, with_shape
from onnxsmith.exporter.operators.support.dtypes import cast
from onnxsmith.exporter.operators.support.shapes import full, rank, shape
from onnxsmith.ir import DataType, Value
from onnxsmith.ops import loop, op


@lowers(aten._grouped_mm, "transformers::grouped_mm_fallback")
def grouped_mm(
    a: Value,
    b: Value,
    ends: Value | None,
    bias: Value | None = None,
    out_dtype: DataType | None = None,
) -> Value:
    if bias is not None:
        raise Unsupported("it has a bias")
    if ends is None:
        return a @ b
    ends = cast(ends, DataType.INT64)
    starts = op.Pad(ends, [1, -1])
    if rank(b) == 3:
        return _by_rows(a, b, starts, ends)
    if rank(a) == 3:
        return transposed(_by_rows(transposed(b), transposed(a), starts, ends))

    def product(group: Value) -> Sequence[Value]:
        start, end = (op.Gather(bounds, [group]) for bounds in (starts, ends))
        return [op.Slice(a, start, end, [1]) @ op.Slice(b, start, end, [0])]

    return with_shape(loop(shape(ends)[0], product)[0], [shape(ends)[0], shape(a)[0], shape(b)[1]])


def _by_rows(tokens: Value, experts: Value, starts: Value, ends: Value) -> Value:
    """Only the experts that have tokens are read. Rows that belong to none give zeros."""
    count, width = shape(tokens)[0], shape(experts)[2]
    busy = op.Reshape(op.NonZero(starts < ends), [-1])

    def append(turn: Value, done: Value) -> Sequence[Value]:
        group = op.Gather(busy, turn)
        rows = op.Slice(tokens, op.Gather(starts, [group]), op.Gather(ends, [group]), [0])
        return [op.Concat(done, rows @ op.Gather(experts, group), axis=0)]

    (done,) = loop(op.Size(busy), append, [full([0, width], 0, tokens.dtype)], same_shapes=False)
    missing = op.Sub([count], op.Shape(done, end=1))
    return with_shape(op.Pad(done, [0, 0, missing, 0]), [count, width])
