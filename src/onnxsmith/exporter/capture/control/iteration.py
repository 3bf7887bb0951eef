"""What the model iterates over, as a length and a function for each item."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxsmith.exporter.capture.control.branching import MOST_PATHS, Branches
from onnxsmith.exporter.capture.control.lists import Lists, as_index
from onnxsmith.exporter.capture.control.loops import Flag, Loops
from onnxsmith.exporter.capture.control.structures import Kind, children_of, kind_of, with_children
from onnxsmith.exporter.capture.origins import Origins
from onnxsmith.exporter.capture.python.builtin_patches import range_of
from onnxsmith.exporter.proxies.arrays import TracedArray
from onnxsmith.exporter.proxies.lists import Generated, TracedList, is_dynamic, parts_of
from onnxsmith.exporter.proxies.numbers import Size
from onnxsmith.exporter.torch_internals import Tensor, insist, torch

MODULE_LISTS = (torch.nn.ModuleList, torch.nn.Sequential, torch.nn.ParameterList)


@dataclass
class Items:
    """`plain` iterates as Python would. A `length` of None has no end.

    Items are `uniform` if a traced index takes no branch to find one. `checks` raise if what they
    come from has changed, and `roots` lead to all that making one can change.
    """

    length: Size | None
    item: Callable[[Size], object]
    plain: Callable[[], Iterable[object]]
    is_uniform: bool = True
    checks: tuple[Callable[[], None], ...] = ()
    roots: tuple[object, ...] = ()

    def __iter__(self) -> Iterator[object]:
        return iter(self.plain())

    def __reversed__(self) -> Iterator[object]:
        return reversed(self.plain())  # type: ignore[call-overload]


@dataclass
class Generator:
    """A generator expression. `step` gives at most one result for an item: an element, or if it
    `is_nested` a generator of them."""

    source: Iterable[object]
    step: Callable[[object], Iterator[object]]
    is_filtered: bool
    is_nested: bool
    site: Hashable

    def __iter__(self) -> Iterator[object]:
        results = (result for item in self.source for result in self.step(item))
        return itertools.chain.from_iterable(results) if self.is_nested else results  # type: ignore[arg-type]


class Iteration:
    def __init__(self, origins: Origins, branches: Branches, lists: Lists, loops: Loops) -> None:
        self._origins, self._branches, self._lists, self._loops = origins, branches, lists, loops

    def items_of(self, value: object) -> Items | None:
        """None if its items can only be had one after the other."""
        checks: tuple[Callable[[], None], ...]
        if isinstance(value, Items):
            return value
        if isinstance(value, Tensor):
            if type(value).__iter__ is not Tensor.__iter__ or not value.ndim:
                return None
            return Items(value.shape[0], functools.partial(value.select, 0), lambda: value)
        if isinstance(value, TracedArray):
            return Items(value.shape[0], value.row, lambda: value)
        if type(value) is range:
            return Items(len(value), lambda i: value.start + i * value.step, lambda: value)
        if type(value) is TracedList and value.is_dynamic:
            copy, checks = value.copy(), (self._watch(value),)
            match parts_of(copy):
                case [Generated(length, item)]:
                    return Items(length, item, lambda: value, checks=checks)
            return Items(copy.length, copy.__getitem__, lambda: value, checks=checks)
        if type(value) in (list, tuple, TracedList, torch.Size, *MODULE_LISTS):
            assert isinstance(value, (list, tuple, *MODULE_LISTS))
            checks = (self._watch(value),) if isinstance(value, list) else ()
            pick = functools.partial(self.pick, value)
            return Items(len(value), pick, lambda: value, False, checks, (value,))
        return self._mapped(value) if isinstance(value, Generator) else None

    def rows_of(self, table: object) -> Items | None:
        """The items of a list of numbers, or of tuples or lists of them, for a traced index."""
        if type(table) not in (list, tuple, TracedList) or is_dynamic(table):
            return None
        assert isinstance(table, list | tuple)
        lists = [row for row in table if type(row) is list]
        rows = [*map(tuple, lists)] if len(lists) == len(table) else list(table)
        if not rows or not _is_table(rows):
            return None
        watches = [self._watch(each) for each in (table, *lists) if isinstance(each, list)]

        def row(index: Size) -> object:
            found = _row_of(rows, index)
            if lists and isinstance(found, tuple):  # a write to this copy would be lost
                watches.append(self._watch(found := list(found)))
            return found

        def check() -> None:
            for watch in watches:
                watch()

        return Items(len(rows), row, lambda: table, checks=(check,))

    def _watch(self, items: list[object]) -> Callable[[], None]:
        parts = parts_of(items)

        def check() -> None:
            if [*map(id, parts_of(items))] != [*map(id, parts)]:
                message = "the loop cannot be exported: it changes the list that it runs over"
                raise self._origins.error("loop-state", message, "use `while` and an index")

        return check

    def of_yielded(self, items: TracedList, check: Callable[[], None]) -> Items:
        def plain() -> Iterator[object]:
            for item in items:
                check()
                yield item
            check()

        check()
        found = self.items_of(items)
        assert found is not None
        return replace(found, plain=plain, checks=(check,))

    def _mapped(self, generator: Generator) -> Items | None:
        """Only a generator that gives one element for each item has a length."""
        inner = self.items_of(generator.source)
        if inner is None or generator.is_filtered or generator.is_nested:
            return None
        return replace(
            inner,
            item=lambda index: next(generator.step(inner.item(index))),
            plain=lambda: generator,
            roots=(*inner.roots, generator.step),
        )

    def is_dynamic(self, items: Items | None) -> bool:
        return items is not None and items.length is not None and self._lists.varies(items.length)

    def iterator(
        self, name: str, function: Callable[..., Iterable[object]], *args: object, **options: object
    ) -> Iterable[object]:
        """Python's `range`, `enumerate`, `zip`, `reversed` or `itertools.count`."""
        plain = functools.partial(function, *args, **options)
        if name == "range":
            return range_of(*args)
        if name == "count":
            start, step = args[0] if args else 0, args[1] if len(args) > 1 else 1
            if options or not all(kind_of(x) is Kind.INT for x in (start, step)):
                return plain()
            return Items(None, lambda i: as_index(start) + i * as_index(step), plain)
        found = [self.items_of(each) for each in (args if name == "zip" else args[:1])]
        if not (parts := [each for each in found if each]) or len(parts) < len(found):
            return plain()
        lengths = [part.length for part in parts if part.length is not None]
        length = functools.reduce(torch.sym_min, lengths) if lengths else None
        if options.get("strict"):
            if not any(isinstance(each, torch.SymInt) for each in lengths):
                return plain()
            for each in lengths:
                insist(each == length, "the arguments of zip have one length")
        first = parts[0].item
        if name == "zip":
            item: Callable[[Size], object] = lambda i: tuple(part.item(i) for part in parts)  # noqa: E731
        elif name == "enumerate":
            start = as_index(args[1] if len(args) > 1 else options.get("start", 0))
            item = lambda i: (start + i, first(i))  # noqa: E731
        elif length is None:
            return plain()
        else:
            item = lambda i: first(length - 1 - i)  # noqa: E731
        return Items(
            length,
            item,
            plain,
            all(part.is_uniform for part in parts),
            tuple(check for part in parts for check in part.checks),
            tuple(root for part in parts for root in part.roots),
        )

    def listed(self, value: Iterable[object], site: Hashable) -> list[object]:
        """`list(value)`, which is a `TracedList` if its length varies."""
        if is_dynamic(value):
            return TracedList.of(value)
        if not isinstance(value, Generator):
            if (found := self.items_of(value)) is None or not self.is_dynamic(found):
                return list(value)
            assert found.length is not None
            if not (found.roots or found.checks):
                return TracedList([Generated(found.length, found.item, found.plain)])
            return self._lists.collected(found.length, lambda i: [found.item(i)], found.roots, site)

        def results_of(item: object) -> TracedList:
            results = TracedList()
            for result in value.step(item):
                results.extend(self.listed(result, site) if value.is_nested else [result])  # type: ignore[arg-type]
            return results

        source = value.source
        if isinstance(source, Generator) and self.items_of(source) is None:
            source = self._listed_if_dynamic(source)
        items = self.items_of(source)
        if items and items.length is not None and self.is_dynamic(items):
            roots = [*items.roots, value.step]
            item = items.item
            return self._lists.collected(
                items.length, lambda i: results_of(item(i)), roots, value.site
            )
        whole = TracedList()

        def add(item: object) -> None:
            whole.extend(results_of(item))

        for each in source:  # a filter on each item joins there, if lists may be folded
            state = (whole, each, value.step)
            self._branches.run_scope((value.site, 0), functools.partial(add, each), state)
        return whole if whole.is_dynamic else parts_of(whole)

    def _listed_if_dynamic(self, generator: Generator) -> Iterable[object]:
        return self.listed(generator, generator.site) if self.needs_loop(generator) else generator

    def needs_loop(self, value: object) -> bool:
        if isinstance(value, Generator):
            return self.needs_loop(value.source)
        return self.is_dynamic(self.items_of(value))

    def reduced(self, name: str, value: Iterable[object], site: Hashable, *start: object) -> object:
        """Python's `sum`, `min`, `max`, `any` or `all`, by a loop."""
        items = self.items_of(value) or self.items_of(self.listed(value, site))
        assert items is not None and items.length is not None
        item, length, skipped = items.item, items.length, int(name in ("min", "max"))
        if skipped:
            insist(length > 0, f"{name} is given at least one item")
        first = item(0) if skipped else start[0] if start else {"sum": 0}.get(name, name == "all")

        def trip(index: Size, variables: dict[str, object]) -> tuple[Flag, dict[str, object]]:
            old, new = variables[name], item(index + skipped)
            if name in ("any", "all"):
                return (truth := bool(new)) != (name == "any"), {name: truth}
            if name == "sum":
                return True, {name: operator.add(old, new)}
            beats = operator.gt if name == "max" else operator.lt
            return True, {name: new if beats(new, old) else old}  # type: ignore[arg-type]

        return self._loops.run(
            trip,
            {name: first},
            trip_count=length - skipped,
            roots=items.roots,
            tested=(),
            key=site,
        )[name]

    def pick(self, whole: Sequence[object] | torch.nn.Module, index: object) -> object:
        """`whole[index]` of a list of fixed length."""
        items = list(whole)  # type: ignore[arg-type]
        if type(position := as_index(index)) is int:
            return items[position]
        # Tuples of plain ints may be settings that must stay plain, so those take branches.
        is_settings = all(type(x) is tuple and {*map(type, x)} <= {int, float} for x in items)
        if items and _is_table(items) and (not is_settings or len(items) >= MOST_PATHS):
            return _row_of(items, position)
        return items[self.position_in(len(items), position)]

    def position_in(self, length: int, index: object) -> int:
        """A traced index as a plain one, by a tree of branches."""
        if type(position := as_index(index)) is int:
            return position
        if length >= MOST_PATHS:
            message = (
                f"a list of {length} objects is indexed by a number that depends on the inputs"
            )
            raise self._origins.error("too-many-branches", message, "stack it into a tensor")
        if not length:
            raise IndexError("list index out of range")
        insist((position >= -length) & (position < length), "a list index is in range")
        position %= length
        low, high = 0, length
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if position < middle else (middle, high)
        return low


def _columns(items: Sequence[object]) -> Iterator[tuple[object, ...]]:
    return zip(*((children_of(item) or {}).values() for item in items))


def _is_table(items: Sequence[object]) -> bool:
    """Whether they are tuples and slices that differ only in their numbers, or numbers."""
    types = {type(item) for item in items}
    if types in ({tuple}, {slice}):
        lengths = {len(children_of(item) or ()) for item in items}
        return len(lengths) == 1 and all(map(_is_table, _columns(items)))
    return types in ({int}, {np.int64}, {float}, {type(None)})


def _row_of(table: Sequence[object], position: Size) -> object:
    """`table[position]`, without a branch."""
    first = table[0]
    if isinstance(first, int | np.int64 | float):
        dtype = torch.float64 if type(first) is float else torch.int64
        return torch.tensor(np.array(table).tolist(), dtype=dtype)[position].item()
    insist((position >= -len(table)) & (position < len(table)), "a list index is in range")
    if first is None:
        return None
    return with_children(first, [_row_of(column, position) for column in _columns(table)])
