"""What a run can leave untried: the body of a loop, a branch in it, and what follows a filter."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from onnxsmith.diagnostics import Location
from onnxsmith.exporter.nesting import flatten
from onnxsmith.exporter.torch_internals import Tensor, schema_of
from onnxsmith.exporter.trace.entries import Entry, If, Loop, OpCall, Ref, While
from onnxsmith.exporter.trace.interpreter import EndlessLoop, Interpreter
from onnxsmith.exporter.trace.record import Record
from onnxsmith.exporter.trace.result import Trace
from onnxsmith.exporter.verification.cases import Case, inputs_of
from onnxsmith.exporter.verification.eager import isolated
from onnxsmith.ir import SymbolicDim
from onnxsmith.sizes.scalars import Condition, Formula, comparisons

_COMPARING = {"eq", "ne", "gt", "ge", "lt", "le", "isin", "isclose", "equal"}
_MOST_THRESHOLDS = 8
_MOST_TRIPS = 200  # of a `while` on inputs that were made up, unless the example makes more
_MOST_ELEMENTS = 2**24  # that it may carry from trip to trip, unless the example carries more
MANY = 3  # trips


class Goal(NamedTuple):
    """What some input should do. The calls on one line share a goal, as experts in a list do."""

    what: str
    location: Location | None
    side: bool | None = None
    is_optional: bool = False  # no input may be able to meet it

    def __str__(self) -> str:
        return f"no input was found that {self.what}" + (
            f" at {self.location}" if self.location else ""
        )


class Coverage:
    def __init__(self, trace: Trace, calls: Sequence[Entry], example: Case) -> None:
        self._trace = trace
        defined = trace.record.definitions.values()
        sizing = {source.producer for source in defined if type(source) is Ref}
        self._filters = {c for c in calls if c in sizing and isinstance(c, OpCall)}
        self._has_goals = bool(self._filters) or any(isinstance(call, Loop) for call in calls)
        self._goals: dict[Goal, bool] = {}
        self._may_hang = any(isinstance(c, While) and c.trip_count is None for c in calls)
        self._most_trips = self._most_elements = math.inf
        if self._may_hang:
            usual = self._watch(example)
            self._most_trips = max(_MOST_TRIPS, 8 * usual.longest_loop)
            self._most_elements = max(_MOST_ELEMENTS, 16 * usual.largest_load)

    def limit(self, replay: Interpreter) -> None:
        """Have a replay give up on a `while` that does far more than it did on the example."""
        replay.most_trips, replay.most_elements = self._most_trips, self._most_elements

    @property
    def wanted(self) -> list[Goal]:
        return [goal for goal, is_met in self._goals.items() if not is_met]

    def ends(self, case: Case) -> bool:
        """A `while` that waits for convergence need not end on inputs that were made up."""
        return not (self._may_hang and self._watch(case).is_endless)

    def goals_of(self, case: Case) -> dict[Goal, bool]:
        """The goals that a run comes to, and whether it meets them."""
        return self._watch(case).goals if self._has_goals else {}

    def _watch(self, case: Case) -> _Watched:
        replay = _Watched(self._trace, case, self._filters)
        self.limit(replay)
        with isolated(), suppress(Exception):  # the inputs may be invalid
            try:
                replay.values(self._trace.results)
            except EndlessLoop:
                replay.is_endless = True
        return replay

    def add(self, goals: dict[Goal, bool]) -> None:
        for goal, is_met in goals.items():
            self._goals[goal] = is_met or self._goals.get(goal, False)


class _Watched(Interpreter):
    def __init__(self, trace: Trace, case: Case, filters: Container[Entry]) -> None:
        super().__init__(trace.record, inputs_of(trace, case), case.sizes)
        self._filters, self._depth = filters, 0
        self.goals: dict[Goal, bool] = {}
        self._trips: dict[Loop, int] = {}  # that each loop has made since it last started
        self.longest_loop, self.is_endless = 0, False

    def _note(self, call: Entry, what: str, is_met: bool, side: bool | None = None) -> None:
        goal = Goal(what, call.origin.location, side)
        self.goals[goal] = is_met or self.goals.get(goal, False)

    def _run(self, call: Entry) -> Sequence[Tensor]:
        if isinstance(call, Loop):
            self._note(call, "enters the loop", False)
            self._trips[call] = 0
        elif isinstance(call, If) and self._depth:
            taken = bool(self._known(call.condition))
            for side in (True, False):
                self._note(call, "takes one side of the branch", side == taken, side)
        results = super()._run(call)
        if isinstance(call, While) and _ends_by_data(call, self._record):
            trips = self._trips[call]
            self.longest_loop = max(self.longest_loop, trips)
            counts = {"no": trips == 0, "one": trips == 1, "many": trips >= MANY}
            for what, is_met in counts.items():
                goal = Goal(f"makes {what} trips", call.origin.location, is_optional=True)
                self.goals[goal] = is_met or self.goals.get(goal, False)
        if call in self._filters:
            given = [self._known(x) for x in flatten(call.operands) if type(x) is Ref]
            if all(tensor.numel() for tensor in given):
                self._note(call, "passes the filter", any(x.numel() for x in results))
        return results

    def _trip(self, loop: Loop, index: int, given: list[Tensor]) -> object:
        self._note(loop, "enters the loop", True)
        self._trips[loop] = index + 1
        self._depth += 1
        try:
            return super()._trip(loop, index, given)
        finally:
            self._depth -= 1


def _ends_by_data(loop: While, record: Record) -> bool:
    control = loop.first_condition, loop.next_condition, loop.trip_count
    return loop.trip_count is None or any(record.refs_in(control))


def thresholds(trace: Trace, calls: Sequence[Entry]) -> list[float]:
    """The numbers that the model compares data with, as in `rate == 16000`."""
    compared = [condition for condition in trace.branches if any(trace.record.refs_in(condition))]
    for call in calls:
        if isinstance(call, OpCall) and schema_of(call.operator).name in _COMPARING:
            compared += flatten(call.args[:2])
    found = (number for item in compared for number in _numbers_in(item, trace))
    return [number for number in dict.fromkeys(found) if abs(number) < 2**62][:_MOST_THRESHOLDS]


def _numbers_in(item: object, trace: Trace) -> Iterator[float]:
    if isinstance(item, int | float):
        yield item
    elif isinstance(item, Condition):
        for comparison in comparisons(item):
            yield from _numbers_in(comparison.gap, trace)
    elif isinstance(item, Formula):
        for part in item.args:
            yield from _numbers_in(part, trace)
    elif isinstance(item, SymbolicDim):
        yield -dict(item.terms).get((), 0)
        for symbol in item.symbols:
            if isinstance(formula := trace.record.definitions.get(symbol), Formula):
                yield from _numbers_in(formula, trace)
    elif type(item) is Ref and item.weight is not None and item.weight.numel() == 1:
        yield from _numbers_in(item.weight.item(), trace)
