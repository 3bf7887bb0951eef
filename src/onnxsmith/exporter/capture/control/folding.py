"""Lists whose lengths differ between the sides of a branch. Each side folds them to sequences."""

from __future__ import annotations

from typing import TypeVar

from onnxsmith.exporter.capture.control.list_origins import ListOrigins
from onnxsmith.exporter.capture.control.sequences import ItemType, Sequences
from onnxsmith.exporter.capture.control.sides import Live, Side
from onnxsmith.exporter.capture.shape_env import ShapeEnv
from onnxsmith.exporter.proxies.lists import Segment, Stored, TracedList, parts_of, set_parts

Result = TypeVar("Result")


class Folding:
    """What one scope has learnt of its lists."""

    def __init__(self, shape_env: ShapeEnv, sequences: Sequences, origins: ListOrigins) -> None:
        self._shape_env, self._sequences, self._origins = shape_env, sequences, origins
        self._changed: dict[int, tuple[list[object], ItemType]] = {}  # in place
        self._assigned: dict[str, ItemType] = {}  # by variable

    def learn(self, this: Side, other: Side) -> bool:
        """Returns whether more lists are to be folded. Raises `Mismatch` if one cannot be."""
        known = len(self._changed) + len(self._assigned)
        for (held, mine), (_, theirs) in zip(this.changes, other.changes):
            if isinstance(held, list) and (item_type := self._common_type(mine, theirs)):
                self._origins.require_traced(held, "that a branch changes")
                self._changed[id(held)] = held, item_type
        for name, value in this.result.items() if isinstance(this.result, Live) else ():
            theirs = other.result.get(name)
            if not (isinstance(value, list) and isinstance(theirs, list)) or value is theirs:
                continue
            if item_type := self._common_type(parts_of(value), parts_of(theirs)):
                self._assigned[name] = item_type
        return len(self._changed) + len(self._assigned) > known

    def applied(self, result: Result) -> Result:
        """The result of a way that has just ended, whose lists are now folded."""
        for held, item_type in self._changed.values():
            set_parts(held, [self._sequences.folded(parts_of(held), item_type)])
        for name, item_type in self._assigned.items():
            if isinstance(result, Live) and isinstance(held := result.get(name), list):
                result[name] = TracedList([self._sequences.folded(parts_of(held), item_type)])
        return result

    def _common_type(self, mine: list[object], theirs: list[object]) -> ItemType | None:
        """None if the lists can be joined as they are."""
        if [*map(_form, mine)] == [*map(_form, theirs)]:
            return None
        item_type = self._sequences.type_of([*mine, *theirs])
        from_data = self._shape_env.from_data
        return item_type and self._sequences.keeping(item_type, lambda size: not from_data(size))


def _form(part: object) -> object:
    if isinstance(part, Stored):
        return part.is_sequence
    return id(part) if isinstance(part, Segment) else None
