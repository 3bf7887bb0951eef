"""What the trace knows and assumes about sizes, on the path that it is following."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from onnxsmith.diagnostics import Location
from onnxsmith.exporter.capture.sampling import (
    Solutions,
    bounds_one_symbol,
    derivation,
    free_symbols,
)
from onnxsmith.exporter.trace.record import Record
from onnxsmith.ir import Dim, Origin, SymbolicDim, dims
from onnxsmith.ir.dims import Symbol
from onnxsmith.sizes import scalars
from onnxsmith.sizes.scalars import Condition, Truth


@dataclass(frozen=True)
class Check:
    """A condition that the inputs must meet for the graph to stand for the model."""

    condition: Condition
    reason: str
    location: Location | None
    raised: bool  # by the model itself


class Hints(dict[Symbol, int]):
    """A plausible value for each free symbol. One that comes from data starts as a small number."""

    def __missing__(self, symbol: Symbol) -> int:
        return int(min(max(2, symbol.low), symbol.high))


class ShapeEnv:
    def __init__(self, record: Record, example: dict[Symbol, int], unnamed: set[Symbol]) -> None:
        self.record, self.example, self._unnamed = record, example, unnamed
        self.hints = Hints(example)
        self.path: list[Condition] = []  # the sides taken at the branches that are still open
        self.checks: dict[Condition, Check] = {}
        self.pins: list[tuple[Any, Origin]] = []  # sizes that Python took as plain numbers
        self.branches: dict[Condition, Origin] = {}
        # Input axes found to be other than declared. The trace is then made again.
        self.equalities: dict[Symbol, tuple[Dim, Origin]] = {}
        self.broadcasts: dict[tuple[Dim, Dim], Origin] = {}
        self._witnesses: list[Hints] = []  # sizes that take each side of each branch
        self._solutions: dict[tuple[Condition, ...], Solutions] = {}

    def hint(self, scalar: Any, hints: Hints | None = None) -> Any:
        chosen = self.hints if hints is None else hints

        def value_of(leaf: Any) -> Any:
            if not isinstance(leaf, Symbol):
                return 1.0
            formula = derivation(self.record, leaf)
            return int(scalars.number(formula, value_of)) if formula else chosen[leaf]

        return scalars.number(scalar, value_of)

    def from_data(self, scalar: Any) -> bool:
        """Whether the sizes of the inputs are not enough to settle the scalar."""
        if any(not isinstance(leaf, Symbol) for leaf in scalars.leaves(scalar)):
            return True
        return any(symbol not in self.example for symbol in free_symbols(self.record, scalar))

    def on_example(self) -> bool:
        """Whether the example is sure to take the present path."""
        example = Hints(self.example)
        return all(not self.from_data(side) and self.hint(side, example) for side in self.path)

    def solutions(self, *conditions: Condition, about: Any = None) -> Solutions:
        """Sizes that meet the conditions, and each fact that bears on them or on `about`."""
        wanted = list(conditions)
        symbols = {s for item in (*conditions, about) for s in free_symbols(self.record, item)}
        facts = {fact: set(free_symbols(self.record, fact)) for fact in (*self.path, *self.checks)}
        while related := [fact for fact, own in facts.items() if own & symbols]:
            symbols.update(*map(facts.pop, related))
            wanted += related
        if (key := tuple(wanted)) not in self._solutions:
            self._solutions[key] = Solutions(self.record, wanted, self.hints, self._witnesses)
        return self._solutions[key]

    def settled(self, condition: Condition, origin: Callable[[], Origin]) -> bool | None:
        """The condition's value, if the facts leave it only one."""
        for side, value in ((condition, True), (scalars.negation(condition), False)):
            if side in self.path or side in self.checks:
                return value
        for value in (True, False):
            other: Any = scalars.negation(condition) if value else condition
            if not self.solutions(other).count:  # which is no proof, so it is kept as a check
                self.require(scalars.negation(other), "the model branches on this", origin())
                return value
        return None

    def follow(self, side: Condition) -> None:
        """Take a side of a branch, and move the hints onto it."""
        if not self.hint(side):
            self.hints = Hints(self.hints | next(self.solutions(side).nearest(self.hints), {}))
        self.path.append(side)
        if self.hints not in self._witnesses:
            self._witnesses.append(Hints(self.hints))

    def require(self, truth: Truth, reason: str, origin: Origin, raised: bool = False) -> None:
        """Assume from now on that the present path implies `truth`."""
        if isinstance(truth, Condition) and truth.kind == "and":
            for part in truth.args:
                self.require(part, reason, origin, raised)
            return
        implied = scalars.negation(scalars.conjunction(*self.path, scalars.negation(truth)))
        if isinstance(implied, bool) or implied in self.checks:
            return
        broken: Any = scalars.negation(implied)
        if bounds_one_symbol(implied) and not Solutions(self.record, [broken], self.hints).count:
            return  # it holds on both sides of each of its bounds, and so everywhere
        if implied.kind == "==":
            self.equate(implied.args[0], 0, origin)
        self.checks[implied] = Check(implied, reason, origin.location, raised)
        if not self.hint(implied):
            self.hints = Hints(self.hints | next(self.solutions(implied).nearest(self.hints), {}))

    def equate(self, left: Dim, right: Dim, origin: Origin, *, or_one: bool = False) -> bool:
        """Learn that two sizes are equal, if that makes one input axis a sum of others."""
        gap = left - right
        if self.pins:  # the equality may come from a frozen size, and not from the model
            return False
        if self.path or not isinstance(gap, SymbolicDim) or self.from_data(gap) or self.hint(gap):
            return False
        if or_one and self.hint(left) == 1:
            return False
        # The last axis declared gives way, and one without a name before one with.
        order = [symbol for symbol in reversed(self.example) if symbol in gap.symbols]
        for symbol in sorted(order, key=lambda symbol: symbol not in self._unnamed):
            solved = dims.solve(gap, symbol)
            if solved is None or not _is_plain_sum(solved):
                continue
            if or_one and not isinstance(solved, int) and symbol not in self._unnamed:
                self.broadcasts.setdefault((left, right), origin)  # either may still be 1
                return False
            self.equalities.setdefault(symbol, (solved, origin))
            return True
        return False

    def attempts(self, items: Sequence[Any]) -> Iterator[Hints]:
        """Hints with which to try an operator on these sizes, until it accepts some."""
        symbols = list(dict.fromkeys(s for item in items for s in free_symbols(self.record, item)))
        # Away from sizes 0 and 1, torch shows its general behaviour.
        if small := {s: 2 for s in symbols if 0 <= self.hints[s] < 2 <= s.high}:
            yield Hints(self.hints | small)
        yield self.hints
        data = [symbol for symbol in symbols if symbol not in self.example]
        if data:
            for number in (1, 0):  # large sizes, beside small numbers from .item()
                yield Hints(
                    self.hints | {s: 60 if s.low == 0 and s.high > 1 else number for s in data}
                )
            others = {self.hint(item) for item in items if isinstance(item, int | SymbolicDim)}
            for size in (*sorted(others), *range(17), 60, 840):
                yield Hints(self.hints | dict.fromkeys(data, size))
        if symbols and not self.on_example():
            cases = self.solutions(about=sum(symbol.dim for symbol in symbols))
            for step, case in zip(range(65), cases.nearest(self.hints)):
                if step & (step - 1) == 0:
                    yield Hints(self.hints | case)
            for fit in _fits(items, symbols):
                if case := next(self.solutions(fit).nearest(self.hints), {}):
                    yield Hints(self.hints | case)


def _fits(items: Sequence[Any], symbols: list[Symbol]) -> Iterator[Condition]:
    """What operators ask of sizes: that they are equal, or that one divides another."""
    sizes = [x for x in dict.fromkeys(items) if isinstance(x, SymbolicDim)]
    numbers = [x for x in dict.fromkeys(items) if type(x) is int and 1 < x < 2**31]
    positive = [scalars.is_nonnegative(size - 1) for size in sizes]
    every: list[Dim] = [*sizes, *numbers]
    gaps = itertools.chain(
        [[symbol.dim - symbols[0].dim for symbol in symbols]],
        ([size % number for number in numbers] for size in sizes),
        ([a - b] for a, b in itertools.combinations(every, 2)),
    )
    for zeros in filter(None, gaps):
        fit = scalars.conjunction(*map(scalars.is_zero, zeros), *positive)
        if isinstance(fit, Condition) and any(zero != 0 for zero in zeros):
            yield fit


def _is_plain_sum(dim: Dim) -> bool:
    terms = dim.terms if isinstance(dim, SymbolicDim) else ()
    return all(not m or (c > 0 and len(m) == 1 and isinstance(m[0], Symbol)) for m, c in terms)
