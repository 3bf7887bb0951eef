"""Python's float arithmetic on sizes, in integers wherever those give exactly the same."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Literal, NamedTuple

from onnxsmith.ir import Dim, SymbolicDim, dims
from onnxsmith.sizes import evaluation, scalars
from onnxsmith.sizes.monotone import monotone
from onnxsmith.sizes.scalars import Computed, Condition, Datum, Formula, Real, Scalar, Truth

Relation = Literal["eq", "ge", "gt"]
Rounding = Literal["floor", "ceil", "round", "trunc"]

# Two fractions differ by far more than rounding, if one's denominator is at most this.
_LARGEST_DENOMINATOR = 10_000


def as_real(scalar: Scalar) -> Real:
    return scalars.as_dim(scalar) if isinstance(scalar, Condition) else scalar


def is_float(*values: object) -> bool:
    return any(isinstance(value, float | Formula) for value in values)


def formula(name: str, *args: Scalar) -> Real:
    reals = tuple(map(as_real, args))
    plain = [arg for arg in reals if isinstance(arg, int | float)]
    return evaluation.apply(name, *plain) if len(plain) == len(reals) else Formula(name, reals)


class Formulas:
    """Makes whole numbers and truths of formulas. Equal formulas get one symbol."""

    def __init__(self) -> None:
        self._symbols: dict[Formula, Computed] = {}

    def symbol_for(self, whole: Formula, low: float = -math.inf, high: float = math.inf) -> Dim:
        """The dim that stands for a formula whose value is a whole number."""
        if whole not in self._symbols:
            if function := monotone(whole):
                least, greatest = function.ends()
                if least == greatest and math.isfinite(least):
                    return int(least)
                low = int(least) if abs(least) < dims.INT64_MAX else low
                high = int(greatest) if abs(greatest) < dims.INT64_MAX else high
            self._symbols[whole] = Computed(whole, low, high)
        return self._symbols[whole].dim

    def truth_of(self, flag: Formula) -> Truth:
        """The condition for a formula whose value is 0 or 1."""
        return scalars.is_nonnegative(self.symbol_for(flag, 0, 1) - 1)

    def compare(self, relation: Relation, a: Scalar, b: Scalar) -> Truth:
        a, b = as_real(a), as_real(b)
        if (left := _ratio(a)) and (right := _ratio(b)):
            gap = left.top * right.bottom - right.top * left.bottom
            return _compare_with_zero(relation, gap)
        if (truth := _by_threshold(relation, a, b)) is not None:
            return truth
        flag = formula(relation, a, b)
        return self.truth_of(flag) if isinstance(flag, Formula) else bool(flag)

    def whole(self, rounding: Rounding, value: Real) -> Dim:
        if not isinstance(value, Formula):
            if isinstance(value, float):
                return round(value) if rounding == "round" else getattr(math, rounding)(value)
            return value
        if ratio := _ratio(value):
            if ratio.bottom == 1 or rounding == "floor":
                return ratio.top // ratio.bottom
            if rounding == "ceil":
                return dims.ceildiv(ratio.top, ratio.bottom)
            if rounding == "round" and isinstance(ratio.bottom, int):
                return _round_half_to_even(ratio.top, ratio.bottom)
        if rounding != "trunc":
            low = 0 if is_nonnegative(value) else -math.inf
            return self.symbol_for(Formula(rounding, (value,)), low)
        if is_nonnegative(value):
            return self.whole("floor", value)
        if ratio:
            above, below = dims.maximum(ratio.top, 0), dims.maximum(-ratio.top, 0)
            return above // ratio.bottom - below // ratio.bottom
        positive, negative = formula("max", value, 0.0), formula("max", formula("neg", value), 0.0)
        return self.whole("floor", positive) - self.whole("floor", negative)


def is_exact(value: Real) -> bool:
    """Whether a number is a whole one over a power of two, which any float type holds alike."""
    ratio = _ratio(value)
    return ratio is not None and ratio.is_exact


def is_nonnegative(value: Real) -> bool:
    if not isinstance(value, Formula):
        return value >= 0 if isinstance(value, float) else bool(dims.less_equal(0, value))
    if function := monotone(value):
        return function.ends()[0] >= 0
    if value.name == "max":
        return any(map(is_nonnegative, value.args))
    if value.name in ("float", "add", "mul", "truediv", "pow", "min"):
        return all(map(is_nonnegative, value.args))
    return value.name in ("sqrt", "abs", "exp")


def possible_errors(value: Formula) -> tuple[type[Exception], ...]:
    """What Python may raise in the formula's last step."""
    first, last = value.args[0], value.args[-1]
    if value.name == "sqrt":
        return () if is_nonnegative(first) else (ValueError,)
    if value.name in ("log", "log2", "log10", "asin", "acos"):
        return (ValueError,)
    if value.name in ("exp", "sinh", "cosh"):
        return (OverflowError,)
    if value.name != "pow":
        return ()
    errors: list[type[Exception]] = [] if isinstance(last, int | float) else [OverflowError]
    if not (is_nonnegative(first) and is_nonnegative(last)):
        errors += [ValueError, ZeroDivisionError]
    return tuple(errors)


