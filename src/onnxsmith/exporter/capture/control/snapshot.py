"""The Python state that a call can reach, so that it can be compared and put back."""

from __future__ import annotations

import functools
import gc
import inspect
import operator
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from onnxsmith.exporter.capture.control.python_state import Attributes, GeneratorState, state_in
from onnxsmith.exporter.capture.control.sharing import lists_of_other_threads
from onnxsmith.exporter.capture.control.structures import outline, with_children
from onnxsmith.exporter.capture.python.call_graph import CACHE, closed_over
from onnxsmith.exporter.nesting import flatten
from onnxsmith.exporter.proxies.lists import Generated, Stored, parts_of, set_parts
from onnxsmith.exporter.proxies.numbers import SYMBOLIC, from_torch, to_torch
from onnxsmith.exporter.proxies.tensors import Traced
from onnxsmith.exporter.torch_internals import (
    FORWARD_HOOKS,
    MODULE_BOOKKEEPING,
    DispatchMode,
    Tensor,
    torch,
)
from onnxsmith.sizes.scalars import Scalar

T = TypeVar("T")
Mutable: TypeAlias = dict[object, object] | list[object] | set[object] | deque[object] | Attributes
Change: TypeAlias = tuple[Mutable, list[object]]  # a container, and what it is to hold

_PLAIN = {type(None), bool, float, str, bytes, complex, torch.dtype, torch.device, range}
_MUTABLE = (dict, list, set, deque)
_EXACTLY = {dict, OrderedDict, set}  # no subclass, whose methods might do more
_IMMUTABLE = (tuple, slice, Stored)
_ROUTINES = (
    types.FunctionType,
    types.MethodType,
    types.BuiltinMethodType,
    types.MethodWrapperType,
    functools.partial,
    Generated,
)
_NUMBERS = dict(zip((int, float, bool, *SYMBOLIC), (int, float, bool) * 2))


