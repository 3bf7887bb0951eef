"""Singular values and symmetric eigenvalues by Jacobi rotations, and what is built on them.

The vectors may differ from LAPACK's in sign, and where values repeat in their choice of basis.
"""

from __future__ import annotations

from typing import NamedTuple

from onnxsmith.exporter.operators.linalg.lu_cholesky import holds_vectors
from onnxsmith.exporter.operators.linalg.matrices import (
    as_column,
    batched_matmul,
    identity,
    largest,
    main_diagonal,
    mirrored,
    row,
    rows_at,
    short_side,
    sweep,
)
from onnxsmith.exporter.operators.linalg.qr import q_columns, reflectors
from onnxsmith.exporter.operators.registry import Results, Scalar, aten, lowers, working_dtype
from onnxsmith.exporter.operators.support.axes import (
    concatenated,
    narrowed,
    positions,
    transposed,
    with_shape,
)
from onnxsmith.exporter.operators.support.axis_reductions import reduce, total
from onnxsmith.exporter.operators.support.broadcasting import batch_of
from onnxsmith.exporter.operators.support.dtypes import finfo, to_working_dtype
from onnxsmith.exporter.operators.support.numerics import nonzero_or_one, where
from onnxsmith.exporter.operators.support.shapes import full, numel, rank, shape
from onnxsmith.ir import DataType, Dim, Value, dims
from onnxsmith.ops import loop, op

# For each operator, the positions of the results that hold such vectors.
FREE_SIGNS = {
    **dict.fromkeys((aten.linalg_svd, aten._linalg_svd, aten.svd), (0, 2)),
    **dict.fromkeys((aten.linalg_eigh, aten._linalg_eigh), (1,)),
}
_MOST_SWEEPS = 60  # about ten are usual
_ORTHOGONAL = {DataType.DOUBLE: 1e-14, DataType.FLOAT: 5e-7}  # a cosine between two rows
# The squared length of a row, where the largest element was 1.
_VANISHED = {DataType.DOUBLE: 1e-50, DataType.FLOAT: 1e-18}


class Rotated(NamedTuple):
    """`rotation @ a == lengths * directions`, whose rows are orthogonal. `lengths` is a column."""

    lengths: Value
    directions: Value
    rotation: Value


def _jacobi(a: Value, with_rotation: bool) -> Rotated:
    """One-sided Jacobi. Round k rotates each row i with row k - i, so that all pairs meet."""
    size, width = shape(a)[-2:]
    last = rank(a) - 1
    numbers, unit = positions(size), nonzero_or_one(largest(op.Abs(a), [-2, -1]))

    def turn(k: Value, both: Value, turned: Value) -> list[Value]:
        partners = (k - numbers) % size
        side = as_column(to_working_dtype(op.Sign(partners - numbers)))
        others, mine = row(both, partners), narrowed(both, last, 0, width)
        square = total(mine * mine, -1, True)
        other_square = row(square, partners)
        overlap = total(mine * narrowed(others, last, 0, width), -1, True)
        overlap = (overlap + row(overlap, partners)) * op.Abs(side)  # equal to the bit in a pair
        needed = op.Abs(overlap) > op.Sqrt(square * other_square) * _ORTHOGONAL[working_dtype()]
        needed = needed & (op.Min(square, other_square) > _VANISHED[working_dtype()])
        gap = other_square - square
        reach = op.Abs(gap) + op.Sqrt(gap * gap + overlap * overlap)
        tangent = where(needed, overlap / reach * op.Where(op.Equal(gap, 0), side, op.Sign(gap)), 0)
        cosine = op.Reciprocal(op.Sqrt(tangent * tangent + 1))
        return [
            both * cosine - others * (tangent * cosine),
            turned + total(to_working_dtype(needed)),
        ]

    def all_rounds(_: Value, both: Value) -> list[Value]:
        both, turned = sweep(size, turn, both, to_working_dtype(0))
        return [turned > 0, both]

    tracked = [identity(size, size, batch_of(a))] if with_rotation else []
    both = concatenated([a / unit, *tracked], last)
    if numel(a) != 0:
        (both,) = loop(_MOST_SWEEPS, all_rounds, [both], condition=True)
    rows = narrowed(both, last, 0, width)
    lengths = op.Sqrt(total(rows * rows, -1, True))
    nan_or_zero = total(lengths * 0, -2, True)  # NaN if any length is
    rotation = narrowed(both, last, width, size) if with_rotation else both
    return Rotated(lengths * unit + nan_or_zero, rows / nonzero_or_one(lengths), rotation)


