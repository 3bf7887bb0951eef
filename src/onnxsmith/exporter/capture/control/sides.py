"""How one way through a scope has ended, and how two such ends are made comparable."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from onnxsmith.exporter.capture.control.lifting import is_safe_size, placeholder
from onnxsmith.exporter.capture.control.snapshot import Change, Snapshot
from onnxsmith.exporter.capture.memory import Memory
from onnxsmith.exporter.capture.recorder import Recorder
from onnxsmith.exporter.proxies.tensors import Traced
from onnxsmith.exporter.trace.entries import Entry, Ref
from onnxsmith.ir import Dim
from onnxsmith.sizes.scalars import Condition, Formula, Scalar

GOING = "the loop's condition"  # among the results of a trip


class Live(dict[str, object]):
    """The variables that are read later. A way that lacks one never reads it.

    Only the truth of those that are `tested` matters, so they need not be plain bools.
    """

    def __init__(self, values: Mapping[str, object], tested: Iterable[str] = ()) -> None:
        super().__init__(values)
        self.tested = frozenset(tested)


@dataclass
class Side:
    """How one way through a scope ended."""

    result: Any
    changes: list[Change]  # to the containers that the scope can reach
    structure: list[object]  # of the changes and the result, whose leaves follow
    tensors: list[Traced]
    refs: list[Ref]
    numbers: list[Scalar]
    written: dict[int, tuple[Traced, Ref]]  # older tensors, with their new values
    calls: list[Entry]
    # Each tensor that a join has made, with one whose memory it has on some way.
    aliases: list[tuple[Traced, Traced]] = field(default_factory=list)


def with_placeholders(
    recorder: Recorder, memory: Memory, snapshot: Snapshot, this: Side, other: Side
) -> tuple[Side, Side]:
    """The sides, each with a value that is never read for the variables that only the other has."""
    mine, theirs = this.result, other.result
    if not (isinstance(mine, Live) and isinstance(theirs, Live)) or [*mine] == [*theirs]:
        return this, other
    common = [name for name in mine if name in theirs]
    only_mine = {name: value for name, value in mine.items() if name not in theirs}
    only_theirs = {name: value for name, value in theirs.items() if name not in mine}

    def filled(side: Side, donor: Side) -> Side:
        def leaves(*parts: Mapping[str, object]) -> tuple[list[object], list[Any], list[Scalar]]:
            values = {name: value for part in parts for name, value in part.items()}
            return snapshot.describe(side.changes, Live(values))

        shared = {name: side.result[name] for name in common}
        stages = [leaves(shared), leaves(shared, only_mine), leaves(shared, only_mine, only_theirs)]
        before, after = stages[1:] if side is this else stages[:2]
        structure, found, numbers = stages[-1]
        tensors = [*map(memory.stand_in, found)]
        own, lent = ({id(t): ref for t, ref in zip(s.tensors, s.refs)} for s in (side, donor))
        borrowing, start = _Borrowing(recorder, donor), len(recorder.log)
        refs = [
            borrowing.ref(lent[id(t)]) if len(before[1]) <= at < len(after[1]) else own[id(t)]
            for at, t in enumerate(tensors)
        ]
        for at in range(len(before[2]), len(after[2])):
            numbers[at] = borrowing.number(numbers[at])
        result = Live(shared | only_mine | only_theirs, side.result.tested)
        calls = side.calls + recorder.log[start:]
        return replace(
            side,
            result=result,
            structure=structure,
            tensors=tensors,
            refs=refs,
            numbers=numbers,
            calls=calls,
        )

    return filled(this, other), filled(other, this)


class _Borrowing:
    """Values like those of the `donor`, for a way on which what it computed may fail."""

    def __init__(self, recorder: Recorder, donor: Side) -> None:
        self._recorder, self._record, self._calls = recorder, recorder.record, set(donor.calls)

    def ref(self, ref: Ref) -> Ref:
        if self._is_earlier(ref):
            return ref
        meta = ref.meta
        if meta.items is not None:
            items = tuple(d if d is not None and self._is_safe(d) else None for d in meta.items)
            return placeholder(self._recorder, self._record.sequence_meta(meta.dtype, items))
        sizes = tuple(size if self._is_safe(size) else 0 for size in meta.dims)
        return placeholder(self._recorder, self._record.meta(meta.dtype, sizes))

    def number(self, number: Scalar) -> Scalar:
        if isinstance(number, Condition | Formula):
            return False if isinstance(number, Condition) else 0.0
        return number if isinstance(number, int | float) or self._is_safe(number) else 0

    def _is_safe(self, size: Dim) -> bool:
        return is_safe_size(size) and self._is_earlier(size)

    def _is_earlier(self, item: object) -> bool:
        return all(ref.producer not in self._calls for ref in self._record.refs_in(item))
