"""Elementwise arithmetic on two or three tensors."""

from __future__ import annotations

import functools
import math
from typing import TypeGuard

from onnxsmith.exporter.operators.registry import Scalar, aten, lowers, result_dtype
from onnxsmith.exporter.operators.support.dtypes import (
    HALVES,
    cast,
    cast_like,
    dtype_of,
    finfo,
    highest,
    is_bool,
    is_float,
    to_bool,
    widen,
    widens_halves,
)
from onnxsmith.exporter.operators.support.numerics import is_number, trunc, where
from onnxsmith.ir import DataType, Value
from onnxsmith.ops import loop, op

_POSITION_MAKERS = {"Add", "Cast", "Div", "Expand", "Mul", "Reshape", "Slice", "Sub", "Unsqueeze"}
_POSITION_STEPS = 8  # how far back to look, which keeps the cost linear


def _scaled(x: Value, alpha: Scalar) -> Value:
    return x if is_number(alpha, 1) else cast_like(mul(x, alpha), x)


def _is_position(x: Value) -> bool:
    """Whether floats come from a count or a table, so that a rounded factor would shift them."""
    for _ in range(_POSITION_STEPS):
        if (node := x.producer()) is None or node.op_type not in _POSITION_MAKERS:
            break
        x = next(source for source in node.inputs if source is not None)
    return not is_float(x) or x.const_value is not None


def _with_factor(x: Value, factor: Scalar) -> tuple[Value, Value]:
    """Both in one type. Torch does not round a number that scales a half-precision tensor."""
    if x.dtype in HALVES:
        if isinstance(factor, int | float):
            fits = float(finfo(x).tiny) <= abs(factor) <= float(finfo(x).max)
            fits = fits and not _is_position(x)
        else:
            fits = isinstance(factor, Value) and (factor.dtype == x.dtype or factor.shape != ())
        x = x if fits else widen(x)
    return x, cast_like(factor, x)


@lowers(aten.add, promote="result")
def add(x: Value, other: Scalar, alpha: Scalar = 1) -> Value:
    other = _scaled(cast_like(other, x), alpha)
    return x | other if is_bool(x) else x + other


@lowers(aten.sub, aten.subtract, promote="result")
def sub(x: Value, other: Scalar, alpha: Scalar = 1) -> Value:
    return x - _scaled(cast_like(other, x), alpha)


@lowers(aten.rsub, promote="result")
def rsub(x: Value, other: Scalar, alpha: Scalar = 1) -> Value:
    return sub(cast_like(other, x), x, alpha)


@lowers(aten.mul, aten.multiply, promote="result", keep=("other",))
def mul(x: Value, other: Scalar) -> Value:
    x, other = _with_factor(x, other)
    return x & other if is_bool(x) else x * other