def _ranked(values: Value, count: Dim, descending: bool) -> tuple[Value, Value]:
    """The first `count` of a column in order, as a vector, and their row numbers as a column."""
    vector = op.Squeeze(values, [rank(values) - 1])
    sizes = [*batch_of(values), count]
    if 0 in sizes:
        return full(sizes, 0, values.dtype), full([*sizes, 1], 0, DataType.INT64)
    best, order = op.TopK(vector, [count], axis=-1, largest=int(descending))
    return with_shape(best, sizes), as_column(with_shape(order, sizes))


def _is_tall(a: Value) -> bool:
    """Jacobi costs less on fewer rows. Both ways are right, so a dynamic size counts as large."""
    rows, columns = shape(a)[-2:]
    known = dims.less_equal(rows, columns)
    return not isinstance(rows, int) if known is None else not known


@lowers(aten.linalg_svdvals)
def singular_values(a: Value, *, driver: str | None = None) -> Value:
    lengths = _jacobi(to_working_dtype(transposed(a) if _is_tall(a) else a), False).lengths
    return _ranked(lengths, short_side(a), True)[0]


@lowers(aten.linalg_svd)
def svd(a: Value, full_matrices: bool, *, driver: str | None = None) -> tuple[Value, Value, Value]:
    if _is_tall(a):
        v, values, uh = _svd_by_rows(transposed(a), full_matrices)
        return transposed(uh), values, transposed(v)
    return _svd_by_rows(a, full_matrices)


def _svd_by_rows(a: Value, full_matrices: bool) -> tuple[Value, Value, Value]:
    rows, columns = shape(a)[-2:]
    count, axis = short_side(a), rank(a) - 2
    lengths, directions, rotation = _jacobi(to_working_dtype(a), True)
    values, order = _ranked(lengths, rows, True)
    leading = narrowed(order, axis, 0, count)
    # QR gives directions to the rows that vanished, and completes the basis.
    packed, taus = reflectors(transposed(rows_at(directions, leading)))
    width = columns if full_matrices else count
    signs = as_column(where(main_diagonal(packed) < 0, -1, 1, working_dtype()))
    signs = concatenated([signs, full([*batch_of(a), width - count, 1], 1, working_dtype())], axis)
    u = transposed(rows_at(rotation, order if full_matrices else leading))
    return u, narrowed(values, axis, 0, count), transposed(q_columns(packed, taus, width)) * signs


@lowers(aten._linalg_svd)
def svd_or_values(
    a: Value, full_matrices: bool, with_vectors: bool, *, driver: str | None
) -> Results:
    return svd(a, full_matrices) if with_vectors else (None, singular_values(a), None)


@lowers(aten.svd)
def svd_with_v(a: Value, some: bool, with_vectors: bool) -> tuple[Value, Value, Value]:
    if with_vectors:
        u, values, vh = svd(a, not some)
        return u, values, transposed(vh)
    u, v = (full([*batch_of(a), size, size], 0, a.dtype) for size in shape(a)[-2:])
    return u, singular_values(a), v


@lowers(aten.linalg_eigh)
def eigh(a: Value, triangle: str) -> tuple[Value, Value]:
    """After a shift that leaves no negative eigenvalue, singular vectors are eigenvectors."""
    a, size = mirrored(to_working_dtype(a), triangle.upper() == "U"), shape(a)[-1]
    shift = largest(total(op.Abs(a), -1, True), -2)
    vectors = _jacobi(a + shift * identity(size, size), True).rotation
    values, order = _ranked(total(batched_matmul(vectors, a) * vectors, -1, True), size, False)
    return values, transposed(rows_at(vectors, order))


lowers(aten.linalg_eigvalsh)(lambda a, triangle: eigh(a, triangle)[0])


@lowers(aten._linalg_eigh)
def eigh_or_values(a: Value, triangle: str, with_vectors: bool) -> tuple[Value, Value | None]:
    values, vectors = eigh(a, triangle)
    return values, vectors if with_vectors else None


