"""QR by Householder reflections, with the signs and storage of LAPACK's geqrf."""

from __future__ import annotations

from onnxsmith.exporter.operators.linalg.matrices import (
    as_row,
    column,
    identity,
    largest,
    numbering,
    row,
    short_side,
    sweep,
)
from onnxsmith.exporter.operators.registry import aten, lowers, working_dtype
from onnxsmith.exporter.operators.support.axes import narrowed, positions, transposed
from onnxsmith.exporter.operators.support.axis_reductions import total
from onnxsmith.exporter.operators.support.broadcasting import batch_of
from onnxsmith.exporter.operators.support.dtypes import to_working_dtype
from onnxsmith.exporter.operators.support.numerics import nonzero_or_one, where, with_sign
from onnxsmith.exporter.operators.support.shapes import full, rank, shape
from onnxsmith.ir import Dim, Value
from onnxsmith.ops import op


def _reflected(a: Value, stored: Value, tau: Value, rows: Value, k: Value) -> Value:
    """(1 - tau v v.T) @ a, where v is 1 in row k and the `stored` column below it."""
    v = op.Where(rows > k, stored, to_working_dtype(op.Equal(rows, k)))
    return a - (tau * v) * (transposed(v) @ a)


@lowers(aten.geqrf)
def reflectors(a: Value) -> tuple[Value, Value]:
    rows, columns = numbering(a)
    steps = positions(short_side(a))

    def step(k: Value, a: Value, taus: Value) -> list[Value]:
        x = column(a, k)
        head, tail = row(x, k), where(rows > k, x, 0)
        peak = largest(op.Abs(tail), -2)
        unit = nonzero_or_one(op.Max(peak, op.Abs(head)))  # so that no square overflows
        scaled = where(rows >= k, x / unit, 0)
        length = op.Sqrt(total(scaled * scaled, -2, True)) * unit
        corner = op.Where(op.Equal(peak, 0), head, -with_sign(length, head))
        tau, stored = (corner - head) / nonzero_or_one(corner), tail / nonzero_or_one(head - corner)
        a = op.Where(columns > k, _reflected(a, stored, tau, rows, k), a)
        a = op.Where(op.Equal(columns, k) & (rows >= k), op.Where(rows > k, stored, corner), a)
        return [a, op.Where(op.Equal(steps, k), op.Squeeze(tau, [rank(a) - 1]), taus)]

    taus = full([*batch_of(a), short_side(a)], 0, working_dtype())
    packed, taus = sweep(short_side(a), step, to_working_dtype(a), taus)
    return packed, taus


@lowers(aten.ormqr)
def times_q(packed: Value, taus: Value, a: Value, left: bool, transpose: bool) -> Value:
    if not left:
        return transposed(times_q(packed, taus, transposed(a), True, not transpose))
    packed, taus, rows = (
        to_working_dtype(packed),
        as_row(to_working_dtype(taus)),
        positions(shape(packed)[-2], 1),
    )

    def step(k: Value, a: Value) -> list[Value]:
        return [_reflected(a, column(packed, k), column(taus, k), rows, k)]

    return sweep(shape(taus)[-1], step, to_working_dtype(a), backward=not transpose)[0]


@lowers(aten.linalg_householder_product, aten.orgqr)
def q_columns(packed: Value, taus: Value, count: Dim | None = None) -> Value:
    rows, columns = shape(packed)[-2:]
    start = identity(rows, columns if count is None else count, batch_of(packed))
    return times_q(packed, taus, start, True, False)


@lowers(aten.linalg_qr)
def qr(a: Value, mode: str) -> tuple[Value, Value]:
    packed, taus = reflectors(a)
    size = shape(a)[-2] if mode == "complete" else short_side(a)
    q = full([0], 0, a.dtype) if mode == "r" else q_columns(packed, taus, size)
    return q, op.Trilu(narrowed(packed, rank(a) - 2, 0, size))


lowers("aten::qr")(lambda a, some: qr(a, "reduced" if some else "complete"))
