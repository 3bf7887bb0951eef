"""Versions of `int`, `len`, `min`, `math.sqrt` and their kin that keep sizes symbolic.

Python's own insist on plain numbers. While tracing, ours shadow them in the globals of the modules
that need it. `int`, `float`, `range` and `math` are shadowed only once they freeze a size.
"""

from __future__ import annotations

import builtins
import functools
import itertools
import math
import sys
import types
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from onnxsmith.exporter.capture.reach import functions_reached
from onnxsmith.exporter.capture.symbolic import PLAIN_TWINS, SYMBOLIC, from_torch, to_torch
from onnxsmith.exporter.capture.tensors import Traced
from onnxsmith.exporter.torch_internals import patched, torch
from onnxsmith.sizes import scalars
from onnxsmith.sizes.evaluation import FUNCTIONS
from onnxsmith.sizes.formulas import formula

_NOT_THE_ASKER = (
    "onnxsmith.exporter.capture",
    "torch.fx.experimental",
    "torch.overrides",
    "torch._tensor",
)


def _isinstance(value: Any, kinds: Any) -> bool:
    twin = PLAIN_TWINS.get(type(value))
    return isinstance(value, kinds) or (twin is not None and isinstance(twin, kinds))


def _len(value: Any) -> Any:
    return value.shape[0] if type(value) is Traced and value.ndim else len(value)


def _extreme(plain: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    def choose(*args: Any, **options: Any) -> Any:
        items = args if len(args) != 1 else tuple(args[0])
        numbers = all(
            isinstance(item, (int, float, torch.SymInt, torch.SymFloat)) for item in items
        )
        if numbers and not options and any(isinstance(item, SYMBOLIC) for item in items):
            return functools.reduce(symbolic, items)
        return plain(items, **options)

    return choose


def _range(*args: Any) -> Any:
    """Only the number of steps need be plain, as in `range(0, n, n)`."""
    numbers = [_number(arg) for arg in args]
    if not any(isinstance(number, SYMBOLIC) for number in numbers):
        return range(*numbers)
    start, stop, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    return [start + index * step for index in range(-((start - stop) // step))]


def _number(value: Any) -> Any:
    value = value.item() if type(value) is Traced else value
    return (
        to_torch(scalars.as_dim(from_torch(value))) if isinstance(value, torch.SymBool) else value
    )


class _NumberType(type):
    """Acts as the built-in type `plain`, but converts symbolic numbers with `convert`."""

    plain: type
    convert: Callable[[Any], Any]

    def __call__(cls, *args: Any, **options: Any) -> Any:
        if len(args) == 1 and isinstance(number := _number(args[0]), SYMBOLIC):
            return cls.convert(number)
        return cls.plain(*args, **options)

    def __instancecheck__(cls, value: Any) -> bool:
        return _isinstance(value, cls.plain)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.plain

    def __hash__(cls) -> int:
        return hash(cls.plain)

    @property
    def dtype(cls) -> Any:
        """What NumPy asks of a class that is given as a dtype."""
        return np.dtype(cls.plain)


class _TypeType(_NumberType):
    """Acts as `type`, but gives for each number the `int` or `float` that the caller sees."""

    def __call__(cls, *args: Any, **options: Any) -> Any:
        found = type(*args, **options)
        found = type(PLAIN_TWINS[found]) if found in PLAIN_TWINS else found
        is_number = found is int or found is float
        return sys._getframe(1).f_globals.get(found.__name__, found) if is_number else found

    def __getitem__(cls, item: Any) -> Any:
        return type[item]


_TYPE = _TypeType("type", (type,), {"plain": type})


def _math_function(name: str, symbolic: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any) -> Any:
        numbers = [_number(arg) for arg in args]
        return (symbolic if any(isinstance(n, SYMBOLIC) for n in numbers) else getattr(math, name))(
            *numbers
        )

    return function


def _of_formula(name: str) -> Callable[..., Any]:
    return lambda *args: to_torch(formula(name, *map(from_torch, args)))


_log = _of_formula("log")
_MATH = {
    name: _math_function(name, symbolic)
    for name, symbolic in {
        **{name: _of_formula(name) for name in FUNCTIONS if hasattr(math, name)},
        **{name: getattr(math, name) for name in ("floor", "ceil", "trunc")},
        "log": lambda x, base=None: _log(x) if base is None else _log(x) / _log(base),
        "isqrt": lambda x: math.floor(_of_formula("sqrt")(x)),
    }.items()
}
_HARMLESS = {
    "isinstance": _isinstance,
    "len": _len,
    "min": _extreme(min, torch.sym_min),
    "max": _extreme(max, torch.sym_max),
}
_ON_DEMAND: dict[Any, Any] = {
    int: _NumberType("int", (int,), {"plain": int, "convert": staticmethod(torch.sym_int)}),
    float: _NumberType(
        "float", (float,), {"plain": float, "convert": staticmethod(torch.sym_float)}
    ),
    range: _range,
    math: types.SimpleNamespace(**vars(math) | _MATH),
    **{getattr(math, name): function for name, function in _MATH.items()},
    **{getattr(builtins, name): _HARMLESS[name] for name in ("len", "min", "max")},
}
_BY_IDENTITY = {id(plain): shim for plain, shim in _ON_DEMAND.items()}


class Shims(ExitStack):
    """Removes each shim on exit."""

    def __init__(self) -> None:
        super().__init__()
        self._prepared: set[type] = set()
        self._reached: set[Any] = set()
        # NumPy's functions look for methods of these names on objects that are not its own.
        for kind, name in itertools.product(SYMBOLIC[:2], ("sqrt", "exp", "log", "log2", "log10")):
            self.enter_context(patched(kind, name, _MATH[name]))

    def prepare(self, source: Any) -> None:
        """Put the harmless shims around what a function, or a module class, may call."""
        if source not in self._prepared:
            self._prepared.add(source)
            for function, names in functions_reached(source, self._reached):
                namespace = function.__globals__
                for name in (_HARMLESS.keys() & names) - namespace.keys():
                    self._shadow(namespace, name, _HARMLESS[name])
                if "type" in names and "type" not in namespace and names & {"int", "float"}:
                    self._shadow(namespace, "type", _TYPE)

    def repair(self, frame: Any, *, for_number: bool) -> bool:
        """Shim what the code that asked a question names. Returns whether that is anything new."""
        while (name := frame.f_globals.get("__name__", "")) == "torch" or name.startswith(
            _NOT_THE_ASKER
        ):
            frame = frame.f_back
        namespace, found = frame.f_globals, False
        for name in frame.f_code.co_names:
            shim = _BY_IDENTITY.get(id(namespace.get(name, vars(builtins).get(name))))
            if shim is not None and (for_number or name in ("min", "max")):
                self._shadow(namespace, name, shim)
                if isinstance(shim, _NumberType) and "type" not in namespace:
                    self._shadow(namespace, "type", _TYPE)
                found = True
        return found

    def _shadow(self, namespace: dict[str, Any], name: str, shim: Any) -> None:
        if name in namespace:
            self.callback(namespace.__setitem__, name, namespace[name])
        else:
            self.callback(namespace.pop, name, None)
        namespace[name] = shim
