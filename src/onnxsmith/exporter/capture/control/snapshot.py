"""The Python state that a call can reach, so that it can be compared and put back."""

from __future__ import annotations

import functools
import operator
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from onnxsmith.exporter.capture.control.python_state import Holder, holders_in
from onnxsmith.exporter.capture.reach import closed_over
from onnxsmith.exporter.capture.symbolic import SYMBOLIC, from_torch, to_torch
from onnxsmith.exporter.torch_internals import FORWARD_HOOKS, MODULE_BOOKKEEPING, torch

_PLAIN = {type(None), bool, float, str, bytes, complex, torch.dtype, torch.device, slice, range}
_MUTABLE = (dict, list, set, deque)
_NUMBERS = dict(zip((int, float, bool, *SYMBOLIC), (int, float, bool) * 2))


class Snapshot:
    """The contents of each container that can be reached from `roots`."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._saved: dict[int, tuple[Any, list[Any]]] = {}
        self._seen: dict[int, Any] = {}
        self.watched: set[int] = set()  # containers that count as changed in any case
        self.is_whole = True  # an iterator cannot be put back
        pending = list(roots)
        while pending:
            item = pending.pop()
            if type(item) in _PLAIN or type(item) is int or id(item) in self._seen:
                continue
            self._seen[id(item)] = item
            if isinstance(item, (*_MUTABLE, Holder)):
                self._saved[id(item)] = item, _contents(item)
            elif not isinstance(item, torch.Tensor):
                self.is_whole &= not hasattr(type(item), "__next__")
                pending += holders_in(item)
            if isinstance(item, torch.nn.Module):
                state = self._seen[id(vars(item))] = vars(item)
                # A model may add hooks on its first call, and set a flag to say that it has.
                for held in (state, *(state[key] for key in FORWARD_HOOKS if key in state)):
                    self._saved[id(held)] = held, _contents(held)
                pending += [value for key, value in state.items() if key not in MODULE_BOOKKEEPING]
            else:
                pending += _parts(item)

    def undo(self) -> list[tuple[Any, list[Any]]]:
        """Put everything back. Returns the containers that had changed, with what they held."""
        changes = []
        for container, old in self._saved.values():
            new = _contents(container)
            if len(new) != len(old) or not all(map(operator.is_, new, old)):
                changes.append((container, new))
                refill(container, old)
            elif id(container) in self.watched:
                changes.append((container, new))
        return changes

    def describe(self, roots: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """What is new among `roots` and their parts: its structure, tensors and numbers."""
        structure: list[Any] = []
        tensors, numbers, pending = [], [], roots[::-1]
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
            elif id(item) in self._seen and not isinstance(item, tuple):
                structure.append(id(item))
            elif id(item) in visited and not isinstance(item, tuple):
                structure.append(("again", visited[id(item)]))
            else:
                visited[id(item)] = len(structure)
                parts = _parts(item)
                structure.append(
                    (
                        type(item),
                        len(parts) if parts or isinstance(item, (tuple, *_MUTABLE)) else id(item),
                    )
                )
                pending += parts[::-1]
        return structure, tensors, numbers

    def renumber(self, roots: list[Any], numbers: list[Any]) -> list[Any]:
        """Put other numbers in the places of those that `describe` lists."""
        following: Iterator[Any] = iter(numbers)
        visited = set()

        def visit(item: Any) -> Any:
            if type(item) in _NUMBERS:
                return to_torch(next(following))
            if isinstance(item, tuple):
                parts = [visit(part) for part in item]
                return getattr(item, "_make", type(item))(parts)
            if id(item) not in self._seen and id(item) not in visited:
                visited.add(id(item))
                parts = [visit(part) for part in _parts(item)]
                if isinstance(item, _MUTABLE):
                    refill(item, parts)
            return item

        return [visit(root) for root in roots]


def refill(container: Any, contents: list[Any]) -> None:
    if isinstance(container, Holder):
        container.refill(contents)
        return
    container.clear()
    if isinstance(container, dict):
        half = len(contents) // 2
        for key, value in zip(contents[:half], contents[half:]):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def _contents(container: Any) -> list[Any]:
    if isinstance(container, Holder):
        return container.contents()
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _parts(item: Any) -> list[Any]:
    if isinstance(item, (tuple, *_MUTABLE, Holder)):
        return _contents(item)
    if isinstance(item, types.FunctionType):  # a closure's lists are state too
        return [vars(item), *closed_over(item)]
    if isinstance(item, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
        return [item.__self__]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    # Other threads may be using the standard library's objects, such as loggers and queues.
    foreign = str(type(item).__module__).partition(".")[0] in sys.stdlib_module_names
    if isinstance(item, torch.Tensor | type) or (
        foreign and type(item) is not types.SimpleNamespace
    ):
        return []
    return [state] if type(state := getattr(item, "__dict__", None)) is dict else []
