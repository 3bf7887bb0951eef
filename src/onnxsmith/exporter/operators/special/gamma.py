"""The gamma function's family. Formulas are cited by their numbers in NIST's DLMF."""

from __future__ import annotations

import math

from onnxsmith.exporter.operators.registry import aten, decomposes, lowers, working_dtype
from onnxsmith.exporter.operators.special.approximation import ChebyshevFit, lowers_in_floats
from onnxsmith.exporter.operators.special.error_function import erfc
from onnxsmith.exporter.operators.special.trigonometry import sin_pi
from onnxsmith.exporter.operators.support.axis_reductions import any_true
from onnxsmith.exporter.operators.support.dtypes import cast_like, to_working_dtype
from onnxsmith.exporter.operators.support.numerics import INF, NAN, polynomial, where
from onnxsmith.exporter.operators.support.shapes import expand, shape
from onnxsmith.ir import DataType, Value
from onnxsmith.ops import loop, op

# The Bernoulli numbers by their index.
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}
_FAR = 10  # from here on, series in those numbers are as exact as float64
# Beyond this shape, the incomplete gamma's iterations would be too many, or lose their digits.
_LARGE_SHAPE = {DataType.DOUBLE: 1e5, DataType.FLOAT: 20}
_LGAMMA = ChebyshevFit(lambda t: (t + 1).lgamma() / (t * (t - 1)), 0, 2)  # without its two zeros


def _is_pole(x: Value) -> Value:
    return (x <= 0) & op.Equal(op.Floor(x), x)


def _stirling(z: Value) -> Value:
    """Stirling's series for lgamma (5.11.1)."""
    series = polynomial(1 / (z * z), [b / (n * (n - 1)) for n, b in _BERNOULLI.items()]) / z
    return (z - 0.5) * (op.Log(z) - 1) + series + (math.log(2 * math.pi) - 1) / 2


