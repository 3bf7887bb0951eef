"""Lists whose lengths differ between the sides of a branch. Each side folds them to sequences."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias, TypeVar

from onnxsmith.exporter.capture.control.list_origins import ListOrigins
from onnxsmith.exporter.capture.control.sequences import ItemType, Sequences
from onnxsmith.exporter.capture.control.sides import Live, Side
from onnxsmith.exporter.capture.shape_env import ShapeEnv
from onnxsmith.exporter.proxies.lists import Segment, Stored, TracedList, parts_of, set_parts

Result = TypeVar("Result")
_Uneven: TypeAlias = tuple[list[object] | str, list[object], list[object]]


class Folding:
    """What one scope has learnt of its lists."""

    def __init__(self, shape_env: ShapeEnv, sequences: Sequences, origins: ListOrigins) -> None:
        self._shape_env, self._sequences, self._origins = shape_env, sequences, origins
        self._changed: dict[int, tuple[list[object], ItemType]] = {}  # in place
        self._assigned: dict[str, ItemType] = {}  # by variable

    def learn(self, this: Side, other: Side) -> bool:
        """Returns whether more lists are to be folded. Raises `Mismatch` if one cannot be."""
        known = len(self._changed) + len(self._assigned)
        for place, mine, theirs in _uneven_lists(this, other):
            item_type = self._common_type([*mine, *theirs])
            if isinstance(place, str):
                self._assigned[place] = item_type
            else:
                self._origins.require_traced(place, "that a branch changes")
                self._changed[id(place)] = place, item_type
        return len(self._changed) + len(self._assigned) > known

    def applied(self, result: Result) -> Result:
        """The result of a way that has just ended, whose lists are now folded."""
        for held, item_type in self._changed.values():
            set_parts(held, [self._sequences.folded(parts_of(held), item_type)])
        for name, item_type in self._assigned.items():
            if isinstance(result, Live) and isinstance(items := result.get(name), list):
                result[name] = TracedList([self._sequences.folded(parts_of(items), item_type)])
        return result

    def _common_type(self, parts: list[object]) -> ItemType:
        item_type = self._sequences.type_of(parts)
        assert item_type is not None
        return self._sequences.keeping(item_type, lambda size: not self._shape_env.from_data(size))


def has_uneven_lists(this: Side, other: Side) -> bool:
    return any(_uneven_lists(this, other))


def _uneven_lists(this: Side, other: Side) -> Iterator[_Uneven]:
    """Those that cannot be joined as they are: a list or a variable, and each side's parts."""
    found: list[_Uneven] = [
        (held, mine, theirs)
        for (held, mine), (_, theirs) in zip(this.changes, other.changes)
        if isinstance(held, list)
    ]
    for name, value in this.result.items() if isinstance(this.result, Live) else ():
        partner = other.result.get(name)
        if isinstance(value, list) and isinstance(partner, list) and value is not partner:
            found.append((name, parts_of(value), parts_of(partner)))
    return (each for each in found if [*map(_form, each[1])] != [*map(_form, each[2])])


def _form(part: object) -> object:
    if isinstance(part, Stored):
        return part.is_sequence
    return id(part) if isinstance(part, Segment) else None
