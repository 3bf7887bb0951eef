"""The Python state that a call can reach, so that it can be compared and put back."""

from __future__ import annotations

import operator
import sys
import types
from collections import deque
from collections.abc import Iterable
from typing import Any

from onnxsmith.exporter.capture.symbolic import SYMBOLIC, from_torch
from onnxsmith.exporter.torch_internals import FORWARD_HOOKS, MODULE_BOOKKEEPING, torch

_PLAIN = {type(None), bool, float, str, bytes, complex, torch.dtype, torch.device, slice, range}
_MUTABLE = (dict, list, set, deque)


class Snapshot:
    """The contents of each container that can be reached from `roots`."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._saved: dict[int, tuple[Any, list[Any]]] = {}
        self._seen: dict[int, Any] = {}
        pending = list(roots)
        while pending:
            item = pending.pop()
            if type(item) in _PLAIN or type(item) is int or id(item) in self._seen:
                continue
            self._seen[id(item)] = item
            if isinstance(item, _MUTABLE):
                self._saved[id(item)] = item, _contents(item)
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
            elif type(item) in (int, bool, float) or isinstance(item, SYMBOLIC):
                structure.append(int)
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


def refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        half = len(contents) // 2
        for key, value in zip(contents[:half], contents[half:]):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _parts(item: Any) -> list[Any]:
    if isinstance(item, (tuple, *_MUTABLE)):
        return _contents(item)
    if isinstance(item, types.FunctionType):  # a closure's lists are state too
        return [
            vars(item),
            *(cell.cell_contents for cell in item.__closure__ or () if cell != types.CellType()),
        ]
    if isinstance(item, types.MethodType):
        return [item.__self__]
    # Other threads may be using the standard library's objects, such as loggers and queues.
    foreign = str(type(item).__module__).partition(".")[0] in sys.stdlib_module_names
    if isinstance(item, torch.Tensor | type) or (
        foreign and type(item) is not types.SimpleNamespace
    ):
        return []
    return [state] if type(state := getattr(item, "__dict__", None)) is dict else []
