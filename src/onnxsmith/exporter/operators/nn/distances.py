"""Distances and similarities between vectors."""

from __future__ import annotations

from onnxsmith.exporter.operators.aten.reductions import vector_norm
from onnxsmith.exporter.operators.registry import aten, lowers
from onnxsmith.exporter.operators.support.axes import with_shape
from onnxsmith.exporter.operators.support.axis_reductions import total
from onnxsmith.exporter.operators.support.broadcasting import batch_of, in_batch_with
from onnxsmith.exporter.operators.support.dtypes import cast, widen, widens_halves
from onnxsmith.exporter.operators.support.shapes import expand, rank, shape
from onnxsmith.ir import DataType, Value, dims
from onnxsmith.ops import branch, op

_FEW_ROWS = 25  # above this, torch finds Euclidean distances with a matrix product
_ALWAYS_MULTIPLY, _NEVER_MULTIPLY = 1, 2


@lowers(aten.pairwise_distance, promote="result")
@widens_halves
def pairwise_distance(a: Value, b: Value, p: float, eps: float, keepdim: bool = False) -> Value:
    return vector_norm(a - b + eps, p, -1, keepdim)


@lowers(aten.cosine_similarity, promote="result")
@widens_halves
def cosine_similarity(a: Value, b: Value, dim: int, eps: float) -> Value:
    sizes = shape(a * b)
    a, b = (x / op.Max(vector_norm(expand(x, sizes), 2, dim, True), eps) for x in (a, b))
    return total(a * b, dim)


@lowers(aten._euclidean_dist)
def _euclidean(a: Value, b: Value) -> Value:
    columns = op.Transpose(b, perm=[*range(rank(b) - 2), rank(b) - 1, rank(b) - 2])
    squares = total(a * a, -1, True) + total(columns * columns, -2, True)
    return op.Sqrt(op.Relu(squares - (a @ columns) * 2))


@lowers(aten.cdist, aten._cdist_forward)
def cdist(a: Value, b: Value, p: float, compute_mode: int | None) -> Value:
    def by_differences() -> list[Value]:
        return [vector_norm(op.Unsqueeze(a, [-2]) - op.Unsqueeze(b, [-3]), p, -1)]

    def by_product() -> list[Value]:
        return [_euclidean(widen(a), widen(b))]

    rows = dims.maximum(shape(a)[-2], shape(b)[-2])
    few = compute_mode != _ALWAYS_MULTIPLY and dims.less_equal(rows, _FEW_ROWS)
    if p != 2 or compute_mode == _NEVER_MULTIPLY or few:
        return by_differences()[0]
    if few is False:
        return by_product()[0]
    # The product loses the small distances, which torch keeps for few rows.
    (result,) = branch(cast(rows, DataType.INT64) > _FEW_ROWS, by_product, by_differences)
    return with_shape(result, [*batch_of(in_batch_with(a, b)), shape(a)[-2], shape(b)[-2]])


@lowers(aten.pdist, aten._pdist_forward)
def pdist(x: Value, p: float) -> Value:
    count = shape(x)[0]
    rows = op.Range(0, count, 1)
    pairs = op.NonZero(op.Unsqueeze(rows, [1]) < rows)
    pairs.shape = (2, count * (count - 1) // 2)
    first, second = (op.Gather(x, op.Gather(pairs, side)) for side in (0, 1))
    return vector_norm(first - second, p, 1)
