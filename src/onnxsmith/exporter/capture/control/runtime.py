"""What the model's rewritten code calls. In any other thread, it all acts as plain Python."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from types import FunctionType
from typing import cast

from onnxsmith.exporter.capture.control.iteration import MODULE_LISTS, Generator, Items
from onnxsmith.exporter.capture.control.statements import Fields, Statements
from onnxsmith.exporter.capture.control.yielding import Yielded
from onnxsmith.exporter.capture.python.builtin_patches import is_builtin
from onnxsmith.exporter.proxies import arrays
from onnxsmith.exporter.proxies.lists import TracedList, is_dynamic
from onnxsmith.exporter.proxies.tensors import Traced
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.language.source import Cells, only_loops_over_first
from onnxsmith.language.statements import Scope

active: ContextVar[Statements | None] = ContextVar("active_statements", default=None)


def statement(block: Callable[[], None], fields: Fields) -> None:
    if statements := active.get():
        statements.statement(block, fields)
    else:
        block()


def for_each(items: Iterable[object], body: Callable[[object], None], fields: Fields) -> None:
    if statements := active.get():
        statements.for_each(items, body, fields)
        return
    for item in items:
        body(item)
        if _was_left(body, fields):
            break


def repeat(test: Callable[[], bool], body: Callable[[], None], fields: Fields) -> None:
    if statements := active.get():
        statements.repeat(test, body, fields)
        return
    while not _was_left(body, fields) and test():
        body()


def _was_left(body: Callable[..., None], fields: Fields) -> bool:
    looping = Scope(*fields[0]).looping
    return not Cells((looping,), body).read()[looping]


def result(unreturned: object, value: Callable[[], object]) -> object:
    return None if unreturned else value()


def iterate(
    name: str, function: Callable[..., Iterable[object]], /, *args: object, **options: object
) -> Iterable[object]:
    statements = active.get()
    if statements and (is_builtin(function, name) or function is itertools.count):
        return statements.iteration.iterator(name, function, *args, **options)
    return function(*args, **options)


def generator(
    source: Iterable[object],
    step: Callable[[object], Iterator[object]],
    is_filtered: bool,
    is_nested: bool,
    site: Hashable,
) -> Generator:
    return Generator(source, step, is_filtered, is_nested, site)


def start_yielding(*roots: object) -> Yielded:
    statements = active.get()
    return Yielded(statements.watch(roots) if statements else None)


def fresh(result: object) -> object:
    """What a call has just returned, to be iterated over right away."""
    if isinstance(result, Yielded) and result.watch and (statements := active.get()):
        return statements.iteration.of_yielded(result.items, result.watch.check)
    return result


def argument(function: object, items: Generator) -> Iterable[object]:
    """A generator for a function's first argument: ours, if the function cannot tell."""
    statements = active.get()
    if statements and statements.iteration.needs_loop(items) and type(function) is FunctionType:
        return items if only_loops_over_first(function.__code__) else iter(items)
    return iter(items)


def array_function(function: Callable[..., object]) -> Callable[..., object]:
    return arrays.array_function(function) if active.get() else function


def counting(numel: Callable[[], object]) -> Callable[[], object]:
    """That of `torch.Size` insists on plain numbers."""
    sizes = getattr(numel, "__self__", None)
    return functools.partial(math.prod, sizes) if type(sizes) is torch.Size else numel


def comprehension(items: Generator) -> list[object]:
    statements = active.get()
    return statements.iteration.listed(items, items.site) if statements else list(items)


def consume(
    name: str,
    site: Hashable,
    function: Callable[..., object],
    items: Iterable[object],
    /,
    *args: object,
    **options: object,
) -> object:
    """`function(items, ...)`, where the function is spelt `name` and would use the items up."""
    if (statements := active.get()) is None:
        return function(_as_python(items), *args, **options)
    iteration = statements.iteration
    target = getattr(function, "__self__", None)
    is_own = isinstance(target, list) if name == "extend" else is_builtin(function, name)
    is_nested = isinstance(items, Generator) and items.is_nested and name not in ("any", "all")
    if not (is_own and (is_nested or iteration.needs_loop(items))):
        return function(_as_python(items), *args, **options)
    if name in ("any", "all") or not isinstance(items, Generator) or not is_nested:
        listed: Iterable[object] = items
    else:
        listed = iteration.listed(items, site)
        if not is_dynamic(listed):
            return function(listed, *args, **options)
    if name in ("list", "tuple"):
        return iteration.listed(listed, site)
    if name == "extend":
        statements.branches.require_traced(target)
        return function(iteration.listed(listed, site))
    if options or (args and name != "sum"):
        return function(listed, *args, **options)
    return iteration.reduced(name, listed, site, *args)


def _as_python(items: Iterable[object]) -> Iterable[object]:
    if isinstance(items, Generator):
        return iter(items)
    return items.plain() if isinstance(items, Items) else items


def new_list(made: object, site: Hashable) -> object:
    statements = active.get()
    return statements.branches.lists.new_list(made, site) if statements else made


def indexable(whole: object) -> object:
    is_list = type(whole) in (list, tuple, TracedList, *MODULE_LISTS) and not is_dynamic(whole)
    statements = active.get()
    return _Indexable(statements, cast(list[object], whole)) if is_list and statements else whole


class _Indexable:
    """Lets a traced number index a list of fixed length."""

    def __init__(self, statements: Statements, whole: list[object]) -> None:
        self._statements, self._whole = statements, whole

    def __getitem__(self, index: int) -> object:
        if not self._is_traced(index):
            return self._whole[index]
        return self._statements.iteration.pick(self._whole, index)

    def __setitem__(self, index: int, value: object) -> None:
        self._whole[self._plain(index)] = value

    def __delitem__(self, index: int) -> None:
        del self._whole[self._plain(index)]

    def _plain(self, index: int) -> int:
        if not self._is_traced(index):
            return index
        return self._statements.iteration.position_in(len(self._whole), index)

    def _is_traced(self, index: object) -> bool:
        if not isinstance(index, torch.SymInt | Traced):
            return False
        self._statements.check_index(index)
        return True
