"""The shape environment: what is known and assumed of sizes, on the path being followed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from onnxsmith.exporter.trace.checks import Cause, Check
from onnxsmith.exporter.trace.record import Record
from onnxsmith.ir import Dim, Origin, SymbolicDim, dims
from onnxsmith.ir.dims import Symbol
from onnxsmith.sizes import evaluation, scalars, solver
from onnxsmith.sizes.answers import Answer, Outcome
from onnxsmith.sizes.numbering import Numbering
from onnxsmith.sizes.scalars import Condition, Scalar, Truth, free_symbols


class Hints(dict[Symbol, int]):
    """A plausible value for each free symbol. One that comes from data starts as a small number."""

    def __missing__(self, symbol: Symbol) -> int:
        return int(min(max(2, symbol.low), symbol.high))

    def with_(self, sizes: Mapping[Symbol, int]) -> Hints:
        return Hints({**self, **sizes})


@dataclass
class Path:
    """The state of the trace that differs between the sides of a branch."""

    hints: Hints  # sizes that take this path, unless none were found
    sides: list[Condition] = field(default_factory=list)  # of the branches that are still open
    guarded: list[Condition] = field(default_factory=list)  # on data, by guards already traced
    draws: int = 0  # counts the calls that are never the same twice

    def fork(self) -> Path:
        return Path(Hints(self.hints), list(self.sides), list(self.guarded), self.draws)

    def absorb(self, side: Path) -> None:
        """Keep what still holds of a fork, once its branches are joined."""
        self.hints.update({s: size for s, size in side.hints.items() if s not in self.hints})
        self.guarded += [fact for fact in side.guarded if fact not in self.guarded]
        self.draws = max(self.draws, side.draws)


class ShapeEnv:
    """`bounds` are those that the axes were declared with. Symbols do not carry them, so they
    reach a proof only through `solve`, which makes a check of each that it needs."""

    def __init__(
        self,
        record: Record,
        example: dict[Symbol, int],
        unnamed: Iterable[Symbol] = (),
        bounds: Iterable[Condition] = (),
    ) -> None:
        self.record, self.example = record, example
        self._unnamed, self.bounds = set(unnamed), list(bounds)
        self.path = Path(Hints(example))
        self.checks: dict[Condition, Check] = {}  # on the sizes of the inputs
        self.specialized: list[
            tuple[Scalar, Origin]
        ] = []  # sizes that Python took as plain numbers
        self.skipped: list[Condition] = []  # special cases that torch was just told do not hold
        self.branches: dict[Condition, Origin] = {}
        self.examined: set[Symbol] = set()  # that Python tested, or set against themselves
        # Input axes found to be other than declared. The trace is then made again.
        self.equalities: dict[Symbol, tuple[Dim, Origin]] = {}
        self.broadcasts: dict[tuple[Dim, Dim], Origin] = {}
        self._answers: dict[tuple[Truth, ...], Answer] = {}
        self._numberings: dict[tuple[Condition, ...], Numbering] = {}
        self._symbols_of: dict[Condition, frozenset[Symbol]] = {}

    @property
    def hints(self) -> Hints:
        return self.path.hints

    def start_over(self) -> None:
        """Forget the last run's path, but not what it learnt."""
        self.path, self.specialized = Path(self.hints.with_(self.example)), []
        self.branches = {}

    def hint(self, scalar: Scalar, hints: Hints | None = None) -> float:
        return evaluation.number(scalar, evaluation.at(self.hints if hints is None else hints))

    def size_hint(self, dim: Dim, hints: Hints | None = None) -> int:
        return evaluation.size(dim, evaluation.at(self.hints if hints is None else hints))

    def from_data(self, scalar: object) -> bool:
        """Whether the sizes of the inputs are not enough to settle the scalar."""
        if any(not isinstance(leaf, Symbol) for leaf in scalars.leaves(scalar)):
            return True
        return any(symbol not in self.example for symbol in free_symbols(scalar))

    def on_example(self) -> bool:
        """Whether the example is sure to take the present path."""
        example = Hints(self.example)
        return all(not self.from_data(s) and self.hint(s, example) for s in self.path.sides)

    def has_witness(self) -> bool:
        """Whether sizes are known that take the present path."""
        return all(self.hint(side) for side in self.path.sides)

    def solve(self, truth: Truth) -> Answer:
        """Whether a condition can hold on the present path."""
        return self._solve(self._facts(), truth)

    def is_impossible(self, truth: Truth) -> bool:
        return self.solve(truth) is Outcome.IMPOSSIBLE

    def numbering(self, *conditions: Condition, about: object = None) -> Numbering:
        """Equal scalars, on the present path and where the conditions hold too."""
        facts = (*self._facts(), *conditions)
        related = self._related(facts, (*conditions, about))
        if (key := (*facts, *related)) not in self._numberings:
            solve = partial(self._solve_within, facts, related)
            self._numberings[key] = Numbering(related, Hints(self.hints), solve)
        return self._numberings[key]

    def settled(self, condition: Condition) -> bool | None:
        """The condition's value, if the facts are proved to leave it only one."""
        self.examined.update(free_symbols(condition))
        likely = bool(self.hint(condition))
        for value in (likely, not likely):
            if self.is_impossible(scalars.opposite(condition) if value else condition):
                return value
        return None

    def follow(self, side: Condition) -> None:
        """Take a side of a branch."""
        self._move_hints(side)
        self.path.sides.append(side)

    def on_this_path(self, truth: Truth) -> Truth:
        """That the present path implies `truth`."""
        return scalars.disjunction(scalars.negation(scalars.conjunction(*self.path.sides)), truth)

    def require(self, truth: Truth, reason: str, origin: Origin, cause: Cause) -> Truth:
        """Assume from now on that the present path implies `truth`.

        On the sizes of the inputs, that becomes a check. Returns what is left for the caller to
        guard, because it depends on data.
        """
        left: list[Truth] = []
        for part in scalars.conjuncts(truth):
            implied = self.on_this_path(part)
            if isinstance(implied, bool) or self.is_impossible(scalars.negation(part)):
                continue
            self._move_hints(implied)
            if self.from_data(implied):
                self.path.guarded.append(implied)
                left.append(part)
                continue
            if isinstance(implied, scalars.Comparison) and implied.relation == "==":
                self.equate(implied.gap, 0, origin)
            self.checks[implied] = Check(implied, reason, origin.location, cause)
        return scalars.conjunction(*left)

    def equate(self, left: Dim, right: Dim, origin: Origin, *, or_one: bool = False) -> bool:
        """Learn that two sizes are equal, if that makes one input axis a sum of others."""
        gap = left - right
        if self.specialized:  # the equality may come from a frozen size, and not from the model
            return False
        if self.path.sides or not isinstance(gap, SymbolicDim) or self.from_data(gap):
            return False
        if self.hint(gap, Hints(self.example)) or (or_one and self.hint(left) == 1):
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

    def equate_fixed_axes(self) -> None:
        """Learn each axis that the checks, taken together, leave only the example's size."""
        for check in list(self.checks.values()):
            for symbol in free_symbols(check.condition):
                size = self.example[symbol]
                if self.is_impossible(scalars.negation(scalars.is_zero(symbol.dim - size))):
                    self.equalities.setdefault(symbol, (size, Origin(check.location)))

    def _move_hints(self, truth: Truth) -> None:
        if isinstance(witness := self.solve(truth), dict):
            self.path.hints = self.hints.with_(witness)

    def _facts(self) -> tuple[Condition, ...]:
        return (*self.path.sides, *self.path.guarded, *self.checks, *self.bounds)

    def _related(self, facts: Iterable[Condition], about: Iterable[object]) -> list[Condition]:
        """The facts that share a symbol with `about`, or with one that does."""
        symbols, found = set(free_symbols(*about)), []
        left = dict.fromkeys(facts)
        for fact in left.keys() - self._symbols_of.keys():
            self._symbols_of[fact] = frozenset(free_symbols(fact))
        while near := [fact for fact in left if not symbols.isdisjoint(self._symbols_of[fact])]:
            for fact in near:
                symbols |= self._symbols_of[fact]
                del left[fact]
            found += near
        return found

    def _solve_within(
        self, facts: Iterable[Condition], region: list[Condition], truth: Truth
    ) -> Answer:
        if truth is True:
            return self._solve(facts, scalars.conjunction(*region))
        return self._solve(facts, truth, expect_none=True)

    def _solve(self, facts: Iterable[Condition], truth: Truth, expect_none: bool = False) -> Answer:
        facts = self._related(facts, [truth])
        if (key := (*facts, truth)) in self._answers:
            answer = self._answers[key]
            if isinstance(answer, Outcome) or not all(map(self.hint, key)):
                return answer
        answer = self._answers[key] = self._answer(key, expect_none)
        if answer is Outcome.IMPOSSIBLE:
            self._check_bounds_needed(facts, truth)
        return answer

    def _answer(self, truths: Sequence[Truth], expect_none: bool = False) -> Answer:
        if any(map(self._has_floats_of_data, truths)):
            return solver.by_algebra(truths, self.hints)
        return solver.solve(truths, self.hints, expect_none=expect_none)

    def _has_floats_of_data(self, truth: Truth) -> bool:
        """Z3 learns how floats round case by case, and data has no bounds to end that."""
        leaves = (leaf for leaf in scalars.leaves(truth) if isinstance(leaf, Symbol))
        return any(scalars.derivation(leaf) and self.from_data(leaf.dim) for leaf in leaves)

    def _check_bounds_needed(self, facts: list[Condition], truth: Truth) -> None:
        for bound in [fact for fact in facts if fact in self.bounds and fact not in self.checks]:
            others = [fact for fact in facts if fact != bound or fact in self.path.sides]
            if self._answer([*others, truth]) is Outcome.IMPOSSIBLE:
                facts = others
            else:
                self.checks[bound] = bound_check(bound)


def bound_check(bound: Condition) -> Check:
    return Check(bound, "the axis was declared with this bound", None, Cause.EXPORT)


def _is_plain_sum(dim: Dim) -> bool:
    terms = dim.terms if isinstance(dim, SymbolicDim) else ()
    return all(not m or (c > 0 and len(m) == 1 and isinstance(m[0], Symbol)) for m, c in terms)
