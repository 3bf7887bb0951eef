"""Singular values and symmetric eigenvalues by Jacobi rotations, and what is built on them.

The vectors may differ from LAPACK's in sign, and where values repeat in their choice of basis.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from onnxsmith.exporter.operators.linalg.lu_cholesky import holds_vectors
from onnxsmith.exporter.operators.linalg.matrices import (
    as_column,
    identity,
    largest,
    main_diagonal,
    mirrored,
    row,
    rows_at,
    short_side,
    sweep,
    times,
)
from onnxsmith.exporter.operators.linalg.qr import q_columns, reflectors
from onnxsmith.exporter.operators.registry import aten, lowers, working_dtype
from onnxsmith.exporter.operators.support.axes import joined, positions, sized, transposed, window
from onnxsmith.exporter.operators.support.axis_reductions import reduce, total
from onnxsmith.exporter.operators.support.broadcasting import batch_of
from onnxsmith.exporter.operators.support.dtypes import finfo, precise
from onnxsmith.exporter.operators.support.numerics import nonzero_or_one, where
from onnxsmith.exporter.operators.support.shapes import full, numel, rank, shape
from onnxsmith.ir import DataType, Dim, Value, dims
from onnxsmith.ops import loop, op

# The results that hold such vectors.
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


def _rotate(a: Value, with_rotation: bool) -> Rotated:
    """One-sided Jacobi. In round k, each row i turns with row k - i, so that all pairs meet."""
    (size, width), last = shape(a)[-2:], rank(a) - 1
    numbers, unit = positions(size), nonzero_or_one(largest(op.Abs(a), [-2, -1]))

    def turn(k: Value, both: Value, turned: Value) -> list[Value]:
        partners = (k - numbers) % size
        side = as_column(precise(op.Sign(partners - numbers)))
        others, mine = row(both, partners), window(both, last, 0, width)
        square = total(mine * mine, -1, True)
        other_square = row(square, partners)
        overlap = total(mine * window(others, last, 0, width), -1, True)
        overlap = (overlap + row(overlap, partners)) * op.Abs(side)  # equal to the bit in a pair
        needed = op.Abs(overlap) > op.Sqrt(square * other_square) * _ORTHOGONAL[working_dtype()]
        needed = needed & (op.Min(square, other_square) > _VANISHED[working_dtype()])
        gap = other_square - square
        reach = op.Abs(gap) + op.Sqrt(gap * gap + overlap * overlap)
        tangent = where(needed, overlap / reach * op.Where(op.Equal(gap, 0), side, op.Sign(gap)), 0)
        cosine = op.Reciprocal(op.Sqrt(tangent * tangent + 1))
        return [both * cosine - others * (tangent * cosine), turned + total(precise(needed))]

    def all_rounds(_: Value, both: Value) -> list[Value]:
        both, turned = sweep(size, turn, both, precise(0))
        return [turned > 0, both]

    tracked = [identity(size, size, batch_of(a))] if with_rotation else []
    both = joined([a / unit, *tracked], last)
    if numel(a) != 0:
        (both,) = loop(_MOST_SWEEPS, all_rounds, [both], condition=True)
    rows = window(both, last, 0, width)
    lengths = op.Sqrt(total(rows * rows, -1, True))
    spoilt = total(lengths * 0, -2, True)  # NaN if any length is
    rotation = window(both, last, width, size) if with_rotation else both
    return Rotated(lengths * unit + spoilt, rows / nonzero_or_one(lengths), rotation)


def _ranked(values: Value, count: Dim, descending: bool) -> tuple[Value, Value]:
    """The first `count` of a column in order, as a vector, and their row numbers as a column."""
    vector = op.Squeeze(values, [rank(values) - 1])
    sizes = [*batch_of(values), count]
    if 0 in sizes:
        return full(sizes, 0, values.dtype), full([*sizes, 1], 0, DataType.INT64)
    best, order = op.TopK(vector, [count], axis=-1, largest=int(descending))
    return sized(best, sizes), as_column(sized(order, sizes))


def _is_tall(a: Value) -> bool:
    """Fewer rows turn faster. Either way is right, so a dynamic number is taken to be large."""
    rows, columns = shape(a)[-2:]
    known = dims.less_equal(rows, columns)
    return not isinstance(rows, int) if known is None else not known


@lowers(aten.linalg_svdvals)
def singular_values(a: Value, *, driver: Any = None) -> Value:
    lengths = _rotate(precise(transposed(a) if _is_tall(a) else a), False).lengths
    return _ranked(lengths, short_side(a), True)[0]


@lowers(aten.linalg_svd)
def svd(a: Value, full_matrices: bool, *, driver: Any = None) -> tuple[Value, Value, Value]:
    if _is_tall(a):
        v, values, uh = _svd_by_rows(transposed(a), full_matrices)
        return transposed(uh), values, transposed(v)
    return _svd_by_rows(a, full_matrices)


def _svd_by_rows(a: Value, full_matrices: bool) -> tuple[Value, Value, Value]:
    (rows, columns), count, axis = shape(a)[-2:], short_side(a), rank(a) - 2
    lengths, directions, rotation = _rotate(precise(a), True)
    values, order = _ranked(lengths, rows, True)
    leading = window(order, axis, 0, count)
    # QR gives directions to the rows that vanished, and completes the basis.
    packed, taus = reflectors(transposed(rows_at(directions, leading)))
    width = columns if full_matrices else count
    signs = as_column(where(main_diagonal(packed) < 0, -1, 1, working_dtype()))
    signs = joined([signs, full([*batch_of(a), width - count, 1], 1, working_dtype())], axis)
    u = transposed(rows_at(rotation, order if full_matrices else leading))
    return u, window(values, axis, 0, count), transposed(q_columns(packed, taus, width)) * signs


@lowers(aten._linalg_svd)
def svd_or_values(a: Value, full_matrices: bool, with_vectors: bool, *, driver: Any) -> Any:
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
    """Shifted so that no eigenvalue is negative, its singular vectors are its eigenvectors."""
    a, size = mirrored(precise(a), triangle.upper() == "U"), shape(a)[-1]
    shift = largest(total(op.Abs(a), -1, True), -2)
    vectors = _rotate(a + shift * identity(size, size), True).rotation
    values, order = _ranked(total(times(vectors, a) * vectors, -1, True), size, False)
    return values, transposed(rows_at(vectors, order))


lowers(aten.linalg_eigvalsh)(lambda a, triangle: eigh(a, triangle)[0])
lowers(aten._linalg_eigh)(
    lambda a, triangle, with_vectors: [
        part if wanted else None for part, wanted in zip(eigh(a, triangle), (True, with_vectors))
    ]
)


@lowers("aten::linalg_matrix_sqrth")  # by name, as it came with torch 2.14
def square_root(a: Value) -> Value:
    values, vectors = eigh(a, "L")
    return times(vectors, as_column(op.Sqrt(op.Relu(values))) * transposed(vectors))


@lowers("aten::linalg_polar")
def polar_factors(a: Value) -> tuple[Value, Value]:
    u, values, vh = svd(a, False)
    return times(u, vh), times(transposed(vh), as_column(values) * vh)


def _significant(values: Value, a: Value, atol: Any, rtol: Any) -> Value:
    """Which of a column of singular values count, by torch's rule. A tolerance may be a batch."""

    def per_matrix(tolerance: Any) -> Value:
        return as_column(as_column(precise(tolerance)))

    floor = per_matrix(0 if atol is None else atol)
    if rtol is None:
        usual = precise(dims.maximum(*shape(a)[-2:])) * float(finfo(a).eps)
        relative = where(floor > 0, 0, usual)
    else:
        relative = per_matrix(rtol)
    return values > op.Max(floor, relative * largest(values, -2))


