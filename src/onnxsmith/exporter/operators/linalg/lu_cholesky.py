"""LU, Cholesky and what they give: solutions, inverses and determinants.

Where torch raises, for a matrix that is singular or not positive definite, these give inf or NaN.
"""

from __future__ import annotations

from typing import NamedTuple

from onnxsmith.exporter.operators.complex_value import Complex
from onnxsmith.exporter.operators.linalg.matrices import (
    as_column,
    as_row,
    column,
    exchange,
    first_failure,
    identity,
    identity_like,
    main_diagonal,
    numbering,
    row,
    rows_at,
    short_side,
    sweep,
)
from onnxsmith.exporter.operators.registry import (
    Results,
    Unsupported,
    aten,
    lowers,
    require_at_least,
)
from onnxsmith.exporter.operators.support.axes import (
    concatenated,
    moved,
    narrowed,
    positions,
    transposed,
)
from onnxsmith.exporter.operators.support.axis_reductions import product, total
from onnxsmith.exporter.operators.support.broadcasting import batch_of, in_batch_with
from onnxsmith.exporter.operators.support.dtypes import cast, to_working_dtype
from onnxsmith.exporter.operators.support.numerics import NAN, nonzero_or_one, where
from onnxsmith.exporter.operators.support.shapes import expand, full, numel, rank, reshape, shape
from onnxsmith.ir import DataType, Dim, Value, dims
from onnxsmith.ops import op
from onnxsmith.ops.inference.facts import unify


class LU(NamedTuple):
    packed: Value  # U, and L without its diagonal of ones
    pivots: Value  # for each step, the row that was swapped in, counted from 1
    order: Value  # a column: the row of the matrix that each row of L @ U is

    def info(self) -> Value:
        return first_failure(op.Equal(main_diagonal(self.packed), 0))


def _row_numbers(a: Value) -> Value:
    return expand(positions(shape(a)[-2], 1), [*shape(a)[:-1], 1])


def lu_decompose(a: Value) -> LU:
    """Gaussian elimination with the pivots of LAPACK's getrf."""
    rows, columns = numbering(a)
    steps = positions(short_side(a))

    def step(k: Value, a: Value, pivots: Value, order: Value) -> list[Value]:
        best = op.ArgMax(where(rows >= k, op.Abs(column(a, k)), -1), axis=rank(a) - 2)
        swap = exchange(rows, k, best)
        a = rows_at(a, swap)
        top, below = row(a, k), rows > k
        factors = column(a, k) / nonzero_or_one(column(top, k))
        a = op.Where(below & (columns > k), a - factors * top, a)
        a = op.Where(below & op.Equal(columns, k), factors, a)
        pivots = op.Where(op.Equal(steps, k), op.Squeeze(best, [rank(a) - 1]) + 1, pivots)
        return [a, pivots, rows_at(order, swap)]

    pivots = full([*batch_of(a), short_side(a)], 0, DataType.INT64)
    return LU(*sweep(short_side(a), step, to_working_dtype(a), pivots, _row_numbers(a)))


def swap_count(pivots: Value, b: Value) -> Dim:
    """Torch does not read the pivots, valid or not, if there is nothing to solve for."""
    return shape(pivots)[-1] * dims.minimum(numel(b), 1)


def _given_factors(packed: Value, pivots: Value, count: Dim) -> LU:
    rows, swaps = positions(shape(packed)[-2], 1), as_row(cast(pivots, DataType.INT64) - 1)

    def step(k: Value, order: Value) -> list[Value]:
        return [rows_at(order, exchange(rows, k, column(swaps, k)))]

    return LU(to_working_dtype(packed), pivots, *sweep(count, step, _row_numbers(packed)))


def _permutation(lu: LU) -> Value:
    return to_working_dtype(op.Equal(positions(shape(lu.packed)[-2], 1), transposed(lu.order)))


def _triangles(packed: Value) -> tuple[Value, Value]:
    size, last = short_side(packed), rank(packed) - 1
    lower = op.Trilu(narrowed(packed, last, 0, size), -1, upper=0)
    return lower + identity(shape(packed)[-2], size), op.Trilu(narrowed(packed, last - 1, 0, size))


@lowers(aten.linalg_lu_factor_ex, aten._lu_with_info)
def lu_factor(a: Value, pivot: bool, check_errors: bool = False) -> tuple[Value, Value, Value]:
    if not pivot:
        raise Unsupported("LU without pivoting has no CPU kernel to be checked against")
    lu = lu_decompose(a)
    return lu.packed, lu.pivots, lu.info()


lowers(aten.linalg_lu_factor)(lambda a, pivot: lu_factor(a, pivot)[:2])


