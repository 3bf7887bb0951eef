"""Float formulas that only rise or only fall with one size, such as `n * 0.02` or `log10(n)`.

Rounding keeps order. So bisection, on the formula as Python computes it, finds the exact size at
which it passes a number, and the graph can compare integers instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from onnxsmith.ir import SymbolicDim, dims
from onnxsmith.sizes.evaluation import apply
from onnxsmith.sizes.scalars import Datum, Formula, Real, Truth, is_nonnegative, negation

_KEEPING_ORDER = {"add", "sub", "mul", "neg", "float", "floor", "ceil", "round", "min", "max"}
_KEEPING_ORDER |= {"sqrt", "exp", "log", "log2", "log10", "tanh", "atan", "sinh"}
_MOST_STEPS = 130


@dataclass(frozen=True)
class Monotone:
    """`formula`, as a function of `size`. Python accepts sizes from `first` to `last`."""

    formula: Real
    size: SymbolicDim
    first: int
    last: int

    def at(self, size: int) -> float:
        return _value(self.formula, size)

    def ends(self) -> tuple[float, float]:
        """The least and the greatest value."""
        values = self.at(self.first), self.at(self.last)
        return min(values), max(values)

    def where(self, test: Callable[[float], bool]) -> Truth:
        """For which sizes a test holds that turns at most once, such as `value > 30`."""
        at_first = test(self.at(self.first))
        if test(self.at(self.last)) == at_first:
            return at_first
        turn = self._first_after(self.first, lambda value: test(value) != at_first)
        past_the_turn = is_nonnegative(self.size - turn)
        return negation(past_the_turn) if at_first else past_the_turn

    def _first_after(self, start: int, test: Callable[[float], bool]) -> int:
        """The least size whose value passes the test, as that of `last` does."""
        low, high = start, self.last
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if test(self.at(middle)) else (middle, high)
        return high


@lru_cache(1024)
def monotone(formula: Real) -> Monotone | None:
    if isinstance(formula, SymbolicDim):
        low, high = dims.bounds(formula)
        first, last = max(low, -dims.INT64_MAX), min(high, dims.INT64_MAX)
        return Monotone(formula, formula, int(first), int(last))
    if not isinstance(formula, Formula) or isinstance(formula, Datum):
        return None
    varying = [arg for arg in formula.args if not isinstance(arg, int | float)]
    if len(varying) != 1 or (inner := monotone(varying[0])) is None:
        return None
    if not _keeps_order(formula, inner):
        return None
    first, last = inner.first, inner.last
    if math.isnan(_value(formula, first)):  # as log(0) and 1 / 0 are, for which Python raises
        first += 1
    if math.isnan(_value(formula, first)) or math.isnan(_value(formula, last)):
        return None
    return Monotone(formula, inner.size, first, last)


@lru_cache(256)
def steps(function: Monotone) -> list[tuple[int, float]] | None:
    """If a whole-numbered function has few values: each, after the first size that gives it."""
    low, high = function.ends()
    if min(high - low, function.last - function.first) > _MOST_STEPS:
        return None
    found = [(function.first, function.at(function.first))]
    while found[-1][1] != function.at(function.last):
        size = function._first_after(found[-1][0], lambda value: value != found[-1][1])
        found.append((size, function.at(size)))
    return found


def _keeps_order(formula: Formula, inner: Monotone) -> bool:
    """Whether the outermost function only rises or only falls over the values of `inner`."""
    first = formula.args[0]
    if formula.name in _KEEPING_ORDER:
        return True
    if formula.name == "truediv" and first == inner.formula:
        return True
    if formula.name == "pow" and isinstance(first, int | float):
        return first > 0
    return formula.name in ("truediv", "pow", "abs") and inner.ends()[0] >= 0


def _value(formula: Real, size: int) -> float:
    if isinstance(formula, Formula):
        return apply(formula.name, *(_value(arg, size) for arg in formula.args))
    return size if isinstance(formula, SymbolicDim) else formula