class _Ratio(NamedTuple):
    """The float that is nearest to `top / bottom`, where `bottom` is not negative."""

    top: Dim
    bottom: Dim

    @property
    def is_exact(self) -> bool:
        return isinstance(self.bottom, int) and self.bottom.bit_count() == 1


def _ratio(value: Real) -> _Ratio | None:
    """A float as a ratio of dims, where it has been rounded once at most."""
    if isinstance(value, int | SymbolicDim):
        return _Ratio(value, 1)
    if isinstance(value, float):
        if not abs(value) < 2**53:
            return None
        fraction = Fraction(value).limit_denominator(_LARGEST_DENOMINATOR)
        return _Ratio(*fraction.as_integer_ratio()) if float(fraction) == value else None
    if isinstance(value, Datum):
        return None
    a, b = _ratio(value.args[0]), _ratio(value.args[-1])
    if a is None or b is None:
        return None
    if value.name in ("float", "neg"):
        return a if value.name == "float" else _Ratio(-a.top, a.bottom)
    if not (a.is_exact and b.is_exact):
        return None
    match value.name:
        case "truediv" if dims.less_equal(0, b.top) and b.top != 0:
            return _Ratio(a.top * b.bottom, a.bottom * b.top)
        case "mul":
            return _Ratio(a.top * b.top, a.bottom * b.bottom)
        case "add":
            return _Ratio(a.top * b.bottom + b.top * a.bottom, a.bottom * b.bottom)
        case "sub":
            return _Ratio(a.top * b.bottom - b.top * a.bottom, a.bottom * b.bottom)
    return None


def _round_half_to_even(top: Dim, bottom: int) -> Dim:
    half_up = (2 * top + bottom) // (2 * bottom)
    if bottom % 2:  # no quotient lies halfway
        return half_up
    halfway_to_an_odd_number = scalars.is_zero((2 * top - bottom) % (4 * bottom))
    return half_up - scalars.as_dim(halfway_to_an_odd_number)


def _compare_with_zero(relation: Relation, gap: Dim) -> Truth:
    constant = dims.constant_term(gap)
    for sign in (1, -1):  # as in int(sqrt(n)) == 37, which is a range of n
        symbol = dims.atom_of((gap - constant) * sign)
        if isinstance(symbol, Computed):
            pair: tuple[Real, Real] = symbol.formula, -constant * sign
            if (truth := _by_threshold(relation, *pair[::sign])) is not None:
                return truth
    if relation == "eq":
        return scalars.is_zero(gap)
    return scalars.is_nonnegative(gap if relation == "ge" else gap - 1)


def _by_threshold(relation: Relation, a: Real, b: Real) -> Truth | None:
    """The comparison of a monotone formula with a number, as one of the formula's size."""
    if relation == "eq":
        at_least, at_most = _by_threshold("ge", a, b), _by_threshold("ge", b, a)
        if at_least is None or at_most is None:
            return None
        return scalars.conjunction(at_least, at_most)
    test: Callable[[float, float], bool] = getattr(operator, relation)
    if isinstance(b, int | float) and (function := monotone(a)):
        return function.where(lambda value: test(value, b))
    if isinstance(a, int | float) and (function := monotone(b)):
        return function.where(lambda value: test(a, value))
    return None
