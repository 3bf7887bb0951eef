"""The shortest list of input checks that says as much as all that a trace gathered."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from onnxsmith.exporter.trace.checks import Cause, Check
from onnxsmith.ir import dims
from onnxsmith.sizes import scalars, solver
from onnxsmith.sizes.answers import Outcome
from onnxsmith.sizes.evaluation import Sizes, at, holds
from onnxsmith.sizes.scalars import And, Condition, Not, Truth

_LARGEST_THRESHOLD = 1 << 16


def simplified(checks: Iterable[Check], hints: Sizes) -> list[Check]:
    kept = list(checks)
    for position, check in enumerate(kept):
        others = [each.condition for each in kept if each is not check]
        shorter = _without_needless_premises(check.condition, others, hints)
        kept[position] = replace(check, condition=_as_threshold(shorter, hints))
    for check in kept[::-1]:  # a later check is the likelier to follow from earlier ones
        # What the graph needs must not rest on a check that may get no guard.
        strong = [c for c in kept if c.cause is Cause.EXPORT or check.cause is not Cause.EXPORT]
        if _follows(check.condition, [c.condition for c in strong if c is not check], hints):
            kept = [each for each in kept if each is not check]
    return kept


def _follows(truth: Truth, facts: Iterable[Truth], hints: Sizes) -> bool:
    return solver.solve([*facts, scalars.negation(truth)], hints) is Outcome.IMPOSSIBLE


def _without_needless_premises(
    condition: Condition, others: list[Condition], hints: Sizes
) -> Condition:
    """A check holds on the path where it was met. Other checks may cover the rest."""
    if not (isinstance(condition, Not) and isinstance(condition.condition, And)):
        return condition
    failure = list(condition.condition.parts)
    for premise in failure.copy():
        rest = [part for part in failure if part != premise]
        stronger = scalars.negation(scalars.conjunction(*rest))
        if rest and _follows(stronger, [condition, *others], hints):
            failure = rest
    return Not(And(tuple(failure))) if len(failure) > 1 else scalars.opposite(failure[0])


def _as_threshold(condition: Condition, hints: Sizes) -> Condition:
    """`n >= 33`, for a longer condition on one axis that is proved to say the same."""
    symbols = scalars.free_symbols(condition)
    if len(symbols) != 1:
        return condition
    (symbol,) = symbols
    gaps = [comparison.gap for comparison in scalars.comparisons(condition)]
    if len(gaps) == 1 and gaps[0] - dims.constant_term(gaps[0]) == symbol.dim:
        return condition
    low, high = 0, _LARGEST_THRESHOLD
    at_zero = holds(condition, at({symbol: low}))
    if holds(condition, at({symbol: high})) == at_zero:
        return condition
    while high - low > 1:
        middle = (low + high) // 2
        is_as_at_zero = holds(condition, at({symbol: middle})) == at_zero
        low, high = (middle, high) if is_as_at_zero else (low, middle)
    plain = scalars.is_nonnegative(low - symbol.dim if at_zero else symbol.dim - high)
    is_same = _follows(plain, [condition], hints) and _follows(condition, [plain], hints)
    return plain if is_same and not isinstance(plain, bool) else condition