@lowers(aten.linalg_lu)
def lu_matrices(a: Value, *, pivot: bool) -> list[Value]:
    packed, pivots, _ = lu_factor(a, pivot)
    return lu_unpack(packed, pivots, with_data=True, with_pivots=True)


@lowers(aten.lu_unpack)
def lu_unpack(packed: Value, pivots: Value, with_data: bool, with_pivots: bool) -> list[Value]:
    lu = _given_factors(packed, pivots, shape(pivots)[-1])
    nothing = full([0], 0, packed.dtype)
    triangles = _triangles(lu.packed) if with_data else (nothing, nothing)
    return [_permutation(lu) if with_pivots else nothing, *triangles]


def substitute_triangular(a: Value, b: Value, upper: bool, unit: bool = False) -> Value:
    """The x of a @ x = b. Only one triangle of `a` is read, and if `unit` not its diagonal."""
    a, rows = to_working_dtype(a), positions(shape(a)[-1], 1)

    def step(k: Value, x: Value) -> list[Value]:
        factors = column(a, k)
        found = row(x, k) if unit else row(x, k) / row(factors, k)
        x = op.Where(rows < k if upper else rows > k, x - factors * found, x)
        return [x if unit else op.Where(op.Equal(rows, k), found, x)]

    return sweep(shape(a)[-1], step, in_batch_with(to_working_dtype(b), a), backward=upper)[0]


@lowers(aten.linalg_solve_triangular)
def solve_triangular(a: Value, b: Value, *, upper: bool, left: bool, unitriangular: bool) -> Value:
    if left:
        return substitute_triangular(a, b, upper, unitriangular)
    return transposed(substitute_triangular(transposed(a), transposed(b), not upper, unitriangular))


@lowers(aten.triangular_solve)
def triangular_solve(b: Value, a: Value, upper: bool, flip: bool, unit: bool) -> list[Value]:
    return [
        substitute_triangular(transposed(a) if flip else a, b, upper != flip, unit),
        in_batch_with(a, b),
    ]


def solve_with_lu(lu: LU, b: Value, transpose: bool = False) -> Value:
    """The x of a @ x = b, or with `transpose` of a.T @ x = b."""
    if transpose:
        packed = transposed(lu.packed)
        x = substitute_triangular(
            packed, substitute_triangular(packed, b, upper=False), upper=True, unit=True
        )
        sources = total(_permutation(lu) * to_working_dtype(positions(shape(packed)[-1])), -1, True)
        return rows_at(x, cast(sources, DataType.INT64))
    b = rows_at(in_batch_with(b, lu.packed), lu.order)
    return substitute_triangular(
        lu.packed, substitute_triangular(lu.packed, b, upper=False, unit=True), upper=True
    )


def _solved_on_side(lu: LU, b: Value, left: bool, adjoint: bool = False) -> Value:
    return (
        solve_with_lu(lu, b, adjoint)
        if left
        else transposed(solve_with_lu(lu, transposed(b), not adjoint))
    )


@lowers(aten.linalg_lu_solve)
def lu_solve(packed: Value, pivots: Value, b: Value, *, left: bool, adjoint: bool) -> Value:
    return _solved_on_side(_given_factors(packed, pivots, swap_count(pivots, b)), b, left, adjoint)


lowers(aten.lu_solve)(
    lambda b, packed, pivots: lu_solve(packed, pivots, b, left=True, adjoint=False)
)


def holds_vectors(b: Value, a: Value) -> bool:
    """Whether torch reads a right-hand side as vectors: if it has the sizes of a column of `a`."""
    if rank(b) == 1 or rank(b) != rank(a) - 1:
        return rank(b) == 1
    pairs = list(zip(shape(a), shape(b)))
    same = [dims.equal(*pair) for pair in pairs]
    if all(same) or False in same:
        return all(same)
    if shape(b)[-2] == shape(a)[-2]:
        gap = sum(dims.maximum(m - n, n - m) for m, n in pairs)
        require_at_least(gap, 1, "torch reads the right-hand side as matrices, not as vectors")
        return False
    for pair in pairs:
        unify(*pair)
    return True


@lowers(aten._linalg_solve_ex)
def solve(
    a: Value, b: Value, *, left: bool = True, check_errors: bool = False
) -> list[Value | None]:
    lu = lu_decompose(a)
    if holds_vectors(b, a):
        x = op.Squeeze(_solved_on_side(lu, as_column(b), left), [rank(a) - 1])
    else:
        x = _solved_on_side(lu, b, left)
    return [x, None, None, lu.info()]


lowers(aten.linalg_solve)(lambda a, b, left: solve(a, b, left=left)[0])


@lowers(aten.linalg_solve_ex)
def solve_with_info(a: Value, b: Value, *, left: bool, check_errors: bool) -> Results:
    x, _, _, info = solve(a, b, left=left)
    return x, info


