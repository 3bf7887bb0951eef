"""Choosing the inputs to check besides the example: few for a large model, more for a small one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from onnxsmith import diagnostics
from onnxsmith.exporter.program import Program
from onnxsmith.exporter.torch_internals import Tensor, torch
from onnxsmith.exporter.trace.entries import Entry, If, Ref, While
from onnxsmith.exporter.verification.cases import Case, label_of, replay_of
from onnxsmith.exporter.verification.coverage import MANY, Coverage, thresholds
from onnxsmith.exporter.verification.eager import isolated
from onnxsmith.exporter.verification.sizes import Sizer, Sizes
from onnxsmith.exporter.verification.values import Source
from onnxsmith.ir import Origin
from onnxsmith.sizes.scalars import Condition, is_nonnegative, is_zero, opposite

# The multiply-adds that optional inputs may take in all: about a fifth of a second.
BUDGET = 5 * 10**9
# A branch is not worth a run that costs this many times the example's, or the budget.
DEAREST = 16
MOST_BRANCH_RUNS = 24
_UNTAKEN = "no input was found that takes one side of the branch"

# The conditions that lead to one side of a branch.
Path: TypeAlias = tuple[Condition, ...]

_FLOAT_CHANGES: dict[str, Callable[[Tensor], Tensor]] = {
    "negated": torch.neg,
    "positive": torch.abs,
    "negative": lambda x: -x.abs(),
    "times 10": lambda x: x * 10,
    "divided by 100": lambda x: x / 100,
    "plus 3": lambda x: x + 3,
    "minus 3": lambda x: x - 3,
    "times 1000": lambda x: x * 1000,
    "plus 1000": lambda x: x + 1000,
    "minus 1000": lambda x: x - 1000,
}
_ANY_CHANGES = {"all ones": torch.ones_like, "all zeros": torch.zeros_like}


class Derivation:
    """`attempt` checks one case, and says whether the model accepted it.

    `check_side` checks the results of sides that no case takes, and says whether it could.
    What was left untried ends up in `gaps`.
    """

    def __init__(
        self,
        program: Program,
        calls: Sequence[Entry],
        accepted: Sequence[Case],
        attempt: Callable[[Case], bool],
        check_side: Callable[[Case, Sequence[Sequence[Ref]]], bool],
    ) -> None:
        assembly = program.assembly
        self._trace, self._attempt, self._accepted = assembly.trace, attempt, list(accepted)
        self._names = [item.name for item in assembly.signature.inputs]
        self._sizer = Sizer(assembly, calls)
        self._sources = list(map(Source, assembly.signature.inputs, program.model.graph.inputs))
        self._has_ifs = any(isinstance(call, If) for call in calls)
        self._calls, self._check_side = calls, check_side
        self._sides: dict[Path, list[Ref]] = {}  # the results of each side of an If
        self._coverage = Coverage(self._trace, calls, accepted[0])
        self.gaps: list[str] = []
        self._random = np.random.default_rng(0)
        self._tried: list[Sizes | None] = [None, self._sizer.example]

    def run(self) -> None:
        sizer, example = self._sizer, self._sizer.example
        if example:
            self._vary_sizes()
        if any(source.is_dull for source in self._sources) and not self._saw_more_than_one():
            self._try(self._case(example, "other values"))
        if self._trace.branches or self._trace.comparisons:
            self._cover_branches()
        optional = [sizer.unequal(lambda size: 2 * size + 3), *({symbol: 1} for symbol in example)]
        for sizes in map(sizer.nearest, optional[:6] if example else ()):
            if sizes and self._spent() + sizer.work(sizes) <= BUDGET:
                self._try_sizes(sizes)
        self._vary_trip_counts()
        self._cover_loops_and_filters()
        for symbol, size in example.items():
            if symbol.low < symbol.high and all(c.sizes[symbol] == size for c in self._accepted):
                message = f"the axis {symbol} was verified only at size {size}"
                diagnostics.report("partly-verified", message, fix="pass verify_inputs")

    def _vary_sizes(self) -> None:
        sizer, example = self._sizer, self._sizer.example
        leading = sizer.leading()
        self._try_first(dict.fromkeys(example, 1), dict.fromkeys(leading, 1))
        other = sizer.unequal(lambda size: 2 * size // 3 if size > 4 else size + 1)
        # A lone axis has now had two sizes, which must do if a third is dear.
        settled = len(example) == 1 and any(case.sizes != example for case in self._accepted)
        if not settled or sizer.work(other) <= BUDGET:
            doubled = {symbol: 2 * size for symbol, size in example.items()}
            self._try_first(other, doubled, {symbol: other[symbol] for symbol in leading})

    def _saw_more_than_one(self) -> bool:
        """Whether a derived case, which has varied values and padded masks, was big enough."""
        derived = [case for case in self._accepted[1:] if case.sizes != self._sizer.example]
        return any(min(case.sizes.values()) > 1 for case in derived)

    def _spent(self) -> int:
        return sum(self._sizer.work(case.sizes) for case in self._accepted[1:])

    def _try_first(self, *wishes: Sizes) -> None:
        any(self._try_sizes(self._sizer.nearest(wish)) for wish in wishes)

    def _try_sizes(self, sizes: Sizes | None) -> bool:
        if sizes is None or sizes in self._tried or self._is_too_dear(sizes):
            return False
        self._tried.append(sizes)
        if self._try(case := self._case(sizes)):
            return True
        cautious = self._case(sizes, "repeated values", varied=False)
        return not all(map(torch.equal, case.tensors, cautious.tensors)) and self._try(cautious)

    def _is_too_dear(self, sizes: Sizes) -> bool:
        work = self._sizer.work
        return work(sizes) > DEAREST * max(work(self._sizer.example), BUDGET // 4)

    def _case(self, sizes: Sizes, remark: str = "", varied: bool = True) -> Case:
        shrunk = [(old, sizes[s]) for s, old in self._sizer.example.items() if sizes[s] < old]
        random = self._random if varied else None
        pairs = zip(self._sources, self._sizer.shapes(sizes))
        tensors = [source.at(shape, shrunk, random) for source, shape in pairs]
        return Case(label_of(sizes, remark), tensors, sizes)

    def _try(self, case: Case) -> bool:
        if not self._coverage.ends(case):
            return False
        if accepted := self._attempt(case):
            self._accepted.append(case)
        return accepted

    def _cover_branches(self) -> None:
        most = len(self._accepted) + MOST_BRANCH_RUNS
        paths = self._paths()
        on_data = [path for path in paths if any(map(self._sizer.shape_env.from_data, path))]
        taken: dict[int, set[Path]] = {}  # by case, each of which is kept in a list
        changed: dict[Hashable, list[Case]] = {}
        untaken: list[tuple[list[Ref], Origin]] = []

        def takes(path: Path, case: Case) -> bool:
            if not any(map(self._sizer.shape_env.from_data, path)):
                return self._sizer.holds(path, case.sizes)
            if id(case) not in taken:
                taken[id(case)] = self._taken(on_data, case)
            return path in taken[id(case)]

        for path, origin in paths.items():
            if any(takes(path, case) for case in self._accepted):
                continue
            on_sizes = [c for c in path if not self._sizer.shape_env.from_data(c)]
            if (sizes := self._sizer.nearest({}, on_sizes)) is None:
                continue  # no valid input leads there
            if len(self._accepted) < most and not self._is_too_dear(sizes):
                if len(on_sizes) == len(path):
                    reached = self._try_sizes(sizes)
                else:
                    if (key := tuple(sizes.items())) not in changed:
                        changed[key] = list(self._changed_values(sizes))
                    reached = any(takes(path, case) and self._try(case) for case in changed[key])
                if reached:
                    continue
            side = [ref for ref in self._sides.get(path, []) if 0 not in ref.meta.dims]
            untaken.append((side, origin))
        # One graph serves both sides, or this one gives only tensors that never have an element.
        for _, origin in (each for each in untaken if not each[0]):
            _report_untaken(origin, "")
        self._check_untaken([each for each in untaken if each[0]])

    def _check_untaken(self, untaken: list[tuple[list[Ref], Origin]]) -> None:
        """Each check builds a model, so all go into one, which is halved if it cannot be run."""
        sides, half = [side for side, _ in untaken], len(untaken) // 2
        if not sides or any(self._check_side(case, sides) for case in self._accepted[:3]):
            for _, origin in untaken:
                _report_untaken(origin, ", so its operators were compared on other inputs")
        elif half:
            self._check_untaken(untaken[:half])
            self._check_untaken(untaken[half:])
        else:
            location = untaken[0][1].location
            self.gaps.append(_UNTAKEN + (f" at {location}" if location else ""))

    def _vary_trip_counts(self) -> None:
        """Sizes at which each loop over a size makes no trip, one, and many."""
        sizer, loops = self._sizer, (call for call in self._calls if isinstance(call, While))
        for count in dict.fromkeys(loop.trip_count for loop in loops):
            if count is None or sizer.shape_env.from_data(count):
                continue
            for wish in (is_nonnegative(-count), is_zero(count - 1), is_nonnegative(count - MANY)):
                if isinstance(wish, bool):
                    continue
                if not any(sizer.holds([wish], case.sizes) for case in self._accepted):
                    self._try_sizes(sizer.nearest({}, [wish]))

    def _cover_loops_and_filters(self) -> None:
        coverage = self._coverage
        for case in self._accepted:
            coverage.add(coverage.goals_of(case))
            if not coverage.wanted:
                return
        for case in self._changed_values(self._sizer.example):
            goals = coverage.goals_of(case)
            if any(map(goals.get, coverage.wanted)) and self._try(case):
                coverage.add(goals)
                if not coverage.wanted:
                    return
        self.gaps += (str(goal) for goal in coverage.wanted if not goal.is_optional)

    def _paths(self) -> dict[Path, Origin]:
        """The way to each side of each If, and then the sides that one graph serves alike."""
        schedule, paths = self._trace.schedule, dict[Path, Origin]()
        pending: list[tuple[Path, Sequence[Ref], set[Entry]]] = [((), self._trace.results, set())]
        while pending and self._has_ifs:
            above, results, done = pending.pop()
            calls = schedule.block(results, done)
            done = done.union(calls)
            for call in (call for call in calls if isinstance(call, If)):
                regions = call.then.results, call.otherwise.results
                for side, refs in zip(_sides(call.condition), regions):
                    paths[(*above, side)] = call.origin
                    self._sides[(*above, side)] = [ref for ref in refs if not ref.meta.is_sequence]
                    pending.append(((*above, side), refs, done))
        ifs = (call for call in self._calls if isinstance(call, If))
        ends = {side for call in ifs for side in _sides(call.condition)}
        # Python may have used a comparison in a way that the tracer cannot see.
        for condition, origin in (self._trace.comparisons | self._trace.branches).items():
            paths.update({(side,): origin for side in _sides(condition) if side not in ends})
        return paths

    def _taken(self, paths: list[Path], case: Case) -> set[Path]:
        """Those of the paths that the case takes, from one replay."""
        taken = set()
        with isolated():
            replay = replay_of(self._trace, case)
            self._coverage.limit(replay)
            for path in paths:
                # The inputs may be invalid, or the branch in the body of a loop.
                with suppress(Exception):
                    if all(replay.values(condition) for condition in path):
                        taken.add(path)
        return taken

    def _changed_values(self, sizes: Sizes) -> Iterator[Case]:
        """The inputs with their values moved about, in the hope of turning a condition."""
        plain = self._case(sizes).tensors
        chosen = [(name, [i]) for i, name in enumerate(self._names[:8])]
        if len(plain) != 1:
            chosen.insert(0, ("inputs", list(range(len(plain)))))
        changes = [
            (
                f"{name} {remark}",
                change,
                [i for i in positions if remark in _ANY_CHANGES or plain[i].is_floating_point()],
            )
            for name, positions in chosen
            for remark, change in (_FLOAT_CHANGES | _ANY_CHANGES).items()
        ]
        # A single number, such as a rate or a mode, is the likeliest to be what is compared.
        numbers = thresholds(self._trace, self._calls)
        by_size = sorted(range(len(plain)), key=lambda i: plain[i].numel())[:8]
        steered = [
            (f"{self._names[i]} set to {value}", functools.partial(_filled, value), [i])
            for i in by_size
            for number in numbers
            for value in (number, number + 1, number - 1)
        ]
        singles = [each for each in steered if plain[each[2][0]].numel() == 1]
        changes = [*singles, *changes, *steered[len(singles) :]]
        affordable = max(BUDGET // self._sizer.work(sizes), 4)
        for remark, change, positions in [each for each in changes if each[2]][:affordable]:
            tensors = [change(x).to(x.dtype) if i in positions else x for i, x in enumerate(plain)]
            yield Case(label_of(sizes, remark), tensors, sizes)


def _report_untaken(origin: Origin, remark: str) -> None:
    diagnostics.report(
        "partly-verified",
        _UNTAKEN + remark,
        location=origin.location,
        module_path=origin.module_path,
        fix="pass such an input in verify_inputs",
    )


def _filled(value: float, tensor: torch.Tensor) -> torch.Tensor:
    return torch.full_like(tensor, value, dtype=torch.float64)


def _sides(condition: Condition) -> tuple[Condition, Condition]:
    return condition, opposite(condition)
