"""What Python and torch do with a list whose length depends on the inputs."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from types import FrameType
from typing import NoReturn

from onnxsmith.exporter.capture.control.branching import Branches
from onnxsmith.exporter.capture.control.loops import Flag, Loops
from onnxsmith.exporter.capture.control.rewriting import askers
from onnxsmith.exporter.capture.control.structures import Kind, Mismatch, kind_of
from onnxsmith.exporter.capture.python import frames
from onnxsmith.exporter.capture.recorder import Recorder
from onnxsmith.exporter.proxies.lists import (
    Generated,
    Segment,
    Stored,
    TracedList,
    is_dynamic,
    parts_of,
    set_parts,
)
from onnxsmith.exporter.proxies.numbers import Size, from_torch
from onnxsmith.exporter.proxies.tensors import Traced
from onnxsmith.exporter.torch_internals import Tensor, insist, torch
from onnxsmith.exporter.trace.entries import SequenceOperator

_FEW = 2  # values of a length, for each of which the model is traced in place of a loop
_JOINING: dict[object, SequenceOperator] = {
    torch.stack: "stack",
    **dict.fromkeys([torch.cat, torch.concat, torch.concatenate], "cat"),
}
# Each makes its items tensors of some rank, and joins them on an axis.
_LIKE_CAT: dict[object, tuple[Callable[[Tensor], Tensor], Callable[[int], int]]] = {
    torch.vstack: (torch.atleast_2d, lambda rank: 0),
    torch.row_stack: (torch.atleast_2d, lambda rank: 0),
    torch.hstack: (torch.atleast_1d, lambda rank: min(rank - 1, 1)),
    torch.dstack: (torch.atleast_3d, lambda rank: 2),
}


class Lists:
    """`overriding` applies the tracer's overrides, which torch turns off while it calls us."""

    def __init__(
        self,
        recorder: Recorder,
        branches: Branches,
        loops: Loops,
        overriding: Callable[[], AbstractContextManager[object]],
    ) -> None:
        self._shape_env, self._origins = recorder.shape_env, recorder.origins
        self._branches, self._loops, self._overriding = branches, loops, overriding
        self._sequences, self._rewrites = branches.sequences, branches.rewrites

    def generated(
        self,
        length: Size,
        item: Callable[[Size], object],
        unrolled: Callable[[], Sequence[object]],
    ) -> Sequence[object]:
        """A list of `item(i)` for each `i` below `length`. `unrolled` makes it the usual way."""
        if not self.varies(length):
            return unrolled()
        self._rewrites.is_in_use = True
        return TracedList([Generated(length, item, unrolled)])

    def varies(self, length: Size) -> bool:
        """Whether a length is worth a loop."""
        size = from_torch(length)
        if isinstance(size, int) or not self._rewrites.is_enabled or self._origins.decomposing:
            return False
        if self._shape_env.from_data(size):
            return True
        return self._shape_env.numbering(about=size).values(size, _FEW) is None

    def length(self, items: TracedList) -> Size:
        return sum(map(self._length_of, parts_of(items)))

    def unrolled(self, items: TracedList) -> list[object]:
        """Python is about to iterate. Its code is rewritten, or else the length is specialized."""
        self._rewrites.restart_with(itertools.islice(askers(sys._getframe()), 1))
        found: list[object] = []
        for part in parts_of(items):
            if isinstance(part, Generated):
                found += part.unrolled()
            elif isinstance(part, Stored):
                found += [self._item_of(part, index) for index in range(self._length_of(part))]
            else:
                found.append(part)
        return found

    def item(self, items: TracedList, index: object) -> object:
        if isinstance(index, slice):
            return self._slice(items.copy(), index)
        parts, position = parts_of(items), as_index(index)
        if type(position) is int and -len(parts) <= position < len(parts):
            nearer = parts[position:] if position < 0 else parts[: position + 1]
            if not any(isinstance(part, Segment) for part in nearer):
                return parts[position]
        whole = parts[0] if len(parts) == 1 else self._folded(parts)
        if isinstance(whole, Generated):
            length = whole.length
            insist((position >= -length) & (position < length), "a list index is in range")
            position += length * torch.sym_min(torch.sym_max(-position, 0), 1)
        return self._item_of(whole, position)

    def pop(self, items: TracedList, index: object) -> object:
        parts, position = parts_of(items), as_index(index)
        is_at_an_end = type(position) is int and position in (0, -1)
        if is_at_an_end and not isinstance(parts[position], Segment):
            return list.pop(items, position)
        whole = self._folded(parts)
        set_parts(items, [self._sequences.without(whole, position)])
        return self._sequences.item(whole, position)

    def before_adding_to(self, items: list[object], frame: FrameType) -> None:
        """A plain list cannot take a segment in place."""
        if frames.running_instruction(frame).argrepr == "+=":
            self._branches.require_traced(items)

    def refuse(self, message: str, fix: str) -> NoReturn:
        raise self._origins.error("frozen-size", message, fix)

    def absorb(self, items: TracedList) -> None:
        """Put what lies beside a sequence into it, so that the sides of a branch look alike."""
        parts = parts_of(items)
        if len(parts) > 1 and any(isinstance(x, Stored) and x.is_sequence for x in parts):
            with suppress(Mismatch):  # which matters only if the list is carried
                if item_type := self._sequences.type_of(parts):
                    set_parts(items, [self._sequences.folded(parts, item_type)])

    def stored(self, part: Generated) -> Stored:
        return self._only_segment(
            self.collected(part.length, lambda i: [part.item(i)], [part.item])
        )

    def collected(
        self,
        length: Size,
        items_of: Callable[[Size], Iterable[object]],
        roots: Sequence[object],
        key: Hashable = None,
    ) -> TracedList:
        """All the items that each index below `length` gives, by a loop."""
        found = TracedList()

        def trip(index: Size, variables: dict[str, object]) -> tuple[Flag, dict[str, object]]:
            found.extend(items_of(index))
            return True, variables

        self._loops.run(trip, {"of results": found}, trip_count=length, roots=roots, key=key)
        return found

    def call(
        self, function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        """A function of torch, with such a list among its arguments."""
        with self._overriding():
            match [*args, *kwargs.values()]:
                case [TracedList() as items, *rest] if "out" not in kwargs:
                    axis = rest[0] if rest else 0
                    if function in _JOINING and type(axis) is int:
                        return self.joined(_JOINING[function], items, axis)
                    if function in _LIKE_CAT:
                        return self._like_cat(items, *_LIKE_CAT[function])

            def plain(value: object) -> object:
                return [*value] if isinstance(value, TracedList) else value

            if not any(map(is_dynamic, (*args, *kwargs.values()))):
                message = "a list whose length depends on the inputs is nested in an argument"
                raise self._origins.error("frozen-size", message, "use torch.stack on it first")
            return function(*map(plain, args), **{k: plain(v) for k, v in kwargs.items()})

    def joined(self, name: SequenceOperator, items: TracedList, axis: int) -> Tensor:
        """`torch.stack` or `torch.cat`."""
        insist(items.length > 0, f"{name} is given at least one tensor")
        parts = [self.stored(x) if isinstance(x, Generated) else x for x in parts_of(items)]
        if any(isinstance(part, Stored) and part.is_sequence for part in parts):
            return self._sequences.joined(name, self._column(self._folded(parts)), axis)
        pieces = []
        for part in parts:
            rows = self._column(part) if isinstance(part, Stored) else _tensor(part)[None]
            rank = rows.ndim - (name == "cat")
            if not -rank <= axis < rank:
                raise IndexError(f"the axis {axis} is out of range for {name}")
            moved = rows.movedim(0, axis % rank)
            pieces.append(moved if name == "stack" else moved.flatten(axis % rank, axis % rank + 1))
        if len(pieces) == 1:
            return pieces[0].clone(memory_format=torch.contiguous_format)
        return torch.cat(pieces, axis)

    def as_tensor(self, items: TracedList) -> Tensor:
        """`torch.tensor` of the list."""

        def rows_of(index: Size) -> list[Tensor]:
            item = items[index]
            if kind_of(item) is Kind.FLOAT:  # its own precision, until the caller's type is known
                return [torch.tensor(item, dtype=torch.float64)]
            return [torch.tensor(item)]

        rows = self.collected(items.length, rows_of, [items], (Lists, self._origins.here()))
        match parts_of(rows):
            case [Stored(columns=(stack,)) as part] if not part.is_sequence:
                return stack.clone()
        return self.joined("stack", rows, 0)

    def _like_cat(
        self, items: TracedList, raised: Callable[[Tensor], Tensor], axis: Callable[[int], int]
    ) -> Tensor:
        tensors = self.collected(items.length, lambda i: [raised(_tensor(items[i]))], [items])
        return self.joined("cat", tensors, axis(_tensor(tensors[0]).ndim))

    def _slice(self, items: TracedList, part: slice) -> Sequence[object]:
        length = items.length
        step = 1 if part.step is None else int(as_index(part.step))
        low, high = (0, length) if step > 0 else (-1, length - 1)

        def bound(given: object, default: Size) -> Size:
            if given is None:
                return default
            position = as_index(given)
            position += length * torch.sym_min(torch.sym_max(-position, 0), 1)
            return torch.sym_min(torch.sym_max(position, low), high)

        start = bound(part.start, low if step > 0 else high)
        count = torch.sym_max(-((start - bound(part.stop, high if step > 0 else low)) // step), 0)

        def item(index: Size) -> object:
            return items[start + index * step]

        return TracedList.of(self.generated(count, item, lambda: [*map(item, range(count))]))

    def _length_of(self, part: object) -> Size:
        if isinstance(part, Stored):
            return self._sequences.length(part)
        return part.length if isinstance(part, Generated) else 1

    def _item_of(self, part: object, index: Size) -> object:
        if isinstance(part, Generated):
            return part.item(index)
        assert isinstance(part, Stored)
        return self._sequences.item(part, index)

    def _only_segment(self, items: TracedList) -> Stored:
        match parts_of(items):
            case [Stored() as part]:
                return part
            case parts:
                return self._folded(parts)

    def _folded(self, parts: Sequence[object]) -> Stored:
        try:
            if (item_type := self._sequences.type_of(parts)) is None:
                raise Mismatch("is empty, and the type of its items is unknown")
            return self._sequences.folded(parts, item_type)
        except Mismatch as mismatch:
            message = f"a list whose length depends on the inputs {mismatch}"
            raise self._origins.error("loop-state", message) from None

    def _column(self, held: Stored) -> Traced:
        if held.template is not Kind.TENSOR:
            raise TypeError("expected a list of tensors")
        return held.columns[0]


def as_index(index: object) -> Size:
    number = index.item() if isinstance(index, Tensor) else index
    return number if isinstance(number, torch.SymInt) else operator.index(number)  # type: ignore[arg-type]


def _tensor(item: object) -> Tensor:
    if not isinstance(item, Tensor):
        raise TypeError(f"expected a tensor in the list, but got {type(item).__name__}")
    return item