class Snapshot:
    """The contents of each container that can be reached from `roots`.

    Snapshots that share `by_class` read the code of each class only once.
    """

    def __init__(
        self, roots: Iterable[object], by_class: dict[type, Snapshot] | None = None
    ) -> None:
        self._by_class = by_class
        self._saved: dict[int, Change] = {}
        self._seen: dict[int, Any] = {}
        self.watched: set[int] = set()  # containers that count as changed in any case
        self.is_whole = True  # an iterator cannot be put back
        self.changed: list[
            tuple[Mutable, list[str]]
        ] = []  # what `undo` has put back, and which keys
        self._caches: dict[functools._lru_cache_wrapper[object], int] = {}  # with their misses
        self._followed: set[object] = set()
        self._shared = lists_of_other_threads()
        self.add(roots)

    def add(self, roots: Iterable[object]) -> None:
        pending = list(roots)
        while pending:
            item = pending.pop()
            if type(item) in _PLAIN or type(item) is int or id(item) in self._seen:
                continue
            self._seen[id(item)] = item
            if issubclass(type(item), DispatchMode):  # the tracer, which our patches lead to
                continue
            if isinstance(item, (*_MUTABLE, Attributes)):
                self._saved[id(item)] = item, _contents(item)
            elif isinstance(item, type) and self._by_class is not None:
                if item not in self._by_class:
                    self._by_class[item] = Snapshot([item])
                pending += self._adopt(self._by_class[item])
            elif type(item) is CACHE:
                self._caches[item] = -1  # it may have been filled before it was found
                pending.append(item.__wrapped__)
                continue
            elif not isinstance(item, torch.Tensor):
                self.is_whole &= not hasattr(type(item), "__next__")
                pending += state_in(item, self._followed)
            if isinstance(item, torch.nn.Module):
                state: dict[Any, Any] = vars(item)
                self._seen[id(state)] = state
                # A model may add hooks on its first call, and set a flag to say that it has.
                for held in (state, *(state[key] for key in FORWARD_HOOKS if key in state)):
                    self._saved[id(held)] = held, _contents(held)
                    pending += held.values() if held is not state else ()
                pending += [value for key, value in state.items() if key not in MODULE_BOOKKEEPING]
            elif id(item) in self._saved:
                pending += self._saved[id(item)][1]
            else:
                pending += _parts(item)

    def _adopt(self, earlier: Snapshot) -> list[object]:
        """Save what another snapshot has found, as it is now. Returns what may be new in it."""
        unvisited: list[object] = []
        for key, (container, old) in earlier._saved.items():
            if key not in self._saved:
                self._saved[key] = container, (now := _contents(container))
                unvisited += () if _same(now, old) else now
        self._seen |= earlier._seen
        self._caches = earlier._caches | self._caches
        self.is_whole &= earlier.is_whole
        return unvisited

    def reached(self, kind: type[T]) -> list[T]:
        return [item for item in self._seen.values() if issubclass(type(item), kind)]

    def changes(self) -> list[Change]:
        """The containers that have changed or are watched, with what they hold now."""
        changes = []
        for container, old in self._saved.values():
            is_watched = id(container) in self.watched
            if not (old or is_watched) and type(container) in _EXACTLY and not container:
                continue  # most are empty: a module's tables of hooks, a function's attributes
            is_changed = not _same(new := _contents(container), old)
            if is_changed and _is_registration(container, old, new):
                old[:] = new
            elif is_changed or is_watched:
                changes.append((container, new))
        return changes

    def undo(self, keeping_generators: bool = False) -> list[Change]:
        """Put everything back. Returns the containers that had changed, with what they held."""
        changes = []
        if found := self.changes():
            self._shared |= lists_of_other_threads()
        for container, new in found:
            old = self._saved[id(container)][1]
            if id(container) in self._shared and not _drop_tensors(container, old):
                continue
            changes.append((container, new))
            is_kept = keeping_generators and isinstance(container, GeneratorState)
            if not (is_kept or id(container) in self._shared or _same(new, old)):
                refill(container, old)
                self.changed.append((container, _changed_keys(container, old, new)))
        for cache, misses in self._caches.items():
            has_grown = (info := cache.cache_info()).currsize and info.misses != misses
            if has_grown and _holds(_entries(cache), (Traced, *SYMBOLIC)):
                cache.cache_clear()
            self._caches[cache] = cache.cache_info().misses
        return changes

    def names_of_changed(self, tensors: Iterable[object] = ()) -> set[str]:
        """The attributes and variables that `undo` has had to put back, or that hold `tensors`."""
        names = {key for _, keys in self.changed for key in keys}
        held = {id(getattr(each, "_target", each)) for each, _ in self.changed}
        held.update(map(id, tensors))
        methods: list[types.MethodType | types.BuiltinMethodType]
        methods = [*self.reached(types.MethodType), *self.reached(types.BuiltinMethodType)]
        held.update([id(method) for method in methods if id(method.__self__) in held])
        for container, old in self._saved.values():
            names.update(key for key, value in _by_name(container, old) if id(value) in held)
        for function in self.reached(types.FunctionType):
            code, namespace = function.__code__, function.__globals__
            names.update(name for name in code.co_names if id(namespace.get(name)) in held)
            for name, cell in zip(code.co_freevars, function.__closure__ or ()):
                is_filled = cell != types.CellType()
                if id(cell) in held or (is_filled and id(cell.cell_contents) in held):
                    names.add(name)
        return names - {"flat", "cell_contents", "_buffers", "generator state"}

    def saved(self, container: Mutable) -> list[object]:
        return self._saved[id(container)][1]

    def name_of(self, container: object) -> str:
        """What the model calls a container, or the object whose attributes it holds."""
        for item in self._seen.values():
            if isinstance(item, types.FunctionType):
                for name, cell in zip(item.__code__.co_freevars, item.__closure__ or ()):
                    held = cell.cell_contents if cell != types.CellType() else None
                    if container is held or container is getattr(held, "__dict__", None):
                        return name
        names = (
            key for held in self._saved.values() for key, x in _by_name(*held) if x is container
        )
        return next(names, f"a {type(container).__name__}")

    def describe(
        self, changes: Sequence[Change], result: object
    ) -> tuple[list[object], list[Tensor], list[Scalar]]:
        """What is new in the changes and the result: its structure, tensors and numbers."""
        structure: list[object] = [(id(held), _keys(held, new)) for held, new in changes]
        tensors, numbers = [], []
        pending = [result, *(new for _, new in reversed(changes))]
        visited: dict[int, int] = {}
        while pending:
            item = pending.pop()
            if isinstance(item, torch.Tensor):
                structure.append(torch.Tensor)
                tensors.append(item)
            elif type(item) in _NUMBERS:
                structure.append(_NUMBERS[type(item)])
                numbers.append(from_torch(item))
            elif type(item) in _PLAIN:
                structure.append((type(item), repr(item)))
            elif id(item) in self._seen and not isinstance(item, _IMMUTABLE):
                structure.append(id(item))
            elif id(item) in visited and not isinstance(item, _IMMUTABLE):
                structure.append(("again", visited[id(item)]))
            else:
                visited[id(item)] = len(structure)
                parts = _replaceable_parts(item)
                structure.append((type(item), _identity(item, parts)))
                pending += parts[::-1]
        return structure, tensors, numbers

    def replace_leaves(
        self,
        changes: Sequence[Change],
        result: T,
        tensors: Iterable[Tensor | None],
        numbers: Iterable[Scalar],
    ) -> T:
        """Put others in the places of those that `describe` lists. None leaves a tensor there."""
        next_tensors, next_numbers, visited = iter(tensors), iter(numbers), set()

        def visit(item: Any) -> Any:
            if isinstance(item, torch.Tensor):
                return item if (tensor := next(next_tensors)) is None else tensor
            if type(item) in _NUMBERS:
                number = next(next_numbers)
                return item if number is from_torch(item) else to_torch(number)
            is_known = id(item) in self._seen or id(item) in visited
            if type(item) in _PLAIN or (is_known and not isinstance(item, _IMMUTABLE)):
                return item
            visited.add(id(item))
            old = _replaceable_parts(item)
            if _same(parts := [visit(part) for part in old], old):
                return item
            if isinstance(item, Stored):
                return Stored(item.template, tuple(parts))
            if isinstance(item, tuple | slice):
                return with_children(item, parts)
            if isinstance(item, _MUTABLE):
                refill(item, parts)
            return item

        for _, contents in changes:
            visit(contents)
        return visit(result)


