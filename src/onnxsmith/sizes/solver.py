"""Whether conditions on sizes can hold: a witness, impossible, or unknown.

Sampling only finds witnesses. "Impossible" comes from the dim algebra or from Z3.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxsmith.ir import Dim, dims
from onnxsmith.ir.dims import Symbol
from onnxsmith.sizes import evaluation, scalars
from onnxsmith.sizes.answers import Answer, Outcome
from onnxsmith.sizes.evaluation import Sizes
from onnxsmith.sizes.sampling import Samples
from onnxsmith.sizes.scalars import Comparison, Condition, Not, Truth

_ROUNDS_OF_ALGEBRA = 4


def solve(truths: Sequence[Truth], hints: Sizes, *, expect_none: bool = False) -> Answer:
    """A witness has a value for each free symbol of the conditions, if it can one near its hint.

    With `expect_none`, samples have been tried already, and are not tried again.
    """
    if (answer := by_algebra(truths, hints)) is not Outcome.UNKNOWN:
        return answer
    whole = scalars.conjunction(*truths)
    conditions = [part for part in scalars.conjuncts(whole) if not isinstance(part, bool)]
    if not expect_none and (case := next(Samples(conditions, hints).nearest(), None)):
        return case
    from onnxsmith.sizes import smt

    return smt.decide(conditions)


def by_algebra(truths: Sequence[Truth], hints: Sizes) -> Answer:
    """The same without a search. The only witness that it tries is the hints."""
    whole = scalars.conjunction(*truths)
    if isinstance(whole, bool):
        return {} if whole else Outcome.IMPOSSIBLE
    if evaluation.holds(whole, evaluation.at(hints)):
        return {symbol: hints[symbol] for symbol in scalars.free_symbols(whole)}
    return Outcome.IMPOSSIBLE if _refuted_by_algebra(whole) else Outcome.UNKNOWN


def _refuted_by_algebra(truth: Truth) -> bool:
    """Put what the simplest conditions say of a symbol into the others, and simplify them."""
    for _ in range(_ROUNDS_OF_ALGEBRA):
        if isinstance(truth, bool):
            break
        parts = [part for part in scalars.conjuncts(truth) if not isinstance(part, bool)]
        values = _narrowed(parts)
        if values is None:
            return True
        if not (values := values or _solved(parts)):
            break
        try:
            truth = scalars.substitute(truth, values)
        except ZeroDivisionError:
            return False
    return truth is False


def _narrowed(conditions: Sequence[Condition]) -> dict[Symbol, Dim] | None:
    """For each symbol that conditions bound, one with those bounds. None if they leave no value."""
    ranges: dict[Symbol, tuple[float, float]] = {}
    for condition in conditions:
        comparison = condition.condition if isinstance(condition, Not) else condition
        if not isinstance(comparison, Comparison) or comparison.relation != ">=":
            continue
        least = -dims.constant_term(comparison.gap)
        if isinstance(symbol := dims.atom_of(comparison.gap + least), Symbol):
            low, high = ranges.get(symbol, (symbol.low, symbol.high))
            if comparison is condition:
                ranges[symbol] = max(low, least), high
            else:
                ranges[symbol] = low, min(high, least - 1)
    if any(low > high for low, high in ranges.values()):
        return None
    return {
        symbol: int(low) if low == high and math.isfinite(low) else dims.symbol("", low, high)
        for symbol, (low, high) in ranges.items()
    }


def _solved(conditions: Sequence[Condition]) -> dict[Symbol, Dim]:
    """One symbol, with what an equation says that it is."""
    for condition in conditions:
        if isinstance(condition, Comparison) and condition.relation == "==":
            for symbol in condition.gap.symbols:
                if (value := dims.solve(condition.gap, symbol)) is not None:
                    return {symbol: value}
    return {}