@lowers("aten::linalg_matrix_sqrth")  # by name, as it came with torch 2.14
def square_root(a: Value) -> Value:
    values, vectors = eigh(a, "L")
    return batched_matmul(vectors, as_column(op.Sqrt(op.Relu(values))) * transposed(vectors))


@lowers("aten::linalg_polar")
def polar_factors(a: Value) -> tuple[Value, Value]:
    u, values, vh = svd(a, False)
    return batched_matmul(u, vh), batched_matmul(transposed(vh), as_column(values) * vh)


def _significant(values: Value, a: Value, atol: Scalar | None, rtol: Scalar | None) -> Value:
    """Which of a column of singular values count, by torch's rule. A tolerance may be a batch."""

    def per_matrix(tolerance: Scalar) -> Value:
        return as_column(as_column(to_working_dtype(tolerance)))

    floor = per_matrix(0 if atol is None else atol)
    if rtol is None:
        usual = to_working_dtype(dims.maximum(*shape(a)[-2:])) * float(finfo(a).eps)
        relative = where(floor > 0, 0, usual)
    else:
        relative = per_matrix(rtol)
    return values > op.Max(floor, relative * largest(values, -2))


@lowers(aten.linalg_matrix_rank)
def matrix_rank(
    a: Value,
    tol: Scalar | None = None,
    hermitian: bool = False,
    *,
    atol: Scalar | None = None,
    rtol: Scalar | None = None,
) -> Value:
    values = as_column(singular_values(mirrored(a) if hermitian else a))
    tolerances = (atol, rtol) if tol is None else (tol, 0)
    return total(to_working_dtype(_significant(values, a, *tolerances)), [-2, -1])


@lowers(aten.linalg_pinv, aten.pinverse)
def pseudo_inverse(
    a: Value,
    rcond: Scalar | None = None,
    hermitian: bool = False,
    *,
    atol: Scalar | None = None,
    rtol: Scalar | None = None,
) -> Value:
    a, is_tall = mirrored(a) if hermitian else a, _is_tall(a)
    lengths, directions, rotation = _jacobi(to_working_dtype(transposed(a) if is_tall else a), True)
    kept = _significant(lengths, a, atol, rtol if rcond is None else rcond)
    # Where there turn out to be more rows than columns, the spare ones hold only rounding.
    kept = kept & (lengths > largest(lengths, -2) * _VANISHED[working_dtype()] ** 0.5)
    scaled = directions * where(kept, op.Reciprocal(lengths), 0)
    return (
        batched_matmul(transposed(rotation), scaled)
        if is_tall
        else batched_matmul(transposed(scaled), rotation)
    )


@lowers(aten.linalg_lstsq)
def least_squares(
    a: Value, b: Value, rcond: Scalar | None, *, driver: str | None
) -> list[Value | None]:
    driver, nothing = (driver or "gelsy").lower(), full([0], 0, a.dtype)
    rcond = 0 if driver == "gels" else rcond
    if isinstance(rcond, float) and rcond < 0 and driver != "gelsy":
        rcond = float(finfo(a).eps) / 2  # LAPACK's own
    is_vectors = holds_vectors(b, a)
    b = to_working_dtype(as_column(b) if is_vectors else b)
    x = batched_matmul(pseudo_inverse(a, rcond), b)
    residuals: Value | None = None  # otherwise whether there are any depends on the data
    is_wide = dims.less_equal(*shape(a)[-2:])
    if driver == "gelsy" or is_wide:
        residuals = nothing
    elif driver == "gels" and (is_wide is False or rank(x) == 2):
        residuals = reduce(
            op.ReduceSumSquare, batched_matmul(to_working_dtype(a), x) - b, -2, False
        )
        if is_wide is None:
            spare = dims.minimum(dims.maximum(shape(a)[-2] - shape(a)[-1], 0), 1)
            residuals = narrowed(residuals, 0, 0, shape(b)[-1] * spare)
    return [
        op.Squeeze(x, [rank(x) - 1]) if is_vectors else x,
        residuals,
        nothing if driver == "gels" else matrix_rank(a, rtol=rcond),
        singular_values(a) if driver in ("gelsd", "gelss") else nothing,
    ]