def _replaceable_parts(item: object) -> list[object]:
    if isinstance(item, Stored):
        return [*item.columns]
    return [] if isinstance(item, _ROUTINES) else _parts(item)


def _identity(item: object, parts: list[object]) -> object:
    """What two objects of one type must have in common, so that only their parts differ."""
    if isinstance(item, Stored):
        return outline(item.template)
    if isinstance(item, types.FunctionType):
        held = (*(item.__closure__ or ()), *(item.__defaults__ or ()), item.__kwdefaults__)
        return id(item.__code__), *map(id, held)
    if isinstance(item, types.MethodType | types.BuiltinMethodType):
        return id(item.__self__), getattr(item, "__func__", item.__qualname__)
    if isinstance(item, dict | set):
        return _keys(item, parts)
    return len(parts) if parts or isinstance(item, (tuple, *_MUTABLE)) else id(item)


def _keys(container: Mutable, contents: list[object]) -> list[object]:
    """The numbers that a container has hashed, which cannot become symbolic."""
    count = len(contents) // 2 if isinstance(container, dict) else len(contents)
    keys = flatten(contents[:count]) if isinstance(container, dict | set) else []
    return [len(contents), *(from_torch(key) for key in keys if type(key) in _NUMBERS)]


def _same(first: list[object], second: list[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _by_name(container: Mutable, contents: list[object]) -> list[tuple[str, object]]:
    if isinstance(container, Attributes):
        return list(zip(container.names, contents))
    half = len(contents) // 2 if isinstance(container, dict) else 0
    return [
        (key, value) for key, value in zip(contents[:half], contents[half:]) if type(key) is str
    ]


def _changed_keys(container: Mutable, old: list[object], new: list[object]) -> list[str]:
    before = dict(_by_name(container, old))
    return [key for key, value in _by_name(container, new) if before.get(key, old) is not value]


def _entries(cache: object) -> list[object]:
    """The keys and results of a `functools.cache`, which only the collector can see."""
    return [x for x in gc.get_referents(cache) if x is not vars(cache) and not inspect.isroutine(x)]


def _holds(roots: Iterable[object], kinds: tuple[type, ...]) -> bool:
    pending, seen = list(roots), set()
    while pending:
        if issubclass(type(item := pending.pop()), kinds):
            return True
        if type(item) not in _PLAIN and id(item) not in seen:
            seen.add(id(item))
            pending += _parts(item)
    return False


def _drop_tensors(shared: Mutable, old: list[object]) -> bool:
    """Take out of a list that another thread uses what the model is likely to have added."""
    assert isinstance(shared, list | deque)
    known = set(map(id, old))
    added = [(index, item) for index, item in enumerate(list(shared)) if id(item) not in known]
    ours = [index for index, item in added if _holds([item], (torch.Tensor, *SYMBOLIC))]
    for index in reversed(ours):
        del shared[index]
    return bool(ours)


def refill(container: Mutable, contents: list[object]) -> None:
    if isinstance(container, Attributes):
        container.refill(contents)
        return
    if isinstance(container, list):
        set_parts(container, contents)
        return
    container.clear()
    if isinstance(container, dict):
        half = len(contents) // 2
        for key, value in zip(contents[:half], contents[half:]):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _contents(container: Mutable | tuple[object, ...]) -> list[object]:
    if type(container) is dict:
        return [*container, *container.values()]
    if isinstance(container, Attributes):
        return container.contents()
    if isinstance(container, list):
        return parts_of(container)
    if not isinstance(container, dict):
        return list(container)
    # A subclass may compute its values, as a lazy registry does by importing them.
    if isinstance(container, OrderedDict):
        return [*OrderedDict.keys(container), *OrderedDict.values(container)]
    return [*dict.keys(container), *dict.values(container)]


def _is_registration(container: Mutable, old: list[object], new: list[object]) -> bool:
    """Whether a container has only gained entries, and is keyed by class, as a registry is.

    Such an entry goes with changes that are out of reach, so it must not be undone.
    """
    if not isinstance(container, dict | set):
        return False
    before, after = set(map(id, old)), set(map(id, new))
    keys = new[: len(new) // 2] if isinstance(container, dict) else new
    if not before <= after or not all(issubclass(type(key), type) for key in keys):
        return False
    return not _holds((item for item in new if id(item) not in before), (Tensor, *SYMBOLIC))


def _parts(item: object) -> list[object]:
    if isinstance(item, (tuple, *_MUTABLE, Attributes)):
        return _contents(item)
    if isinstance(item, slice):
        return [item.start, item.stop, item.step]
    if isinstance(item, Generated):
        return []
    if isinstance(item, types.FunctionType):  # a closure's lists are state too
        return [vars(item), *closed_over(item)]
    if isinstance(item, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
        return [item.__self__]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    # Other threads may be using the standard library's objects, such as loggers and queues.
    foreign = str(type(item).__module__).partition(".")[0] in sys.stdlib_module_names
    if isinstance(item, torch.Tensor | type | types.ModuleType) or (
        foreign and type(item) is not types.SimpleNamespace
    ):
        return []
    return [state] if type(state := getattr(item, "__dict__", None)) is dict else []
