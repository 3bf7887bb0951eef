"""Operators that work at the edges of floating point: signs, exponents, overflow and NaN."""

from __future__ import annotations

import math
from typing import Any

from onnxsmith.exporter.operators.registry import aten, lowers, result_dtype
from onnxsmith.exporter.operators.support.common import cast
from onnxsmith.exporter.operators.support.numerics import (
    INF,
    NAN,
    finfo,
    is_finite,
    is_float,
    like,
    log1p_exp,
    precise,
    where,
    widen,
    widened,
    with_sign,
)
from onnxsmith.ir import Value
from onnxsmith.ops import op


@lowers(aten.copysign, promote="result")
def copysign(x: Value, other: Any) -> Value:
    return with_sign(op.Abs(x), like(other, x))


@lowers(aten.nan_to_num)
def nan_to_num(x: Value, nan: Any, posinf: Any, neginf: Any) -> Value:
    if not is_float(x):
        return x
    largest = float(finfo(x).max)
    if posinf is None and neginf is None:
        bounded = op.Clip(x, -largest, largest)
    else:
        bounded = where(op.Equal(x, INF), largest if posinf is None else posinf, x)
        bounded = where(op.Equal(x, -INF), -largest if neginf is None else neginf, bounded)
    return where(op.IsNaN(x), nan or 0, bounded)


def _gap(a: Value, b: Value) -> Value:
    """-|a - b|, which is 0 between equal infinities."""
    return where(op.Equal(a, b), 0, -op.Abs(a - b))


@lowers(aten.logaddexp, promote="result")
@widened
def logaddexp(a: Value, b: Value) -> Value:
    return op.Max(a, b) + log1p_exp(_gap(a, b))


@lowers(aten.logaddexp2, promote="result")
@widened
def logaddexp2(a: Value, b: Value) -> Value:
    return op.Max(a, b) + log1p_exp(_gap(a, b) * math.log(2)) / math.log(2)


@lowers(aten.hypot, promote="result")
@widened
def hypot(a: Value, b: Value) -> Value:
    """Scaled by the larger side, whose square might overflow."""
    a, b = op.Abs(a), op.Abs(b)
    large = op.Max(a, b)
    ratio = where(op.Equal(large, 0), 0, op.Min(a, b) / large)
    return where(op.IsInf(a) | op.IsInf(b), INF, large * op.Sqrt(ratio * ratio + 1))


def _times_power_of_two(x: Value, exponent: Value) -> Value:
    """In three steps, since the power alone may overflow where the product does not."""
    reach = 3 * (finfo(x).maxexp - 1)
    exponent = op.Clip(exponent, -reach, reach)
    third = op.Round(exponent / 3)
    factor = op.Pow(like(2, x), third)
    return x * factor * factor * op.Pow(like(2, x), exponent - 2 * third)


@lowers(aten.ldexp)
def ldexp(x: Value, exponent: Value) -> Value:
    if is_float(x) and not is_float(exponent):
        return _times_power_of_two(precise(x), precise(exponent))
    x = cast(x, result_dtype())
    return x * op.Pow(like(2, x), like(exponent, x))


@lowers(aten.frexp)
@widened
def frexp(x: Value) -> tuple[Value, Value]:
    ordinary = is_finite(x) & ~op.Equal(x, 0)
    guess = where(ordinary, op.Round(op.Log(op.Abs(x)) / math.log(2)), 0)
    scaled = _times_power_of_two(x, -guess)  # between 0.7 and 1.5
    carry = like(ordinary & (op.Abs(scaled) >= 1), x)
    return scaled / (carry + 1), guess + carry


@lowers(aten.nextafter, promote="result")
def nextafter(x: Value, toward: Value) -> Value:
    limits = finfo(x)
    x, toward = precise(x), precise(toward)
    largest, size = float(limits.max), op.Abs(x)
    mantissa, exponent = frexp(size)
    shrinks = op.Sign(x) * (toward - x) < 0
    exponent = exponent - like(shrinks & op.Equal(mantissa, 0.5), x)  # gaps halve below a power
    gap = where(size > 0, op.Pow(like(2, x), exponent - (limits.nmant + 1)), 0)
    gap = op.Max(gap, float(limits.smallest_subnormal))
    moved = where(shrinks, op.Min(size - gap, largest), size + gap)
    moved = where(op.IsNaN(x) | op.IsNaN(toward), NAN, op.Where(op.Equal(x, toward), size, moved))
    return with_sign(moved, op.Where(size > 0, x, toward))


@lowers(aten.xlogy, aten.special_xlogy)
def times_log(x: Any, y: Any, log: Any = op.Log) -> Value:
    x, y = (widen(cast(operand, result_dtype())) for operand in (x, y))
    return where(op.Equal(x, 0) & ~op.IsNaN(y), 0, x * log(y))


lowers(aten.special_xlog1py)(lambda x, y: times_log(x, y, op.Log1p))


@lowers(aten.logit, aten.special_logit, promote="result")
@widened
def logit(x: Value, eps: float | None) -> Value:
    if eps is not None and eps >= 0:
        x = where(x < eps, eps, where(x > 1 - like(eps, x), 1 - like(eps, x), x))
    return op.Log(x / (1 - x))


@lowers(aten.special_entr, promote="result")
@widened
def entropy(x: Value) -> Value:
    return where(x < 0, -INF, where(op.Equal(x, 0), 0, -x * op.Log(x)))
