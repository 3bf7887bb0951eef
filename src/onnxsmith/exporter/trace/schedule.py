"""Which entries of the record must run, and which of them only inside an If or a loop."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable

from onnxsmith.exporter.trace.entries import Entry, If, Loop, OpCall
from onnxsmith.exporter.trace.record import Record
from onnxsmith.ir import Dim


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
        if isinstance(entry, If):
            then, otherwise = self.block(entry.then.results), self.block(entry.otherwise.results)
            deciding = self._producers([entry.condition, _declared_sizes(entry)])
            shared = set(then).intersection(otherwise)
            return [*shared, *(other for other in deciding if other is not entry)]
        if isinstance(entry, Loop):
            return self._loop_invariants(entry) + self._producers(entry.outer_operands)
        return self._inputs_of(entry)

    def _loop_invariants(self, loop: Loop) -> list[Entry]:
        varying: set[Entry] = {loop.parameters}
        for inner in self.everything(loop.inner_operands):
            is_redrawn = inner.serial > loop.parameters.serial and inner.is_random
            if is_redrawn or not varying.isdisjoint(self._inputs_of(inner)):
                varying.add(inner)
        return [inner for inner in self.block(loop.inner_operands) if inner not in varying]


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
