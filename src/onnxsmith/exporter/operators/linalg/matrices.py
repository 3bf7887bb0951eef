"""Batches of matrices, and the loop over their rows that each factorization is made of."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxsmith.exporter.operators.aten.slicing import diagonal
from onnxsmith.exporter.operators.support.axes import positions, transposed, unsqueezed
from onnxsmith.exporter.operators.support.axis_reductions import Axes, reduce, total
from onnxsmith.exporter.operators.support.broadcasting import batch_of, in_batch_with
from onnxsmith.exporter.operators.support.dtypes import cast_like, to_working_dtype
from onnxsmith.exporter.operators.support.shapes import expand, numel, rank, shape
from onnxsmith.ir import Dim, Value, dims
from onnxsmith.ops import loop, op


def short_side(a: Value) -> Dim:
    return dims.minimum(*shape(a)[-2:])


def numbering(a: Value) -> tuple[Value, Value]:
    """The number of each row and of each column, laid out to broadcast over `a`."""
    return positions(shape(a)[-2], 1), positions(shape(a)[-1])


def identity(rows: Dim, columns: Dim, batch: Sequence[Dim] = ()) -> Value:
    ones = to_working_dtype(op.Equal(positions(rows, 1), positions(columns)))
    return expand(ones, [*batch, rows, columns])


def identity_like(a: Value) -> Value:
    return identity(shape(a)[-2], shape(a)[-1], batch_of(a))


def row(a: Value, k: Value) -> Value:
    return op.Gather(a, k, axis=rank(a) - 2)


def column(a: Value, k: Value) -> Value:
    return op.Gather(a, k, axis=rank(a) - 1)


def main_diagonal(a: Value) -> Value:
    return diagonal(a, 0, -2, -1)


def as_column(vectors: Value) -> Value:
    return unsqueezed(vectors, [rank(vectors)])


def as_row(vectors: Value) -> Value:
    return unsqueezed(vectors, [rank(vectors) - 1])


def mirrored(a: Value, upper: bool = False) -> Value:
    """The symmetric matrices that one triangle stands for."""
    rows, columns = numbering(a)
    return op.Where(rows <= columns if upper else rows >= columns, a, transposed(a))


def rows_at(a: Value, order: Value) -> Value:
    """The rows of each matrix that a column of numbers names."""
    places = expand(order, [*batch_of(a), shape(order)[-2], shape(a)[-1]])
    return op.GatherElements(a, places, axis=rank(a) - 2)


def exchange(rows: Value, first: Value, second: Value) -> Value:
    """The row numbers, with two of them swapped."""
    return op.Where(op.Equal(rows, first), second, op.Where(op.Equal(rows, second), first, rows))


def largest(x: Value, axes: Axes, keepdim: bool = True) -> Value:
    """The largest of numbers that are not negative, or 0 if there are none."""
    return op.Max(reduce(op.ReduceMax, x, axes, keepdim), 0)


def first_failure(failed: Value) -> Value:
    """LAPACK's `info`: the first true place along the last axis, counted from 1, or else 0."""
    flags = to_working_dtype(failed)
    is_first = flags * cast_like(op.Equal(op.CumSum(flags, rank(flags) - 1), 1), flags)
    return total(is_first * to_working_dtype(positions(shape(flags)[-1]) + 1), -1)


def sweep(
    count: Dim, step: Callable[..., Sequence[Value]], *carried: Value, backward: bool = False
) -> Sequence[Value]:
    """Run `step(k, *carried)` for each k below `count`, as a vector of one element.

    Nothing runs if the first carried value is empty, which spares each step that case.
    """
    if (trips := count * dims.minimum(numel(carried[0]), 1)) == 0:
        return carried

    def body(index: Value, *values: Value) -> Sequence[Value]:
        return step(op.Unsqueeze(op.Sub(count - 1, index) if backward else index, [0]), *values)

    return loop(trips, body, carried)


def batched_matmul(a: Value, b: Value) -> Value:
    """a @ b. ONNX Runtime's MatMul goes wrong where it broadcasts over an empty batch."""
    return in_batch_with(a, b) @ in_batch_with(b, a)
