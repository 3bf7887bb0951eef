"""Which calls of the record must run, and which of them only inside an If or a loop."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from typing import Any

from onnxsmith.exporter.trace.record import Call, Control, Record


class Schedule:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._inputs: dict[Call, list[Call]] = {}
        self._needs: dict[Call, list[Call]] = {}

    def everything(self, results: Any) -> list[Call]:
        """Each call that the results may need, in order."""
        return _closure(self._producers(results), self._inputs_of, ())

    def block(self, results: Any, done: Container[Call] = ()) -> list[Call]:
        """The calls that the results need whatever the branches decide, in order."""
        starts = self._producers(results)
        # In order, so that a chain of Ifs never recurses.
        for call in _closure(starts, self._inputs_of, self._needs):
            self._needs[call] = self._needed_by(call)
        return _closure(starts, self._needs.__getitem__, done)

    def _producers(self, items: Any) -> list[Call]:
        return [ref.call for ref in self._record.refs_in(items) if ref.call]

    def _inputs_of(self, call: Call) -> list[Call]:
        if call not in self._inputs:
            found = self._producers([call.args, call.kwargs, _sizes(call)])
            self._inputs[call] = [other for other in found if other is not call]
        return self._inputs[call]

    def _needed_by(self, call: Call) -> list[Call]:
        if call.operator is Control.IF:
            condition, then, otherwise = call.args
            shared = set(self.block(then)).intersection(self.block(otherwise))
            return [
                *shared,
                *(c for c in self._producers([condition, _sizes(call)]) if c is not call),
            ]
        if call.operator in (Control.WHILE, Control.SCAN):
            entry = call.args[2][0].call
            varying = {entry}
            for inner in self.everything(call.args[3:]):
                redrawn = inner.serial > entry.serial and inner.is_random
                if redrawn or not varying.isdisjoint(self._inputs_of(inner)):
                    varying.add(inner)
            steady = [inner for inner in self.block(call.args[3:]) if inner not in varying]
            return steady + self._producers(call.args[:2])
        return self._inputs_of(call)


def _sizes(call: Call) -> list[Any]:
    return [ref.meta.dims for ref in call.outputs if ref and isinstance(call.operator, Control)]


def _closure(
    starts: Iterable[Call], inputs_of: Callable[[Call], list[Call]], done: Container[Call]
) -> list[Call]:
    found: set[Call] = set()
    pending = list(starts)
    while pending:
        if (call := pending.pop()) not in found and call not in done:
            found.add(call)
            pending += inputs_of(call)
    return sorted(found, key=lambda call: call.serial)
