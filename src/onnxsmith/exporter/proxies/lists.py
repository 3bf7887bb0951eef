"""Python lists whose length depends on the inputs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import SupportsIndex

from onnxsmith.exporter.proxies.listener import current_listener
from onnxsmith.exporter.proxies.numbers import Size
from onnxsmith.exporter.proxies.tensors import Traced


class Segment:
    """Stands for any number of items. Only the methods of `TracedList` and torch ever meet one."""

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        return current_listener().lists.call(function, args, kwargs or {})


@dataclass(frozen=True, eq=False)
class Generated(Segment):
    """Items that are made on demand, as a tensor's rows are. `unrolled` needs a plain length."""

    length: Size
    item: Callable[[Size], object]
    unrolled: Callable[[], Iterable[object]]


@dataclass(frozen=True, eq=False)
class Stored(Segment):
    """Items that are nested as `template` is. It has a column, a sequence or a stack, per leaf."""

    template: object
    columns: tuple[Traced, ...]

    @property
    def is_sequence(self) -> bool:
        return self.columns[0].ref.meta.is_sequence


class TracedList(list[object]):
    """A list whose parts are items and segments. Without a segment it acts as any list."""

    is_tuple = False  # it stands for one, so `+=` makes another

    @classmethod
    def of(cls, parts: Iterable[object]) -> TracedList:
        return cls(parts_of(parts) if isinstance(parts, list) else parts)

    @property
    def is_dynamic(self) -> bool:
        return any(isinstance(part, Segment) for part in super().__iter__())

    @property
    def length(self) -> Size:
        return current_listener().lists.length(self) if self.is_dynamic else super().__len__()

    def _unroll(self) -> None:
        """Python needs each item, and so a plain length."""
        if self.is_dynamic:
            set_parts(self, current_listener().lists.unrolled(self))

    def __len__(self) -> int:
        return len(list(iter(self))) if self.is_dynamic else super().__len__()

    def __bool__(self) -> bool:
        return bool(self.length > 0)

    def __iter__(self) -> Iterator[object]:
        if self.is_dynamic:
            return iter(current_listener().lists.unrolled(self))
        return super().__iter__()

    def __reversed__(self) -> Iterator[object]:
        return reversed(list(iter(self))) if self.is_dynamic else super().__reversed__()

    def __getitem__(self, index: SupportsIndex | slice) -> object:  # type: ignore[override]
        if self.is_dynamic:
            return current_listener().lists.item(self, index)
        return super().__getitem__(index)

    def __setitem__(self, index: SupportsIndex | slice, value: object) -> None:
        if self.is_dynamic and index in (0, -1):
            self.pop(index)
            self.insert(0, value) if index == 0 else self.append(value)
        else:
            self._unroll()
            super().__setitem__(index, value)  # type: ignore[index]

    def __repr__(self) -> str:
        return "[...]" if self.is_dynamic else super().__repr__()

    def append(self, item: object) -> None:
        super().append(item)
        if self.is_dynamic:
            current_listener().lists.absorb(self)

    def insert(self, index: SupportsIndex, item: object) -> None:
        if type(index) is not int or index != 0:
            self._unroll()
        super().insert(index, item)
        if self.is_dynamic:
            current_listener().lists.absorb(self)

    def extend(self, items: Iterable[object]) -> None:
        super().extend(parts_of(items) if isinstance(items, list) else items)
        if self.is_dynamic:
            current_listener().lists.absorb(self)

    def pop(self, index: SupportsIndex = -1) -> object:
        return current_listener().lists.pop(self, index) if self.is_dynamic else super().pop(index)

    def reverse(self) -> None:
        set_parts(self, parts_of(self[::-1]))  # type: ignore[arg-type]

    def copy(self) -> TracedList:
        made = TracedList.of(self)
        made.is_tuple = self.is_tuple
        return made

    __copy__ = copy

    def __iadd__(self, items: Iterable[object]) -> TracedList:
        grown = self.copy() if self.is_tuple else self
        grown.extend(items)
        return grown

    def __add__(self, items: Sequence[object]) -> TracedList:
        return self.copy().__iadd__(items)

    def __radd__(self, items: Sequence[object]) -> TracedList:
        if not self.is_dynamic and isinstance(items, list):
            return NotImplemented
        if isinstance(items, list):  # Python comes here for `items += self` too
            current_listener().lists.before_adding_to(items, sys._getframe(1))
        return TracedList.of(items).__iadd__(self)


def _unrolling(name: str) -> Callable[..., object]:
    def method(self: TracedList, *args: object, **options: object) -> object:
        for each in (self, *args):
            if isinstance(each, TracedList):
                each._unroll()
        return getattr(list, name)(self, *args, **options)

    return method


for _name in ("index", "count", "remove", "sort"):
    setattr(TracedList, _name, _unrolling(_name))
for _name in ("contains", "delitem", "eq", "ne", "lt", "le", "gt", "ge", "mul", "rmul", "imul"):
    setattr(TracedList, f"__{_name}__", _unrolling(f"__{_name}__"))


def is_dynamic(value: object) -> bool:
    return type(value) is TracedList and value.is_dynamic


def parts_of(items: list[object]) -> list[object]:
    """What a list really holds, segments included."""
    return list.copy(items)


def set_parts(items: list[object], parts: list[object]) -> None:
    list.__setitem__(items, slice(None), parts)
