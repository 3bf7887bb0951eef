"""What is assumed of the values that a loop carries, and how a trip widens the assumption.

Each value starts as `Fixed`. Once a trip changes it, it becomes a slot that the graph carries, and
each size that a trip changes becomes a symbol. An assumption that a trip leaves as it is holds on
every trip, by induction.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onnxsmith.exporter.capture.control import lifting
from onnxsmith.exporter.capture.control.sequences import ItemType, Sequences
from onnxsmith.exporter.capture.control.structures import (
    Kind,
    Mismatch,
    children_of,
    container_type,
    described,
    kind_of,
    outline,
    with_children,
)
from onnxsmith.exporter.capture.memory import Memory
from onnxsmith.exporter.capture.recorder import Recorder
from onnxsmith.exporter.proxies.lists import Stored, TracedList, is_dynamic, parts_of
from onnxsmith.exporter.proxies.numbers import SYMBOLIC, from_torch, to_torch
from onnxsmith.exporter.torch_internals import Tensor, torch
from onnxsmith.exporter.trace.entries import Meta, Ref
from onnxsmith.ir import Dim
from onnxsmith.ir.dims import Symbol
from onnxsmith.sizes import scalars

UNSET = object()  # the value of a variable that has none, or none that will be read


class Varying:
    """A size that changes from trip to trip. Axes that share one are always equal."""


@dataclass(eq=False)
class Fixed:
    start: object


@dataclass(eq=False)
class TensorSlot:
    start: object
    dtype: torch.dtype
    sizes: list[Dim | Varying]


@dataclass(eq=False)
class NumberSlot:
    start: object
    kind: Kind
    is_natural: bool


@dataclass(eq=False)
class ListSlot:
    start: object
    item_type: ItemType


@dataclass(eq=False)
class Nested:
    """A container that each trip replaces by another, which is `like` this one."""

    start: object
    like: object
    children: dict[Hashable, Assumption]


Slot: TypeAlias = TensorSlot | NumberSlot | ListSlot
Assumption: TypeAlias = Fixed | Nested | Slot


def slots_in(assumption: Assumption, value: object) -> Iterator[tuple[Slot, object]]:
    """Each slot, with the part of `value` that is in its place."""
    if isinstance(assumption, Nested):
        parts = children_of(value) or {}
        for key, child in assumption.children.items():
            yield from slots_in(child, parts.get(key, UNSET))
    elif not isinstance(assumption, Fixed):
        yield assumption, value


def built(assumption: Assumption, values: Mapping[Slot, object]) -> object:
    if isinstance(assumption, Fixed):
        return assumption.start
    if isinstance(assumption, Nested):
        children = [built(child, values) for child in assumption.children.values()]
        return with_children(assumption.like, children)
    return values[assumption]


def list_parts(value: object) -> list[object]:
    if isinstance(value, list):
        return parts_of(value)
    return list(value) if isinstance(value, tuple) else []


class Widening:
    """One pass over the results of a trip. `is_outer` says if a size has a meaning outside it."""

    def __init__(
        self,
        recorder: Recorder,
        memory: Memory,
        sequences: Sequences,
        is_outer: Callable[[Dim], bool],
    ) -> None:
        self._shape_env, self._memory, self._sequences = recorder.shape_env, memory, sequences
        self._is_outer = is_outer
        self.changed = False
        self._next_sizes: dict[Varying, object] = {}
        self._classes: dict[tuple[Dim | Varying, object], Varying] = {}

    def widened(self, assumption: Assumption, result: object, name: str) -> Assumption:
        """Raises `Mismatch` if no assumption covers the result too."""
        if isinstance(assumption, Fixed):
            if result is UNSET or _is_same(assumption.start, result):
                return assumption
            self.changed = True
            assumption = self._opened(assumption.start, result, name)
        if isinstance(assumption, Nested):
            return self._nested(assumption, result, name)
        if isinstance(assumption, TensorSlot):
            self._tensor(assumption, result, name)
        elif isinstance(assumption, NumberSlot) and result is not UNSET:
            if kind_of(result) is not assumption.kind:
                raise _changes(name, assumption.kind.value, result)
            if assumption.is_natural and not lifting.is_natural(from_torch(result)):
                assumption.is_natural, self.changed = False, True
        elif isinstance(assumption, ListSlot) and result is not UNSET:
            item_type = self._item_type(name, assumption.item_type, result)
            self.changed |= item_type.columns != assumption.item_type.columns
            assumption.item_type = item_type
        return assumption

    def _opened(self, start: object, result: object, name: str) -> Assumption:
        """The narrowest assumption under which a value may change at all."""
        like = result if start is UNSET else start
        if isinstance(like, Tensor):
            meta = self._memory.stand_in(like).ref.meta
            sizes: list[Dim | Varying] = [*meta.dims]
            if start is UNSET:
                sizes = [
                    d if self._is_outer(d) and lifting.is_safe_size(d) else 0 for d in meta.dims
                ]
            return TensorSlot(start, meta.dtype, sizes)
        if start is UNSET and isinstance(like, SYMBOLIC):
            start = like = {Kind.INT: 0, Kind.FLOAT: 0.0}.get(kind_of(like) or Kind.BOOL, False)
        if (kind := kind_of(like)) and start is not UNSET:
            return NumberSlot(
                start, kind, kind is Kind.INT and lifting.is_natural(from_torch(like))
            )
        if (children := children_of(like)) is not None:
            fixed = {key: Fixed(UNSET if start is UNSET else x) for key, x in children.items()}
            return Nested(start, like, dict(fixed))
        if is_dynamic(like):
            return ListSlot(start, self._item_type(name, None, like))
        if start is UNSET:
            return Fixed(result)
        raise _changes(name, described(start), result)

    def _nested(self, nested: Nested, result: object, name: str) -> Assumption:
        like, parts = nested.like, children_of(result)
        is_alike = container_type(like) is container_type(result) and parts is not None
        if result is UNSET or (is_alike and list(parts or ()) == list(nested.children)):
            for key, child in nested.children.items():
                part = UNSET if parts is None else parts[key]
                nested.children[key] = self.widened(child, part, f"{name}[{key!r}]")
            return nested
        if not (container_type(like) in (list, tuple) and container_type(result) in (list, tuple)):
            raise _changes(name, described(like), result)
        self.changed = True
        starts = [] if nested.start is UNSET else [nested.start]
        return ListSlot(nested.start, self._item_type(name, None, *starts, result))

    def _item_type(self, name: str, known: ItemType | None, *lists: object) -> ItemType:
        if wrong := [each for each in lists if container_type(each) not in (list, tuple)]:
            raise _changes(name, "a list", wrong[0])
        try:
            found = self._sequences.type_of(part for each in lists for part in list_parts(each))
            found = self._sequences.merged(known, found) if known and found else known or found
        except Mismatch as mismatch:
            raise Mismatch(f"the list {name} {mismatch}") from None
        if found is None:
            raise Mismatch(f"{name} changes its length")
        return self._sequences.keeping(found, self._is_outer)

    def _tensor(self, slot: TensorSlot, result: object, name: str) -> None:
        sizes: Sequence[Dim | Varying] = slot.sizes
        if result is not UNSET:
            if outline(result) != (slot.dtype, len(slot.sizes)):
                raise _changes(name, f"a tensor of {slot.dtype} and rank {len(sizes)}", result)
            assert isinstance(result, Tensor)
            sizes = self._memory.stand_in(result).ref.meta.dims
        slot.sizes = list(map(self._size, slot.sizes, sizes))

    def _are_equal(self, first: Dim, second: Dim) -> bool:
        return self._shape_env.is_impossible(scalars.negation(scalars.is_zero(first - second)))

    def _size(self, assumed: Dim | Varying, found: Dim | Varying) -> Dim | Varying:
        if isinstance(assumed, Varying):
            if self._next_sizes.setdefault(assumed, found) == found:
                return assumed
        elif isinstance(found, Varying) or self._are_equal(found, assumed):
            return assumed
        self.changed = True
        return self._classes.setdefault((assumed, found), Varying())


class Slots:
    """Converts between the Python values in slots and the refs that a loop carries."""

    def __init__(self, recorder: Recorder, memory: Memory, sequences: Sequences) -> None:
        self._recorder, self._memory, self._sequences = recorder, memory, sequences

    def metas(self, slot: Slot, symbols: dict[Varying, Symbol]) -> list[Meta]:
        """`symbols` gathers one for each size that varies."""
        record = self._recorder.record
        if isinstance(slot, ListSlot):
            return list(slot.item_type.columns)
        if isinstance(slot, NumberSlot):
            return [record.meta(lifting.DTYPES[slot.kind], ())]
        sizes = (
            symbols.setdefault(size, Symbol()).dim if isinstance(size, Varying) else size
            for size in slot.sizes
        )
        return [record.meta(slot.dtype, tuple(sizes))]

    def value(self, slot: Slot, refs: Sequence[Ref]) -> object:
        if isinstance(slot, NumberSlot):
            return to_torch(lifting.number_of(self._recorder, refs[0], slot.is_natural))
        tensors = tuple(map(self._memory.wrap, refs))
        if isinstance(slot, ListSlot):
            items = TracedList([Stored(slot.item_type.template, tensors)])
            items.is_tuple = isinstance(slot.start, tuple)
            return items
        return tensors[0]

    def tensors(self, slot: Slot, value: object) -> list[Tensor]:
        """The value as the graph holds it."""
        if isinstance(slot, ListSlot):
            return [*self._sequences.folded(list_parts(value), slot.item_type).columns]
        if isinstance(value, Tensor):
            return [value]
        if isinstance(slot, NumberSlot):
            return [self._memory.wrap(lifting.lifted(self._recorder, from_torch(value)))]
        sizes = tuple(0 if isinstance(size, Varying) else size for size in slot.sizes)
        meta = self._recorder.record.meta(slot.dtype, sizes)
        return [self._memory.wrap(lifting.placeholder(self._recorder, meta))]


def _is_same(start: object, result: object) -> bool:
    if start is result:
        return True
    if (kind := kind_of(start)) in (None, Kind.TENSOR):
        is_leaf = kind is None and children_of(start) is None and not is_dynamic(start)
        return is_leaf and type(start) is type(result) and outline(start) == outline(result)
    a, b = from_torch(start), from_torch(result)
    return kind is kind_of(result) and (repr(a) == repr(b) if type(a) is float else a == b)


def _changes(name: str, old: str, new: object) -> Mismatch:
    return Mismatch(f"{name} changes from {old} to {described(new)}")
