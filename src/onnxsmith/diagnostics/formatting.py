"""Short descriptions of values, which never read a tensor's contents."""

from __future__ import annotations

import itertools
import re
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

_Shown = TypeVar("_Shown")


class _Shaped(Protocol):
    dtype: object
    shape: Iterable[object]


class _Module(Protocol):
    def extra_repr(self) -> str: ...


MAX_ITEMS = 10
MAX_DEPTH = 4
MAX_LENGTH = 200

_formatters: dict[type | str, Callable[[Any], str]] = {}
_depth: ContextVar[int] = ContextVar("format_depth", default=0)


def formats(*kinds: type | str) -> Callable[[Callable[[_Shown], str]], Callable[[_Shown], str]]:
    """Register how to show these types and their subclasses. A dotted name needs no import."""

    def register(formatter: Callable[[_Shown], str]) -> Callable[[_Shown], str]:
        _formatters.update(dict.fromkeys(kinds, formatter))
        return formatter

    return register


def format_value(value: object) -> str:
    """`value` on one short line: `f32[2, seq]`, `Linear(...)`, `[0, 1, ... 90 more]`."""
    if (depth := _depth.get()) > MAX_DEPTH:
        return "..."
    found = (
        _formatters.get(kind) or _formatters.get(f"{kind.__module__}.{kind.__qualname__}")
        for kind in type(value).__mro__
    )
    token = _depth.set(depth + 1)
    try:
        return next(filter(None, found))(value)
    except Exception:  # describing a problem must not raise another one
        return f"<{type(value).__name__}>"
    finally:
        _depth.reset(token)


def shorten(text: str, length: int = MAX_LENGTH) -> str:
    """`text` on one line of at most `length` characters."""
    line = " ".join(text[: 4 * length].split())
    return line if len(line) <= length else line[: length - 3] + "..."


def format_tensor_type(dtype: object, shape: Iterable[object]) -> str:
    name = str(dtype).removeprefix("torch.")
    name = re.sub(r"^(b?f)loat|^(u)int|^(i)nt|^(c)omplex", r"\1\2\3\4", name)
    return f"{name}[{', '.join(map(str, shape))}]"


def _join(items: Iterable[str], total: int) -> str:
    shown = ", ".join(itertools.islice(items, MAX_ITEMS))
    return shown if total <= MAX_ITEMS else f"{shown}, ... {total - MAX_ITEMS} more"


@formats(object)
def _by_repr(value: object) -> str:
    is_bare = type(value).__repr__ is object.__repr__  # which shows an address
    return type(value).__name__ if is_bare else shorten(repr(value))


@formats(str, bytes)
def _text(text: str | bytes) -> str:
    return repr(text) if len(text) <= MAX_LENGTH else f"{text[:MAX_LENGTH]!r}..."


@formats(list, tuple, set, frozenset)
def _collection(items: Collection[object]) -> str:
    shown = _join(map(format_value, items), len(items))
    if isinstance(items, list):
        return f"[{shown}]"
    return f"({shown})" if isinstance(items, tuple) else f"{{{shown}}}"


@formats(dict, types.MappingProxyType, "collections.abc.Mapping")
def _mapping(items: Mapping[object, object]) -> str:
    pairs = (f"{format_value(key)}: {format_value(item)}" for key, item in items.items())
    return "{" + _join(pairs, len(items)) + "}"


@formats(types.FunctionType, types.MethodType, types.BuiltinFunctionType, type)
def _function(function: types.FunctionType | type) -> str:
    return str(function.__qualname__)


@formats(BaseException)
def _exception(error: BaseException) -> str:
    return f"{type(error).__name__}: {shorten(str(error))}"


@formats("numpy.ndarray", "torch.Tensor")
def _tensor(tensor: _Shaped) -> str:
    return format_tensor_type(tensor.dtype, tensor.shape)


@formats("torch.nn.parameter.Parameter")
def _parameter(parameter: _Shaped) -> str:
    return f"Parameter({_tensor(parameter)})"


@formats("torch.nn.modules.module.Module")
def _module(module: _Module) -> str:
    return f"{type(module).__name__}({shorten(module.extra_repr())})"


@formats("torch.SymInt", "torch.SymFloat", "torch.SymBool", "torch._ops.OpOverload")
def _symbolic(value: object) -> str:
    return shorten(str(value))