@lowers(aten.linalg_inv_ex)
def invert(a: Value, *, check_errors: bool = False) -> tuple[Value, Value]:
    lu = lu_decompose(a)
    return solve_with_lu(lu, identity_like(a)), lu.info()


@lowers(aten.linalg_inv, aten.inverse)
def inverse(a: Value) -> Value:
    return invert(a)[0]


def _real_form(a: Complex) -> Value:
    """The real matrices that act on a real part above an imaginary part as `a` does."""
    halves = [[a.real, -a.imag], [a.imag, a.real]]
    return concatenated([concatenated(half, rank(a.real) - 1) for half in halves], rank(a.real) - 2)


@lowers(aten.linalg_solve, promote="result", complex=True)
def solve_complex(a: Complex, b: Complex, *, left: bool = True) -> Complex:
    if not left:
        return solve_complex(a.map(transposed), b.map(transposed)).map(transposed)
    is_vectors, size = holds_vectors(b.real, a.real), shape(a.real)[-1]
    b = b.map(as_column) if is_vectors else b
    x = solve_with_lu(lu_decompose(_real_form(a)), concatenated([b.real, b.imag], rank(b.real) - 2))
    parts = Complex(*(narrowed(x, rank(x) - 2, start, size) for start in (0, size)))
    return parts.map(lambda part: op.Squeeze(part, [rank(x) - 1])) if is_vectors else parts


@lowers(aten.linalg_inv, aten.inverse, complex=True)
def inverse_complex(a: Complex) -> Complex:
    ones = identity_like(a.real)
    return solve_complex(a, Complex(ones, ones * 0))


@lowers(aten.linalg_tensorinv)
def tensor_inverse(a: Value, split: int) -> Value:
    size = dims.product(shape(a)[:split])
    return reshape(inverse(reshape(a, [size, size])), [*shape(a)[split:], *shape(a)[:split]])


@lowers(aten.linalg_tensorsolve)
def tensor_solve(a: Value, b: Value, last: list[int] | None) -> Value:
    a, size = moved(a, last or (), range(-len(last or ()), 0)), numel(b)
    x = solve_with_lu(lu_decompose(reshape(a, [size, size])), reshape(b, [size, 1]))
    return reshape(x, shape(a)[rank(b) :])


def _determinant_factors(a: Value) -> Value:
    lu = lu_decompose(a)
    factors = main_diagonal(lu.packed)
    return op.Where(op.Equal(lu.pivots, positions(shape(a)[-1]) + 1), factors, -factors)


@lowers(aten.linalg_det, aten.det)
def determinant(a: Value) -> Value:
    return product(_determinant_factors(a), -1)


@lowers(aten.linalg_slogdet, aten.slogdet)
def sign_and_log_determinant(a: Value) -> tuple[Value, Value]:
    factors = _determinant_factors(a)
    return product(op.Sign(factors), -1), total(op.Log(op.Abs(factors)), -1)


lowers(aten._linalg_det)(lambda a: [determinant(a), None, None])
lowers(aten._linalg_slogdet)(lambda a: [*sign_and_log_determinant(a), None, None])


@lowers(aten.logdet)
def log_determinant(a: Value) -> Value:
    sign, logarithm = sign_and_log_determinant(a)
    return where(sign < 0, NAN, logarithm)


@lowers(aten.linalg_cholesky, "aten::cholesky")
def cholesky(a: Value, upper: bool) -> Value:
    rows, columns = numbering(a)

    def step(k: Value, a: Value) -> list[Value]:
        found = column(a, k)
        found = found / op.Sqrt(row(found, k))
        a = op.Where(columns > k, a - found * transposed(found), a)
        return [op.Where(op.Equal(columns, k), found, a)]

    (packed,) = sweep(shape(a)[-1], step, to_working_dtype(transposed(a) if upper else a))
    lower = where(rows >= columns, packed, 0)
    return transposed(lower) if upper else lower


@lowers(aten.linalg_cholesky_ex)
def cholesky_with_info(a: Value, *, upper: bool, check_errors: bool) -> tuple[Value, Value]:
    root = cholesky(a, upper)
    return root, first_failure(op.IsNaN(main_diagonal(root)))


@lowers(aten.cholesky_solve)
def cholesky_solve(b: Value, root: Value, upper: bool) -> Value:
    first, second = (transposed(root), root) if upper else (root, transposed(root))
    return substitute_triangular(second, substitute_triangular(first, b, upper=False), upper=True)


@lowers(aten.cholesky_inverse)
def cholesky_inverse(root: Value, upper: bool) -> Value:
    return cholesky_solve(identity_like(root), root, upper)