@lowers(aten.linalg_matrix_rank)
def matrix_rank(
    a: Value, tol: Any = None, hermitian: bool = False, *, atol: Any = None, rtol: Any = None
) -> Value:
    values = as_column(singular_values(mirrored(a) if hermitian else a))
    tolerances = (atol, rtol) if tol is None else (tol, 0)
    return total(precise(_significant(values, a, *tolerances)), [-2, -1])


@lowers(aten.linalg_pinv, aten.pinverse)
def pseudo_inverse(
    a: Value, rcond: Any = None, hermitian: bool = False, *, atol: Any = None, rtol: Any = None
) -> Value:
    a, is_tall = mirrored(a) if hermitian else a, _is_tall(a)
    lengths, directions, rotation = _rotate(precise(transposed(a) if is_tall else a), True)
    kept = _significant(lengths, a, atol, rtol if rcond is None else rcond)
    # Where there turn out to be more rows than columns, the spare ones hold only rounding.
    kept = kept & (lengths > largest(lengths, -2) * _VANISHED[working_dtype()] ** 0.5)
    scaled = directions * where(kept, op.Reciprocal(lengths), 0)
    return times(transposed(rotation), scaled) if is_tall else times(transposed(scaled), rotation)


@lowers(aten.linalg_lstsq)
def least_squares(a: Value, b: Value, rcond: Any, *, driver: str | None) -> list[Value | None]:
    driver, nothing = (driver or "gelsy").lower(), full([0], 0, a.dtype)
    rcond = 0 if driver == "gels" else rcond
    if isinstance(rcond, float) and rcond < 0 and driver != "gelsy":
        rcond = float(finfo(a).eps) / 2  # LAPACK's own
    is_vectors = holds_vectors(b, a)
    b = precise(as_column(b) if is_vectors else b)
    x = times(pseudo_inverse(a, rcond), b)
    residuals: Value | None = None  # otherwise whether there are any depends on the data
    is_wide = dims.less_equal(*shape(a)[-2:])
    if driver == "gelsy" or is_wide:
        residuals = nothing
    elif driver == "gels" and (is_wide is False or rank(x) == 2):
        residuals = reduce(op.ReduceSumSquare, times(precise(a), x) - b, -2, False)
        if is_wide is None:
            spare = dims.minimum(dims.maximum(shape(a)[-2] - shape(a)[-1], 0), 1)
            residuals = window(residuals, 0, 0, shape(b)[-1] * spare)
    return [
        op.Squeeze(x, [rank(x) - 1]) if is_vectors else x,
        residuals,
        nothing if driver == "gels" else matrix_rank(a, rtol=rcond),
        singular_values(a) if driver in ("gelsd", "gelss") else nothing,
    ]
