"""TorchScript's operations on lists and dicts, which hold traced values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import cast

from onnxsmith.exporter.capture.control import runtime
from onnxsmith.exporter.capture.torchscript import numbers
from onnxsmith.exporter.capture.torchscript.numbers import Operation, Truth, every, negated, some
from onnxsmith.exporter.proxies.lists import TracedList, is_dynamic
from onnxsmith.exporter.proxies.numbers import SYMBOLIC, Size
from onnxsmith.exporter.torch_internals import Tensor, torch
from onnxsmith.ir.dims import INT64_MAX

Items = list[object]
Table = dict[object, object]


def length(items: Sequence[object]) -> Size:
    return items.length if isinstance(items, TracedList) else len(items)


def item(items: Sequence[object], index: object) -> object:
    """The index may be symbolic."""
    return cast(Table, runtime.indexable(items))[index]


def equal(first: object, second: object) -> Truth:
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and every(map(equal, first, second))
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return numbers.truth_of(first == second)
    return numbers.truth_of(numbers.arithmetic(first) == numbers.arithmetic(second))


def _position(items: Items, wanted: object) -> int:
    for position, each in enumerate(items):
        if equal(each, wanted):
            return position
    raise torch.jit.Error("the item is not in the list")


def _returning_self(change: Operation) -> Operation:
    def changed(container: object, *args: object) -> object:
        change(container, *args)
        return container

    return changed


def _indexing(change: Operation) -> Operation:
    return lambda items, *args: change(runtime.indexable(items), *args)


def _method(name: str) -> Operation:
    return lambda container, *args: getattr(container, name)(*args)


def _reduced(name: str, items: Items) -> object:
    """By a loop over a list whose length depends on the inputs."""
    statements = runtime.active.get()
    assert statements is not None
    return statements.iteration.reduced(name, items, None)


def _reduction(name: str, of_fixed_list: Callable[[Items], object]) -> Operation:
    return lambda items: _reduced(name, items) if is_dynamic(items) else of_fixed_list(items)


def _extreme(name: str) -> Operation:
    def choose(items: Items, others: Items | None = None) -> object:
        if others is not None:
            return (min if name == "min" else max)(items, others)
        if is_dynamic(items):
            return _reduced(name, items)
        if name == "min" and len(items) > 1:  # the length of `enumerate` is a minimum with this
            items = [x for x in items if type(x) is not int or x != INT64_MAX] or items
        if not items:
            raise torch.jit.Error(f"{name}() is given an empty list")
        return numbers.OPERATIONS[name](*items)

    return choose


def _repeated(first: object, second: object) -> Items:
    items, times = (first, second) if isinstance(first, list) else (second, first)
    return cast(Items, items) * cast(int, numbers.plain(times))


def _broadcast(first: list[Size], second: list[Size]) -> list[Size]:
    shapes = (torch.empty(()).expand(sizes) for sizes in (first, second))
    return list(torch.broadcast_tensors(*shapes)[0].shape)


def _with_defaults(sizes: Items, defaults: Items) -> Items:
    tail = defaults[len(defaults) - len(sizes) :]
    return [default if size is None else size for size, default in zip(sizes, tail)]


LISTS: dict[str, Operation] = {
    **{name: _method(name) for name in ("clear", "extend", "insert", "pop", "reverse")},
    **dict.fromkeys(["list", "copy", "Size"], TracedList.of),
    **dict.fromkeys(["__getitem__", "select"], item),
    "len": length,
    "append": _returning_self(_method("append")),
    "_set_item": _returning_self(_indexing(operator.setitem)),
    "Delete": _indexing(operator.delitem),
    "slice": lambda items, start, stop, step: items[start:stop:step],
    "add": operator.add,
    "add_": operator.iadd,
    "mul": _repeated,
    "mul_": lambda items, times: operator.imul(items, numbers.plain(times)),
    "eq": equal,
    "ne": lambda first, second: negated(equal(first, second)),
    "__contains__": lambda items, wanted: some(equal(x, wanted) for x in items),
    "count": lambda items, wanted: numbers.total(equal(x, wanted) for x in items),
    "index": _position,
    "remove": lambda items, wanted: operator.delitem(items, _position(items, wanted)),
    "sum": _reduction("sum", numbers.total),
    "any": _reduction("any", some),
    "all": _reduction("all", every),
    "min": _extreme("min"),
    "max": _extreme("max"),
    "sort": lambda items, reverse: items.sort(reverse=bool(reverse)),
    "sorted": sorted,
    "dict": lambda pairs: {numbers.plain(key): value for key, value in pairs},
    "_infer_size": _broadcast,
    "list_with_default": _with_defaults,
}


def _looking_up(operation: Operation) -> Operation:
    """A symbolic key is compared with each of the dict's, which are plain."""

    def look_up(table: Table, key: object, *args: object) -> object:
        if isinstance(key, SYMBOLIC):
            key = next((known for known in table if equal(key, known)), "a missing key")
        try:
            return operation(table, key, *args)
        except KeyError as error:
            raise torch.jit.Error(f"KeyError: {error}") from None

    return look_up


def _storing(operation: Operation) -> Operation:
    return lambda table, key, value: operation(table, numbers.plain(key), value)


def _popitem(table: Table) -> tuple[object, object]:
    if not table:
        raise torch.jit.Error("popitem(): the dict is empty")
    key = next(iter(table))  # unlike Python's, it takes the first
    return key, table.pop(key)


DICTS: dict[str, Operation] = {
    **{name: _looking_up(_method(name)) for name in ("get", "pop", "__contains__")},
    **{name: _method(name) for name in ("clear", "update", "copy")},
    "dict": dict,
    "len": len,
    "keys": list,
    "values": lambda table: list(table.values()),
    "items": lambda table: list(table.items()),
    "popitem": _popitem,
    "__getitem__": _looking_up(operator.getitem),
    "_set_item": _storing(operator.setitem),
    "setdefault": _storing(_method("setdefault")),
    "Delete": _looking_up(operator.delitem),
}


def unpacked(items: Sequence[object], count: int) -> tuple[object, ...]:
    if length(items) != count:
        raise torch.jit.Error(f"expected {count} elements in a list")
    return tuple(items[position] for position in range(count))
