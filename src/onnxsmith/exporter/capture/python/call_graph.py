"""The Python functions that a model's code names, and so may call."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Iterator
from types import FunctionType

from onnxsmith.language.scopes import BLOCK_NAMES

_EMPTY_CELL = types.CellType()
CACHE = type(functools.cache(print))
# pytest rewrites each `assert` to call it, and its state leads to the whole process.
_TOOLS = ("torch", "onnxsmith", "numpy", "sympy", "mpmath", "_pytest")
_NOT_MODELS = {*_TOOLS, *sys.stdlib_module_names} - {"__main__"}


def is_model_code(module_name: object) -> bool:
    return str(module_name).partition(".")[0] not in _NOT_MODELS


def functions_reached(
    source: object, seen: set[object], wanted: Callable[[object], bool] = is_model_code
) -> Iterator[tuple[types.FunctionType, frozenset[str]]]:
    """Each with the names that it uses, from a function or from the forward of a class on.

    `seen` gathers what has been visited, and only modules whose name is `wanted` are entered.
    """
    pending: list[tuple[object, type | None]] = [(source, None)]
    if isinstance(source, type):
        pending = [(getattr(source, "forward", None), source)]
    while pending:
        item, owner = pending.pop()
        if isinstance(item, types.MethodType):
            pending.append((item.__func__, type(item.__self__)))
        elif isinstance(item, staticmethod | classmethod):
            pending.append((item.__func__, owner))
        elif type(item) is CACHE:
            pending.append((item.__wrapped__, owner))
        elif isinstance(item, functools.partial):
            pending.append((item.func, owner))
        elif type(item) is types.FunctionType and (item, owner) not in seen:
            seen.add((item, owner))
            pending.append((vars(item).get("__wrapped__"), owner))
            if wanted(item.__globals__.get("__name__")):
                yield item, (names := names_in(item.__code__))
                pending += _named(item, owner, names, wanted)


def _named(
    function: FunctionType,
    owner: type | None,
    names: frozenset[str],
    wanted: Callable[[object], bool],
) -> Iterator[tuple[object, type | None]]:
    namespace = function.__globals__
    values = [*(namespace[name] for name in names & namespace.keys()), *closed_over(function)]
    for value in (owner, *values):
        if isinstance(value, type):
            members = names if value is owner else names | {"__init__"}
            for base in value.__mro__:
                if wanted(base.__module__):
                    yield from ((vars(base)[n], value) for n in vars(base).keys() & members)
        elif type(value) is types.ModuleType:
            if wanted(value.__name__):
                yield from ((vars(value)[name], None) for name in names & vars(value).keys())
        else:
            yield value, None


def named_by_frame(frame: types.FrameType) -> list[object]:
    """The globals and functions that running code names, through its variables' attributes too."""
    code = frame.f_code
    names = names_in(code) | {code.co_name}  # its own name may be that of a cache around it
    found = [frame.f_globals[name] for name in names & frame.f_globals.keys()]
    layer = [*(x for name, x in frame.f_locals.items() if name not in BLOCK_NAMES), *found]
    for _ in range(3):
        found += filter(_is_routine, layer)
        owners = [value for value in layer if is_model_code(_home_of(value))]
        classes = [each for value in owners for each in (value, *type(value).__mro__[:-1])]
        states = [getattr(each, "__dict__", {}) for each in classes]
        layer = [state[name] for state in states for name in state.keys() & names]
    return found


def _is_routine(value: object) -> bool:
    return type(value) in (types.FunctionType, types.MethodType, CACHE)


def _home_of(value: object) -> str:
    if type(value) is types.ModuleType:
        return value.__name__
    return (value if type(value) is type else type(value)).__module__


def closed_over(function: types.FunctionType) -> list[object]:
    cells = function.__closure__ or ()
    return [cell.cell_contents for cell in cells if cell != _EMPTY_CELL]


@functools.lru_cache(4096)
def codes_in(code: types.CodeType) -> tuple[types.CodeType, ...]:
    """The code, and that of the functions and comprehensions in it."""
    inner = (item for item in code.co_consts if type(item) is types.CodeType)
    return code, *(each for item in inner for each in codes_in(item))


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> frozenset[str]:
    return frozenset(name for each in codes_in(code) for name in each.co_names)
