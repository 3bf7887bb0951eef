"""Operators on the sign, mantissa and exponent of floats, and on NaN and the infinities."""

from __future__ import annotations

import math

from onnxsmith.exporter.operators.registry import Float, Scalar, aten, lowers, result_dtype
from onnxsmith.exporter.operators.support.dtypes import (
    cast,
    cast_like,
    finfo,
    is_float,
    to_working_dtype,
    widens_halves,
)
from onnxsmith.exporter.operators.support.numerics import INF, NAN, is_finite, where, with_sign
from onnxsmith.ir import Value
from onnxsmith.ops import op


@lowers(aten.copysign, promote="result")
def copysign(x: Value, other: Scalar) -> Value:
    return with_sign(op.Abs(x), cast_like(other, x))


@lowers(aten.nan_to_num)
def nan_to_num(x: Value, nan: Float | None, posinf: Float | None, neginf: Float | None) -> Value:
    if not is_float(x):
        return x
    largest = float(finfo(x).max)
    if posinf is None and neginf is None:
        bounded = op.Clip(x, -largest, largest)
    else:
        bounded = where(op.Equal(x, INF), largest if posinf is None else posinf, x)
        bounded = where(op.Equal(x, -INF), -largest if neginf is None else neginf, bounded)
    return where(op.IsNaN(x), nan or 0, bounded)


def _times_power_of_two(x: Value, exponent: Value) -> Value:
    """In three steps, since the power alone may overflow where the product does not."""
    reach = 3 * (finfo(x).maxexp - 1)
    exponent = op.Clip(exponent, -reach, reach)
    third = op.Round(exponent / 3)
    factor = op.Pow(cast_like(2, x), third)
    return x * factor * factor * op.Pow(cast_like(2, x), exponent - 2 * third)


@lowers(aten.ldexp)
def ldexp(x: Value, exponent: Value) -> Value:
    if is_float(x) and not is_float(exponent):
        return _times_power_of_two(to_working_dtype(x), to_working_dtype(exponent))
    x = cast(x, result_dtype())
    return x * op.Pow(cast_like(2, x), cast_like(exponent, x))


@lowers(aten.frexp)
@widens_halves
def frexp(x: Value) -> tuple[Value, Value]:
    ordinary = is_finite(x) & ~op.Equal(x, 0)
    guess = where(ordinary, op.Round(op.Log(op.Abs(x)) / math.log(2)), 0)
    scaled = _times_power_of_two(x, -guess)  # between 0.7 and 1.5
    carry = cast_like(ordinary & (op.Abs(scaled) >= 1), x)
    return scaled / (carry + 1), guess + carry


@lowers(aten.nextafter, promote="result")
def nextafter(x: Value, toward: Value) -> Value:
    limits = finfo(x)
    x, toward = to_working_dtype(x), to_working_dtype(toward)
    largest, size = float(limits.max), op.Abs(x)
    mantissa, exponent = frexp(size)
    shrinks = op.Sign(x) * (toward - x) < 0
    exponent = exponent - cast_like(
        shrinks & op.Equal(mantissa, 0.5), x
    )  # gaps halve below a power
    gap = where(size > 0, op.Pow(cast_like(2, x), exponent - (limits.nmant + 1)), 0)
    gap = op.Max(gap, float(limits.smallest_subnormal))
    moved = where(shrinks, op.Min(size - gap, largest), size + gap)
    moved = where(op.IsNaN(x) | op.IsNaN(toward), NAN, op.Where(op.Equal(x, toward), size, moved))
    return with_sign(moved, op.Where(size > 0, x, toward))
