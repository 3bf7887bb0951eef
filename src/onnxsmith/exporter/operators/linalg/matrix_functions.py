"""Norms, powers and the exponential of matrices, cross products and Vandermonde matrices."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from onnxsmith.exporter.operators.aten.reductions import vector_norm
from onnxsmith.exporter.operators.linalg.lu_cholesky import inverse, invert
from onnxsmith.exporter.operators.linalg.matrices import as_column, identity_like, largest, sweep
from onnxsmith.exporter.operators.linalg.svd_eigh import singular_values
from onnxsmith.exporter.operators.registry import (
    Scalar,
    Unsupported,
    aten,
    lowers,
    require_at_least,
)
from onnxsmith.exporter.operators.support.axes import moved, positions
from onnxsmith.exporter.operators.support.axis_reductions import extreme, total, with_kept_axes
from onnxsmith.exporter.operators.support.dtypes import (
    cast,
    cast_like,
    to_working_dtype,
    widens_halves,
)
from onnxsmith.exporter.operators.support.numerics import INF, is_finite, where
from onnxsmith.exporter.operators.support.shapes import axis_of, expand, numel, rank, shape
from onnxsmith.ir import DataType, Dim, Value, dims
from onnxsmith.ops import loop, op

_TAYLOR_TERMS = 18  # enough for float64 where the norm is at most 1


@lowers(aten.linalg_matrix_norm, promote="result", keep=("ord",))
@widens_halves
def matrix_norm(
    x: Value,
    order: Scalar | str,
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DataType | None = None,
) -> Value:
    if order == "fro":
        return vector_norm(x, 2, dim, keepdim)
    if not isinstance(order, int | float | str):
        raise Unsupported("the order of the norm is not a constant")
    a = moved(x, dim, [-2, -1])
    if order in ("nuc", 2, -2):
        sizes = singular_values(a)
    else:
        sizes = total(op.Abs(a), -2 if order in (1, -1) else -1)
    if isinstance(order, str):
        return with_kept_axes(total(sizes, -1), x, dim, keepdim)
    return with_kept_axes(op.Max(extreme(sizes, -1, largest=order > 0), 0), x, dim, keepdim)


@lowers(aten.linalg_norm, promote="result", keep=("ord",))
def norm(
    x: Value,
    order: Scalar | str | None,
    dim: Sequence[int] | None,
    keepdim: bool,
    *,
    dtype: DataType | None,
) -> Value:
    axes = range(rank(x)) if dim is None else dim
    if order is not None and len(axes) == 2:
        return matrix_norm(x, order, list(axes), keepdim)
    if isinstance(order, str):
        raise Unsupported(f"the order {order!r} needs two axes")
    return vector_norm(x, order, dim, keepdim)


lowers(aten.nuclear_norm.dim)(lambda x, dim, keepdim: matrix_norm(x, "nuc", dim, keepdim))
lowers(aten.nuclear_norm.default)(lambda x, keepdim: matrix_norm(x, "nuc", keepdim=keepdim))


@lowers(aten.linalg_cond)
def condition_number(a: Value, order: Scalar | str | None) -> Value:
    if numel(a) == 0:
        return total(a, [-2, -1])
    if order is None or order in (2, -2):
        values = singular_values(a)
        ends = [op.Gather(values, end, axis=-1) for end in (0, -1)]
        return ends[1] / ends[0] if order == -2 else ends[0] / ends[1]
    inverted, info = invert(a)
    result = matrix_norm(to_working_dtype(a), order) * matrix_norm(inverted, order)
    return where((info > 0) | op.IsNaN(result), INF, result)


@lowers(aten.linalg_matrix_power, aten.matrix_power)
def matrix_power(a: Value, exponent: int) -> Value:
    if dims.static(exponent) == 0:
        return identity_like(a)
    a = inverse(a) if exponent < 0 else a
    factors = []
    for place in range(abs(exponent).bit_length()):
        a = a @ a if place else a
        if abs(exponent) >> place & 1:
            factors.append(a)
    return functools.reduce(op.MatMul, factors)


@lowers(aten.linalg_matrix_exp, aten.matrix_exp)
def matrix_exp(a: Value) -> Value:
    """Halve each matrix until it is small, sum the series, and square as often."""
    a, ones = to_working_dtype(a), identity_like(a)
    size = largest(total(op.Abs(a), -2, True), -1)
    halvings = where(is_finite(size), op.Ceil(op.Log(op.Max(size, 1)) / math.log(2)), 0)
    small = a * op.Pow(to_working_dtype(0.5), halvings)

    def add_term(k: Value, rest: Value) -> list[Value]:
        return [ones + small @ rest / to_working_dtype(k + 1)]

    def square(index: Value, power: Value) -> list[Value]:
        return [op.Where(to_working_dtype(index) < halvings, power @ power, power)]

    series = sweep(_TAYLOR_TERMS, add_term, ones, backward=True)
    return loop(cast(largest(halvings, None, False), DataType.INT64), square, series)[0]


@lowers(aten.linalg_cross, aten.cross)
@widens_halves
def cross(a: Value, b: Value, dim: int | None) -> Value:
    if dim is None:
        dim = next((i for i, size in enumerate(shape(a)) if size == 3), None)
        if dim is None:
            raise Unsupported("without `dim`, it needs an axis whose size is fixed at 3")
        for size in shape(a)[:dim]:
            require_at_least(dims.maximum(size - 3, 3 - size), 1, "cross takes the first axis of 3")
    axis = axis_of(a, dim)
    (a1, a2), (b1, b2) = (
        [op.Gather(x, order, axis=axis) for order in ([1, 2, 0], [2, 0, 1])] for x in (a, b)
    )
    return a1 * b2 - a2 * b1


@lowers(aten.linalg_vander, aten.vander, promote="result")
def vandermonde(x: Value, N: Dim | None, increasing: bool = True) -> Value:
    x = x if rank(x) else as_column(x)
    count = shape(x)[-1] if N is None else N
    exponents = positions(count) if increasing else op.Sub(count - 1, positions(count))
    base = as_column(x)

    def multiply(k: Value, powers: Value) -> list[Value]:
        return [op.Where(exponents > k, powers * base, powers)]

    return sweep(count, multiply, expand(cast_like(1, x), [*shape(x), count]))[0]
