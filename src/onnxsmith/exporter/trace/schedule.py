"""Which entries of the record must run, and which of them only inside an If or a loop."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Container, Iterable

from onnxsmith.exporter.trace.entries import Entry, If, Loop, OpCall
from onnxsmith.exporter.trace.record import Record
from onnxsmith.ir import Dim

_THEN, _OTHERWISE, _BOTH = 1, 2, 3


class Schedule:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._inputs: dict[Entry, list[Entry]] = {}
        self._needs: dict[Entry, list[Entry]] = {}

    def everything(self, results: object) -> list[Entry]:
        """Each entry that the results, which may be nested, can need, in order."""
        return _closure(self._producers(results), self._inputs_of, ())

    def block(self, results: object, done: Container[object] = ()) -> list[Entry]:
        """The entries that the results need whatever the branches decide, in order."""
        starts = self._producers(results)
        # In order, so that a chain of Ifs never recurses.
        for entry in _closure(starts, self._inputs_of, self._needs):
            self._needs[entry] = self._needed_by(entry)
        return _closure(starts, self._needs.__getitem__, done)

    def _producers(self, items: object) -> list[Entry]:
        return [ref.producer for ref in self._record.refs_in(items) if ref.producer]

    def _inputs_of(self, entry: Entry) -> list[Entry]:
        if entry not in self._inputs:
            found = self._producers([entry.operands, _declared_sizes(entry)])
            self._inputs[entry] = [other for other in found if other is not entry]
        return self._inputs[entry]

    def _needed_by(self, entry: Entry) -> list[Entry]:
        """What must run before the entry, and outside its regions."""
        outer: object
        if isinstance(entry, If):
            inner, outer = self._shared_by_sides(entry), (entry.condition, entry.earlier)
        elif isinstance(entry, Loop):
            inner, outer = self._loop_invariants(entry), entry.outer_operands
        else:
            return self._inputs_of(entry)
        before = self._producers([outer, _declared_sizes(entry)])
        return [*inner, *(other for other in before if other is not entry)]

    def _shared_by_sides(self, choice: If) -> list[Entry]:
        """The last entries that both sides need. The search goes back only while both go on."""
        sides: dict[Entry, int] = {}  # a bit for each side that needs it
        latest: list[tuple[int, Entry]] = []
        waiting = {_THEN: 0, _OTHERWISE: 0, _BOTH: 0}

        def reach(entries: Iterable[Entry], side: int) -> None:
            for entry in entries:
                if entry in sides:
                    waiting[sides[entry]] -= 1
                else:
                    heapq.heappush(latest, (-entry.serial, entry))
                sides[entry] = sides.get(entry, 0) | side
                waiting[sides[entry]] += 1

        reach(self._producers(choice.earlier), _BOTH)
        reach(self._producers(choice.then.results), _THEN)
        reach(self._producers(choice.otherwise.results), _OTHERWISE)
        while waiting[_THEN] and waiting[_OTHERWISE]:
            _, entry = heapq.heappop(latest)
            waiting[sides[entry]] -= 1
            if sides[entry] != _BOTH:
                reach(self._needs[entry], sides[entry])
        return [entry for entry, side in sides.items() if side == _BOTH]

    def _loop_invariants(self, loop: Loop) -> list[Entry]:
        """What the body reads from outside, and what it computes alike on every trip."""
        ends = self._producers(loop.inner_operands)
        used = _closure(ends, lambda e: self._inputs_of(e) if e in loop.members else [], ())
        varying: set[Entry] = {loop.parameters, *loop.pinned}
        for inner in used:
            if inner in loop.members and not varying.isdisjoint(self._inputs_of(inner)):
                varying.add(inner)
        certain = set(_closure(ends, lambda e: self._needs[e] if e in varying else [], ()))
        return [e for e in used if e not in varying and (e in certain or e not in loop.members)]


def _declared_sizes(entry: Entry) -> list[tuple[Dim, ...]]:
    """The sizes of an operator's results follow from its arguments. Other entries state theirs."""
    return [] if isinstance(entry, OpCall) else [ref.meta.dims for ref in entry.results]


def _closure(
    starts: Iterable[Entry], inputs_of: Callable[[Entry], list[Entry]], done: Container[object]
) -> list[Entry]:
    found: set[Entry] = set()
    pending = list(starts)
    while pending:
        if (entry := pending.pop()) not in found and entry not in done:
            found.add(entry)
            pending += inputs_of(entry)
    return sorted(found, key=lambda entry: entry.serial)