@lowers(aten.div, aten.divide, aten.true_divide, promote="result", keep=("other",))
def div(x: Value, other: Scalar, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(x, other)
    x, other = _with_factor(x, other)
    return trunc(x / other) if rounding_mode and is_float(x) else x / other


@lowers(aten.floor_divide, promote="result", keep=("other",))
def floor_divide(x: Value, other: Scalar) -> Value:
    if not is_float(x):
        fits = type(other) is int and 0 < other <= highest(result_dtype())
        return x // (other if fits else cast_like(other, x))  # a plain number takes fewer nodes
    x, other = map(widen, _with_factor(x, other))
    # x / other may round up to a whole number, so divide what is left after the remainder.
    rest = op.Mod(x, other, fmod=1)
    quotient = (x - rest) / other - cast_like(op.Sign(rest) * other < 0, x)
    whole, plain = op.Floor(quotient), x / other
    whole = op.Where(op.Abs(quotient) > 0, whole + cast_like(quotient - whole > 0.5, x), plain * 0)
    return op.Where(op.Equal(other, 0), plain, whole)


@lowers(aten.remainder, promote="result")
def remainder(x: Scalar, other: Scalar) -> Value:
    x, other = cast(x, result_dtype()), cast(other, result_dtype())
    return x % other


@lowers(aten.fmod, promote="result")
def fmod(x: Value, other: Scalar) -> Value:
    other = cast_like(other, x)
    # ONNX Runtime's fmod takes integers through float64.
    return op.Mod(x, other, fmod=1) if is_float(x) else x - x / other * other


@lowers(aten.pow, aten.float_power, promote="result")
def power(base: Scalar, exponent: Scalar) -> Value:
    base = cast(base, result_dtype())
    if is_bool(base):
        return base | ~to_bool(exponent)
    if not is_float(base):
        return _integer_power(base, exponent)
    if is_number(exponent, 0.5):  # unlike Pow, NaN at -inf
        return op.Sqrt(base)
    if is_number(exponent, -0.5):
        return op.Reciprocal(op.Sqrt(base))
    if isinstance(exponent, float) and not exponent.is_integer():
        base = widen(base)
    return op.Pow(base, cast_like(exponent, base))


@lowers(aten.square, promote="result")
def square(x: Value) -> Value:
    return x * x


def _integer_power(base: Value, exponent: Scalar) -> Value:
    """By repeated squaring, which wraps round as torch does. Pow would go through float64."""
    if isinstance(exponent, int):
        factors = []
        for place in range(exponent.bit_length()):
            base = base * base if place else base
            if exponent >> place & 1:
                factors.append(base)
        return functools.reduce(op.Mul, factors) if factors else base * 0 + 1

    def step(_: Value, result: Value, factor: Value, left: Value) -> list[Value]:
        result = op.Where(op.Equal(left % 2, 1), result * factor, result)
        left = left / 2
        return [_any_positive(left), result, factor * factor, left]

    exponent = cast(cast_like(exponent, base), DataType.INT64)
    base = cast(base, DataType.INT64)
    # Under a negative exponent only the bases 1 and -1 give more than 0.
    start = cast((exponent >= 0) | op.Equal(op.Abs(base), 1), DataType.INT64)
    left = op.Where(exponent < 0, exponent % 2, exponent)
    return loop(None, step, [start, base, left], condition=True)[0]


def _any_positive(x: Value) -> Value:
    return op.ReduceMax(x, keepdims=0) > 0


@lowers(aten.gcd, promote="result")
def gcd(a: Value, b: Value) -> Value:
    def step(_: Value, a: Value, b: Value) -> list[Value]:
        rest = a % op.Max(b, 1)
        return [_any_positive(rest), op.Where(b > 0, b, a), rest]

    a, b = (op.Abs(cast(x, DataType.INT64)) for x in (a, b))
    return loop(None, step, [op.Max(a, b), op.Min(a, b)], condition=True)[0]


@lowers(aten.lcm, promote="result")
def lcm(a: Value, b: Value) -> Value:
    return op.Abs(a / cast_like(op.Max(gcd(a, b), 1), a) * b)


@lowers(aten.addcmul, promote="result")
@widens_halves
def addcmul(x: Value, a: Value, b: Value, *, value: Scalar) -> Value:
    return x + _scaled(a, value) * b


@lowers(aten.addcdiv, promote="result")
@widens_halves
def addcdiv(x: Value, a: Value, b: Value, *, value: Scalar) -> Value:
    return x + _scaled(a, value) / b


@lowers(aten.lerp, promote="result")
@widens_halves
def lerp(start: Value, end: Value, weight: Scalar) -> Value:
    """From the nearer end, so that the weights 0 and 1 are exact."""
    span = end - start
    if isinstance(weight, int | float):
        return start + span * weight if abs(weight) < 0.5 else end + span * (weight - 1)
    weight = cast_like(weight, start)
    near_start = op.Abs(weight) < 0.5
    return op.Where(near_start, start, end) + span * op.Where(near_start, weight, weight - 1)


@lowers(aten.maximum, aten.max.other, promote="result")
def maximum(a: Value, b: Value) -> Value:
    return a | b if is_bool(a) else op.Max(a, b)


@lowers(aten.minimum, aten.min.other, promote="result")
def minimum(a: Value, b: Value) -> Value:
    return a & b if is_bool(a) else op.Min(a, b)


def _numbers_first(a: Value, b: Value) -> tuple[Value, Value]:
    """Each with its NaNs replaced by the other."""
    if not is_float(a):
        return a, b
    return op.Where(op.IsNaN(a), b, a), op.Where(op.IsNaN(b), a, b)


@lowers(aten.fmax, promote="result")
def fmax(a: Value, b: Value) -> Value:
    return maximum(*_numbers_first(a, b))


@lowers(aten.fmin, promote="result")
def fmin(a: Value, b: Value) -> Value:
    return minimum(*_numbers_first(a, b))


def _is_plain_bound(bound: Scalar | None) -> TypeGuard[float]:
    return isinstance(bound, int | float) and not math.isnan(bound)


@lowers(aten.clamp, aten.clip, aten.clamp_min, promote="result")
def clamp(x: Value, low: Scalar | None, high: Scalar | None = None) -> Value:
    # Clip ignores a bound that is NaN, and takes the largest finite number for a missing one.
    if not is_bool(x) and _is_plain_bound(low) and _is_plain_bound(high):
        return op.Clip(x, cast_like(low, x), cast_like(high, x))
    x = x if low is None else maximum(x, cast_like(low, x))
    return x if high is None else minimum(x, cast_like(high, x))


@lowers(aten.clamp_max, promote="result")
def clamp_max(x: Value, high: Scalar) -> Value:
    return clamp(x, None, high)


@lowers(aten.heaviside)
def heaviside(x: Value, at_zero: Value) -> Value:
    if is_bool(x):
        return x | at_zero
    return where(op.Equal(x, 0), at_zero, x > 0, dtype_of(x))
