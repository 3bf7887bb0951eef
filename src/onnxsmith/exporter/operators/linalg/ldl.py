"""The LDL factorization of symmetric matrices, with the pivots and storage of LAPACK's sytrf."""

from __future__ import annotations

import math

from onnxsmith.exporter.operators.linalg.lu_cholesky import lu_decompose, solve_with_lu, swap_count
from onnxsmith.exporter.operators.linalg.matrices import (
    as_row,
    column,
    exchange,
    first_failure,
    largest,
    main_diagonal,
    mirrored,
    numbering,
    row,
    rows_at,
    sweep,
)
from onnxsmith.exporter.operators.registry import aten, lowers, working_dtype
from onnxsmith.exporter.operators.support.axes import transposed
from onnxsmith.exporter.operators.support.axis_reductions import total
from onnxsmith.exporter.operators.support.broadcasting import batch_of, in_batch_with
from onnxsmith.exporter.operators.support.dtypes import cast, to_working_dtype
from onnxsmith.exporter.operators.support.numerics import nonzero_or_one, where
from onnxsmith.exporter.operators.support.shapes import full, rank, shape
from onnxsmith.ir import DataType, Value
from onnxsmith.ops import op

_GROWTH = (1 + math.sqrt(17)) / 8  # Bunch and Kaufman's threshold


def _reordered(a: Value, order: Value) -> Value:
    """Symmetric matrices with their rows and their columns in a new order."""
    return rows_at(transposed(rows_at(a, order)), order)


def _pivot(a: Value, k: Value, rows: Value) -> tuple[Value, Value]:
    """The row to swap in at step k, and whether it makes a block of two with row k."""
    sizes = op.Abs(column(a, k))
    own, below = row(sizes, k), where(rows > k, sizes, 0)
    best, peak = op.ArgMax(below, axis=rank(a) - 2), largest(below, -2)
    rival = op.Abs(transposed(rows_at(a, best)))
    rival_peak = largest(where((rows >= k) & ~op.Equal(rows, best), rival, 0), -2)
    moves = (own < peak * _GROWTH) & (own * rival_peak < peak * peak * _GROWTH)
    return op.Where(moves, best, k), moves & (rows_at(rival, best) < rival_peak * _GROWTH)


@lowers(aten.linalg_ldl_factor_ex)
def ldl_factor(a: Value, *, hermitian: bool, check_errors: bool = False) -> list[Value]:
    rows, columns = numbering(a)
    size = shape(a)[-1]

    def step(k: Value, rest: Value, packed: Value, pivots: Value, is_done: Value) -> list[Value]:
        """`is_done` marks the matrices where the last step's block covered this column too."""
        chosen, is_pair = _pivot(rest, k, rows)
        chosen, is_pair = op.Where(is_done, k, chosen), is_pair & ~is_done
        last = k + cast(is_pair, DataType.INT64)
        rest = _reordered(rest, exchange(rows, last, chosen))
        # The block is [[p, q], [q, r]]. A single pivot gets q = 0 and r = 1.
        left, right = column(rest, k), where(is_pair, transposed(rows_at(rest, last)), 0)
        p, q, r = row(left, k), row(right, k), where(is_pair, rows_at(right, last), 1)
        scale = nonzero_or_one(p * r - q * q)
        first, second = (left * r - right * q) / scale, (right * p - left * q) / scale
        block = (columns >= k) & (columns <= last) & ~is_done
        stored = op.Where(rows > last, op.Where(op.Equal(columns, k), first, second), rest)
        return [
            op.Where(is_done, rest, rest - first * transposed(left) - second * transposed(right)),
            op.Where(block & (rows >= columns), stored, packed),
            op.Where(block, op.Where(is_pair, -(chosen + 1), chosen + 1), pivots),
            is_pair,
        ]

    _, packed, pivots, _ = sweep(
        size,
        step,
        mirrored(to_working_dtype(a)),
        full(shape(a), 0, working_dtype()),
        full([*batch_of(a), 1, size], 0, DataType.INT64),
        full([*batch_of(a), 1, 1], False, DataType.BOOL),
    )
    pivots = op.Squeeze(pivots, [rank(a) - 2])
    return [packed, pivots, first_failure(op.Equal(main_diagonal(packed), 0) & (pivots > 0))]


lowers(aten.linalg_ldl_factor)(lambda a, hermitian: ldl_factor(a, hermitian=hermitian)[:2])


@lowers(aten.linalg_ldl_solve)
def ldl_solve(packed: Value, pivots: Value, b: Value, *, hermitian: bool) -> Value:
    """Undo the lower factor column by column, then the diagonal blocks, then its transpose."""
    rows, columns = numbering(packed)
    packed, pivots = to_working_dtype(packed), as_row(cast(pivots, DataType.INT64))
    in_pair = cast(pivots < 0, DataType.INT64)
    opens_pair = in_pair * (op.CumSum(in_pair, rank(pivots) - 1) % 2)
    block_ends = columns + opens_pair
    swapped = op.Where(in_pair > opens_pair, columns, op.Abs(pivots) - 1)
    multipliers = where(rows > block_ends, packed, 0)

    def with_swap(k: Value, x: Value) -> Value:
        return rows_at(x, exchange(rows, column(block_ends, k), column(swapped, k)))

    def down(k: Value, x: Value) -> list[Value]:
        x = with_swap(k, x)
        return [x - column(multipliers, k) * row(x, k)]

    def up(k: Value, x: Value) -> list[Value]:
        known = total(column(multipliers, k) * x, -2, True)
        return [with_swap(k, op.Where(op.Equal(rows, k), x - known, x))]

    count, blocks = swap_count(pivots, b), mirrored(where(rows > block_ends, 0, packed))
    (x,) = sweep(count, down, in_batch_with(to_working_dtype(b), packed))
    return sweep(count, up, solve_with_lu(lu_decompose(blocks), x), backward=True)[0]