def _positive_lgamma(x: Value) -> Value:
    """Small arguments are stepped up. That would cost float32 its digits, so it has a fit."""
    if x.dtype != DataType.DOUBLE:
        below_one = x < 1
        excess = op.Where(below_one, x, x - 1)
        fitted = excess * (excess - 1) * _LGAMMA(excess) - where(below_one, op.Log(x), 0)
        return op.Where(x < 3, fitted, _stirling(x))
    near = x < _FAR
    stirling = _stirling(op.Where(near, x + _FAR, x))
    steps = pair = x * (x + (_FAR - 1))
    for k in range(1, _FAR // 2):
        steps = steps * (pair + k * (_FAR - 1 - k))  # (x + k) * (x + 9 - k)
    result = stirling - where(near, op.Log(steps), 0)
    return where(op.Equal(x, 1) | op.Equal(x, 2), 0, result)


@lowers_in_floats(aten.lgamma, aten.special_gammaln)
def lgamma(x: Value) -> Value:
    direct = _positive_lgamma(op.Abs(x))
    reflected = math.log(math.pi) - op.Log(op.Abs(sin_pi(x))) - op.Log(-x) - direct
    return where(_is_pole(x), INF, op.Where(x < 0, reflected, direct))


@lowers(aten.mvlgamma, aten.special_multigammaln, promote="result")
def mvlgamma(x: Value, p: int) -> Value:
    terms = lgamma(op.Unsqueeze(to_working_dtype(x), [-1]) - [k / 2 for k in range(p)])
    return op.ReduceSum(terms, [-1], keepdims=0) + p * (p - 1) / 4 * math.log(math.pi)


@lowers_in_floats(aten.digamma, aten.special_digamma, aten.special_psi)
def digamma(x: Value) -> Value:
    """The asymptotic series (5.11.2) after stepping up, and reflection (5.5.4)."""
    positive = op.Where(x < 0, 1 - x, x)
    z = positive + _FAR
    series = polynomial(1 / (z * z), [0, *(b / n for n, b in _BERNOULLI.items())])
    steps = op.Sum(1 / positive, *(1 / (positive + k) for k in range(1, _FAR)))
    direct = op.Log(z) - 0.5 / z - series - steps
    turn = (x - op.Round(x)) * math.pi
    reflected = where(_is_pole(x), NAN, direct - math.pi * op.Cos(turn) / op.Sin(turn))
    return op.Where(x < 0, reflected, direct)


@lowers_in_floats(aten.special_zeta)
def zeta(s: Value, q: Value) -> Value:
    """Hurwitz's zeta: terms one by one until q is large, then Euler and Maclaurin's sum."""
    undefined = (s < 1) | ((q <= 0) & ~_is_pole(q) & ~op.Equal(op.Floor(s), s))
    infinite = op.Equal(s, 1) | _is_pole(q)
    start = where(undefined | infinite, 1, q)

    def step(index: Value, total: Value, a: Value) -> list[Value]:
        return [(index < _FAR) | any_true(a < _FAR), total + op.Pow(a, -s), a + 1]

    zeros = expand(cast_like(0, q), shape(start))
    total, a = loop(None, step, [zeros, start], condition=True)
    rising, tail = s / a, a / (s - 1) + 0.5
    for n, bernoulli in _BERNOULLI.items():
        tail = tail + rising * (bernoulli / math.factorial(n))
        rising = rising * (s + (n - 1)) * (s + n) / (a * a)
    power = op.Pow(a, -s)
    total = total + where(op.Equal(power, 0) & (op.Abs(total) > 0), 0, power * tail)
    return where(undefined, NAN, where(infinite, INF, total))


@lowers(aten.polygamma, aten.special_polygamma, promote="result")
def polygamma(n: int, x: Value) -> Value:
    x = to_working_dtype(x)
    if n == 0:
        return digamma(x)
    if n == 1:
        direct = where(op.IsInf(x), 0, zeta(cast_like(2, x), op.Where(x < 0, 1 - x, x)))
        return op.Where(x < 0, (math.pi / sin_pi(x)) ** 2 - direct, direct)
    factorial = float(math.factorial(n)) if n <= 170 else INF
    return zeta(cast_like(n + 1, x), x) * (factorial if n % 2 else -factorial)


# Its arguments come in another order than polygamma's, so the tracer cannot pair the two.
decomposes(aten.polygamma_)(lambda x, n: x.copy_(x.polygamma(n)))


def _settled(x: Value) -> float:
    """The relative change below which an iteration has converged."""
    return 1e-15 if x.dtype == DataType.DOUBLE else 4e-7


def _iterated_tail(a: Value, x: Value) -> tuple[Value, Value]:
    """Whether the lower tail is the one found, by its series (8.7.1), and the tail.

    The upper one comes from Legendre's continued fraction, by Lentz's method.
    """
    is_lower = x < a + 1

    def step(index: Value, total: Value, *state: Value) -> list[Value]:
        term, c, d, unsettled = state
        k = cast_like(index + 1, x)
        term = term * x / (a + k)
        numerator, denominator = k * (a - k), x - a + (2 * k + 1)
        c, d = denominator + numerator / c, 1 / (denominator + numerator * d)
        updated = op.Where(is_lower, total + term, total * c * d)
        moves = unsettled & (op.Abs(updated - total) > op.Abs(total) * _settled(x))
        # A fraction that has settled would only gather rounding errors from here on.
        return [any_true(moves), op.Where(unsettled | is_lower, updated, total), term, c, d, moves]

    ones = expand(cast_like(1, x), shape(is_lower))
    first = 1 / (x - a + 1)
    starts = [op.Where(is_lower, ones / a, first), ones / a, ones * INF, first, ones > 0]
    total = loop(10_000, step, starts, condition=True)[0]
    return is_lower, total * op.Exp(a * op.Log(x) - x - _positive_lgamma(a))


def _uniform_tail(a: Value, x: Value, sign: int) -> Value:
    """Temme's expansion for large a (8.12.3), to its second correction.

    Near x = a the closed forms cancel, so their series stand in.
    """
    excess = (x - a) / a
    is_near = op.Abs(excess) < 0.4
    series = excess * excess * polynomial(-excess, [1 / n for n in range(2, 20)])
    eta = op.Sign(excess) * op.Sqrt(2 * op.Where(is_near, series, excess - op.Log(x / a)))
    first = polynomial(eta, [-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835, -139 / 777600])
    second = polynomial(eta, [-1 / 540, -1 / 288, 1 / 378, -77 / 77760])
    inverse = 1 / excess
    first = op.Where(is_near, first, inverse - 1 / eta)
    second = op.Where(
        is_near, second, 1 / (eta * eta * eta) - polynomial(inverse, [0, 1 / 12, 1, 1])
    )
    correction = op.Exp(a * eta * eta / -2) / op.Sqrt(a * (2 * math.pi)) * (first + second / a)
    return erfc(eta * op.Sqrt(a / 2) * sign) / 2 + correction * sign


def _incomplete(a: Value, x: Value, *, upper: bool) -> Value:
    large = a > _LARGE_SHAPE[working_dtype()]
    is_lower, tail = _iterated_tail(where(large, 1, a), x)
    result = op.Where(~is_lower if upper else is_lower, tail, 1 - tail)
    result = op.Where(large, _uniform_tail(a, x, 1 if upper else -1), result)
    all_below, all_above = op.Equal(a, 0) | op.IsInf(x), op.Equal(x, 0) | op.IsInf(a)
    result = where(all_below | all_above, all_above if upper else all_below, result, result.dtype)
    return where(
        (a < 0) | (x < 0) | (op.IsInf(a) & op.IsInf(x)) | (op.Equal(a, 0) & ~(x > 0)), NAN, result
    )


lowers_in_floats(aten.igamma, aten.special_gammainc)(lambda a, x: _incomplete(a, x, upper=False))
lowers_in_floats(aten.igammac, aten.special_gammaincc)(lambda a, x: _incomplete(a, x, upper=True))
