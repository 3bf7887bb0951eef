"""Keeping the items of a Python list in sequences of the graph: one for each leaf of an item."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from onnxsmith.exporter.capture.control.lifting import DTYPES, lifted, number_of, placeholder
from onnxsmith.exporter.capture.control.structures import (
    Kind,
    Mismatch,
    described,
    kind_of,
    leaves_of,
    map_leaves,
    outline,
)
from onnxsmith.exporter.capture.memory import Memory
from onnxsmith.exporter.capture.recorder import Recorder
from onnxsmith.exporter.proxies.listener import current_listener
from onnxsmith.exporter.proxies.lists import Generated, Segment, Stored
from onnxsmith.exporter.proxies.numbers import Size, from_torch, to_torch
from onnxsmith.exporter.proxies.tensors import Traced, owner
from onnxsmith.exporter.torch_internals import Tensor, torch
from onnxsmith.exporter.trace.entries import Meta, Ref, SequenceOp, SequenceOperator
from onnxsmith.ir import Dim
from onnxsmith.ir.dims import Symbol


@dataclass(frozen=True, eq=False)
class ItemType:
    """`template` is an item with a `Kind` for each leaf, and `columns` are their sequences'."""

    template: object
    columns: tuple[Meta, ...]


class Sequences:
    def __init__(self, recorder: Recorder, memory: Memory) -> None:
        self._recorder, self._record, self._memory = recorder, recorder.record, memory

    def type_of(self, parts: Iterable[object]) -> ItemType | None:
        """The type that covers all the parts of a list, or None if it has none."""
        found = [self._type_of(part) for part in parts]
        return functools.reduce(self.merged, found) if found else None

    def merged(self, first: ItemType, second: ItemType) -> ItemType:
        if outline(first.template) != outline(second.template):
            kinds = [_described(each.template) for each in (first, second)]
            raise Mismatch(f"holds both {kinds[0]} and {kinds[1]}")
        return ItemType(first.template, tuple(map(self._either, first.columns, second.columns)))

    def keeping(self, item_type: ItemType, is_kept: Callable[[Dim], bool]) -> ItemType:
        """The type with only some of its sizes."""

        def column(meta: Meta) -> Meta:
            sizes = (d if d is not None and is_kept(d) else None for d in meta.items or ())
            return self._record.sequence_meta(meta.dtype, tuple(sizes))

        return ItemType(item_type.template, tuple(map(column, item_type.columns)))

    def folded(self, parts: Sequence[object], item_type: ItemType) -> Stored:
        """The parts as one segment of sequences. The type says what an empty list is to hold."""
        parts = [_stored(part) for part in parts]
        first = next((i for i, part in enumerate(parts) if isinstance(part, Segment)), 0)
        if parts and isinstance(held := parts[first], Stored) and held.is_sequence:
            earlier, later = parts[:first], parts[first + 1 :]
        else:
            empty = [self._memory.wrap(placeholder(self._recorder, m)) for m in item_type.columns]
            held, earlier, later = Stored(item_type.template, tuple(empty)), [], parts
        for part in reversed(earlier):
            held = self._grown("prepend", held, part)
        for part in later:
            held = self._grown("extend" if isinstance(part, Stored) else "append", held, part)
        return held

    def length(self, held: Stored) -> Size:
        ref = self._memory.read(held.columns[0])
        if not held.is_sequence:
            return to_torch(ref.meta.dims[0])
        count = self._add("length", [ref], self._record.meta(torch.int64, ()))
        return to_torch(number_of(self._recorder, count, natural=True))

    def item(self, held: Stored, index: Size) -> object:
        """A negative index counts from the end."""
        columns = iter(held.columns)

        def leaf(kind: object) -> object:
            if not isinstance(kind, Kind):
                return kind
            column = next(columns)
            if held.is_sequence:
                tensor: Tensor = self._tensor(
                    "at", column, from_torch(index), column.ref.meta.items
                )
                self._link(column, tensor)
            else:
                tensor = column.select(0, index)
            if kind is Kind.TENSOR:
                return tensor
            return to_torch(number_of(self._recorder, self._memory.read(tensor)))

        return map_leaves(leaf, held.template)

    def without(self, held: Stored, index: Size) -> Stored:
        def erased(column: Traced) -> Traced:
            ref = self._memory.read(column)
            made = self._memory.wrap(self._add("erase", [ref, from_torch(index)], ref.meta))
            self._link(column, made)
            return made

        return Stored(held.template, tuple(map(erased, held.columns)))

    def joined(self, name: SequenceOperator, column: Traced, axis: int) -> Tensor:
        """`torch.stack` or `torch.cat` of a sequence."""
        sizes = list(column.ref.meta.items or ())
        rank = len(sizes) + (name == "stack")
        if not -rank <= axis < rank:
            raise IndexError(f"the axis {axis} is out of range for {name}")
        axis %= rank
        sizes[axis : axis + (name == "cat")] = [None]
        return self._tensor(name, column, axis, sizes)

    def _tensor(
        self,
        name: SequenceOperator,
        column: Traced,
        argument: Dim,
        sizes: Iterable[Dim | None] | None,
    ) -> Traced:
        ref = self._memory.read(column)
        symbols = {axis: Symbol() for axis, size in enumerate(sizes or ()) if size is None}
        known = tuple(symbols[a].dim if d is None else d for a, d in enumerate(sizes or ()))
        meta = self._record.meta(ref.meta.dtype, known)
        return self._memory.wrap(self._add(name, [ref, argument], meta, symbols.values()))

    def _add(
        self,
        name: SequenceOperator,
        args: Sequence[Ref | Dim],
        meta: Meta,
        symbols: Iterable[Symbol] = (),
    ) -> Ref:
        entry = SequenceOp(name, tuple(args), origin=self._recorder.origins.here())
        kept = self._record.add((SequenceOp, entry.operands), entry, [meta], new_symbols=symbols)
        self._recorder.log.append(kept)
        return kept.results[0]

    def _grown(self, name: SequenceOperator, held: Stored, part: object) -> Stored:
        item_type = self.merged(self._type_of(held), self._type_of(part))
        leaves = part.columns if isinstance(part, Stored) else _kept_leaves(part)
        columns = []
        for column, leaf, meta in zip(held.columns, leaves, item_type.columns):
            if isinstance(leaf, Tensor):
                ref = self._memory.read(leaf)
            else:
                ref = lifted(self._recorder, from_torch(leaf))
            if isinstance(part, Stored) and not part.is_sequence:
                ref = self._add("unbind", [ref], self._column_of(leaf, is_stack=True))
            grown = self._memory.wrap(self._add(name, [self._memory.read(column), ref], meta))
            for source in (column, leaf):
                if isinstance(source, Tensor):
                    self._link(source, grown)
            columns.append(grown)
        return Stored(held.template, tuple(columns))

    def _link(self, source: Tensor, copy: Tensor) -> None:
        """A list shares the memory of its items, and a sequence does not."""
        aliases, origins = self._memory.possible_aliases, self._recorder.origins
        if (marker := (Sequences, origins.here().location)) in aliases.exact:
            message = "a tensor is written to while a list of varying length holds it"
            raise origins.error("unsupported-write", message, "put a clone in the list")
        first, second = (owner(self._memory.stand_in(each)) for each in (source, copy))
        self._memory.lost_gradient |= source.requires_grad
        aliases.link(first, second, marker)

    def _type_of(self, part: object) -> ItemType:
        if isinstance(part := _stored(part), Stored):
            columns = (self._column_of(x, is_stack=not part.is_sequence) for x in part.columns)
            return ItemType(part.template, tuple(columns))
        if not (leaves := _kept_leaves(part)):
            raise Mismatch(f"holds {described(part)}, in which is no tensor or number")
        template = map_leaves(lambda leaf: kind_of(leaf) or leaf, part)
        if any(isinstance(leaf, list) for leaf in leaves_of(template)):
            raise Mismatch("holds lists whose lengths vary")
        return ItemType(template, tuple(map(self._column_of, leaves)))

    def _column_of(self, leaf: object, is_stack: bool = False) -> Meta:
        if not isinstance(leaf, Tensor):
            return self._record.sequence_meta(DTYPES[kind_of(leaf) or Kind.INT], ())
        if (meta := self._memory.stand_in(leaf).ref.meta).is_sequence:
            return meta
        return self._record.sequence_meta(meta.dtype, meta.dims[1:] if is_stack else meta.dims)

    def _either(self, first: Meta, second: Meta) -> Meta:
        if (meta := either_sequence(self._recorder, first, second)) is None:
            raise Mismatch(f"is both {first} and {second}")
        return meta


def either_sequence(recorder: Recorder, first: Meta, second: Meta) -> Meta | None:
    """The type of a sequence that may have the items of both. None if they differ too much."""
    if first.items is None or second.items is None or first.dtype != second.dtype:
        return None
    if len(first.items) != len(second.items):
        return None
    sizes = tuple(a if a == b else None for a, b in zip(first.items, second.items))
    return recorder.record.sequence_meta(first.dtype, sizes)


def _kept_leaves(item: object) -> list[object]:
    """A list of `None` keeps a number for each, so that it has a length."""
    return [0] if item is None else [leaf for leaf in leaves_of(item) if kind_of(leaf)]


def _stored(part: object) -> object:
    return current_listener().lists.stored(part) if isinstance(part, Generated) else part


def _described(template: object) -> str:
    return template.value if isinstance(template, Kind) else described(template)
