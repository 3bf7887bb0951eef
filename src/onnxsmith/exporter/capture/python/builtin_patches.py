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
from collections.abc import Callable, Hashable, Iterable, Sequence, Sized
from contextlib import ExitStack
from types import FrameType
from typing import Any

import numpy as np

from onnxsmith.exporter.capture.python import frames
from onnxsmith.exporter.capture.python.call_graph import codes_in, functions_reached
from onnxsmith.exporter.capture.python.identity import plain_class, tests_in
from onnxsmith.exporter.proxies.arrays import TracedArray
from onnxsmith.exporter.proxies.listener import current_listener
from onnxsmith.exporter.proxies.lists import TracedList
from onnxsmith.exporter.proxies.numbers import (
    PLAIN_EXAMPLES,
    SYMBOLIC,
    Size,
    from_torch,
    math_function,
    to_torch,
)
from onnxsmith.exporter.proxies.tensors import Traced
from onnxsmith.exporter.torch_internals import insist, patched, torch
from onnxsmith.sizes import scalars
from onnxsmith.sizes.evaluation import FUNCTIONS

_NOT_THE_ASKER = (
    *frames.TRACING_PACKAGES,
    "torch.fx.experimental",
    "torch.overrides",
    "torch._tensor",
)


def _is_asker(module: str) -> bool:
    return module != "torch" and not module.startswith(_NOT_THE_ASKER)


def _isinstance(value: object, kinds: Any) -> bool:
    example = np.empty(0) if type(value) is TracedArray else PLAIN_EXAMPLES.get(type(value))
    return isinstance(value, kinds) or (example is not None and isinstance(example, kinds))


def _is_bool(value: object) -> bool:
    return isinstance(value, bool | torch.SymBool)


def _len(value: Sized) -> object:
    if type(value) is TracedList:
        return value.length
    return value.shape[0] if type(value) is Traced and value.ndim else len(value)


def _extreme(
    plain: Callable[..., object], symbolic: Callable[..., object]
) -> Callable[..., object]:
    def choose(*args: Any, **options: object) -> object:
        items = args if len(args) != 1 else tuple(args[0])
        numbers = all(
            isinstance(item, (int, float, torch.SymInt, torch.SymFloat)) for item in items
        )
        if numbers and not options and any(isinstance(item, SYMBOLIC) for item in items):
            return functools.reduce(symbolic, items)
        return plain(items, **options)

    return choose


def range_of(*args: object) -> Sequence[object]:
    """`range`, of numbers that may be symbolic."""
    numbers = [_number(arg) for arg in args]
    if not any(isinstance(number, SYMBOLIC) for number in numbers):
        return range(*numbers)
    start, stop, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    insist(step != 0, "the step of range is not 0")
    count = torch.sym_max(-((start - stop) // step), 0)

    def item(index: Size) -> object:
        return start + index * step

    return current_listener().lists.generated(count, item, lambda: [*map(item, range(count))])


def is_builtin(function: object, name: str) -> bool:
    """Whether it is Python's own of that name, or ours in its place."""
    plain = vars(builtins).get(name)
    return plain is not None and (function is plain or function is _BY_IDENTITY.get(id(plain)))


def _number(value: object) -> Any:
    value = value.item() if type(value) is Traced else value
    return (
        to_torch(scalars.as_dim(from_torch(value))) if isinstance(value, torch.SymBool) else value
    )


class _NumberType(type):
    """Acts as the built-in type `plain`, but converts symbolic numbers with `convert`."""

    plain: type
    convert: Callable[[object], object]

    def __call__(cls, *args: object, **options: object) -> object:
        if len(args) == 1 and isinstance(number := _number(args[0]), SYMBOLIC):
            return cls.convert(number)
        return cls.plain(*args, **options)

    def __instancecheck__(cls, value: object) -> bool:
        return _isinstance(value, cls.plain)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.plain

    def __hash__(cls) -> int:
        return hash(cls.plain)

    @property
    def dtype(cls) -> object:
        """What NumPy asks of a class that is given as a dtype."""
        return np.dtype(cls.plain)


class _TypeType(_NumberType):
    """Acts as `type`, but gives for each number the `int` or `float` that the caller sees."""

    def __call__(cls, *args: Any, **options: object) -> object:
        found = type(*args, **options)
        found = type(PLAIN_EXAMPLES[found]) if found in PLAIN_EXAMPLES else found
        found = torch.Tensor if found is Traced else list if found is TracedList else found
        is_number = found is int or found is float
        return sys._getframe(1).f_globals.get(found.__name__, found) if is_number else found

    def __getitem__(cls, item: object) -> object:
        return type[item]


_TYPE = _TypeType("type", (type,), {"plain": type})


def _math_function(name: str, symbolic: Callable[..., object]) -> Callable[..., object]:
    def function(*args: object) -> object:
        numbers = [_number(arg) for arg in args]
        is_symbolic = any(isinstance(number, SYMBOLIC) for number in numbers)
        return symbolic(*numbers) if is_symbolic else getattr(math, name)(*numbers)

    return function


def _of_formula(name: str) -> Callable[..., float]:
    return lambda *args: to_torch(math_function(name, *map(from_torch, args)))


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


_TORCH_ROUND, _TORCH_TIMES = torch.SymFloat.__round__, torch.SymInt.__rmul__  # type: ignore[attr-defined]
_MOST_DIGITS = 15


def _round_int(number: Size, digits: int | None = None) -> Size:
    """Torch's own ignores `digits`."""
    if digits is None or digits >= 0:
        return number
    unit: int = 10**-digits
    return round(number / unit) * unit


def _round_float(number: float, digits: int | None = None) -> object:
    """Python rounds the exact decimal. Away from a tie, the scaled float rounds the same way."""
    if digits is None or not 0 <= digits <= _MOST_DIGITS:
        return _TORCH_ROUND(number, digits)
    scaled = number * 10.0**digits
    whole = round(scaled)
    is_clear = (abs(scaled - whole) < 0.499) & (abs(scaled) < 2.0**40)
    insist(is_clear, "a number that is rounded to digits is not near a tie")
    return whole / 10.0**digits


def _repeated(count: torch.SymInt, items: object) -> object:
    """`items * count`. A list of one item has that at any length."""
    if type(items) is not list or len(items) != 1:
        return _TORCH_TIMES(count, items)
    (item,), length = items, torch.sym_max(count, 0)
    lists = current_listener().lists
    return lists.generated(length, lambda _: item, lambda: [item] * int(length))


# Those that Python's numbers have, and torch's lack or get wrong.
_NUMBER_METHODS: dict[tuple[type, str], Callable[..., object]] = {
    (torch.SymInt, "__divmod__"): lambda a, b: (a // b, a % b),
    (torch.SymInt, "__rdivmod__"): lambda b, a: (a // b, a % b),
    (torch.SymInt, "__invert__"): lambda a: -a - 1,
    (torch.SymInt, "__round__"): _round_int,
    (torch.SymInt, "__rmul__"): _repeated,
    (torch.SymFloat, "__round__"): _round_float,
    (torch.SymFloat, "rint"): lambda a: torch.sym_float(round(a)),  # which np.round looks for
    (torch.SymBool, "__neg__"): lambda a: a * -1,
    (torch.SymBool, "__xor__"): lambda a, b: a * 1 != b * 1 if _is_bool(b) else NotImplemented,
    (torch.SymBool, "__rxor__"): lambda b, a: a * 1 != b * 1 if _is_bool(a) else NotImplemented,
}
_HARMLESS = {
    "isinstance": _isinstance,
    "len": _len,
    "min": _extreme(min, torch.sym_min),
    "max": _extreme(max, torch.sym_max),
}
_ON_DEMAND: dict[Hashable, object] = {
    int: _NumberType("int", (int,), {"plain": int, "convert": staticmethod(torch.sym_int)}),
    float: _NumberType(
        "float", (float,), {"plain": float, "convert": staticmethod(torch.sym_float)}
    ),
    range: range_of,
    math: types.SimpleNamespace(**vars(math) | _MATH),
    **{getattr(math, name): function for name, function in _MATH.items()},
    **{getattr(builtins, name): _HARMLESS[name] for name in ("len", "min", "max")},
}
_BY_IDENTITY = {id(plain): replacement for plain, replacement in _ON_DEMAND.items()}


class BuiltinPatches(ExitStack):
    """Removes each replacement on exit."""

    def __init__(self) -> None:
        super().__init__()
        self._prepared: set[object] = set()
        self._reached: set[object] = set()
        self.codes: set[types.CodeType] = set()  # of the model, as far as it is known
        self.tests_identity = False
        self._shows_plain_classes = False
        # NumPy's functions look for methods of these names on objects that are not its own.
        for kind, name in itertools.product(SYMBOLIC[:2], ("sqrt", "exp", "log", "log2", "log10")):
            self.enter_context(patched(kind, name, _MATH[name]))
        for kind in SYMBOLIC:
            self.enter_context(patched(kind, "__format__", lambda n, spec: n.node.formatted(spec)))
        for (kind, name), method in _NUMBER_METHODS.items():
            self.enter_context(patched(kind, name, method))
        self._shadow(np.isscalar.__globals__, "isinstance", _isinstance)

    def prepare(self, source: object) -> None:
        """Put the harmless replacements around what a function, or a module class, may call."""
        if source not in self._prepared:
            self._prepared.add(source)
            for function, _ in functions_reached(source, self._reached):
                self._prepare_code(function.__code__, function.__globals__)

    def prepare_running(self, frame: types.FrameType) -> bool:
        """The same for running code. Returns whether it may already hold one of Python's own."""
        before = len(frame.f_globals)
        self._prepare_code(frame.f_code, frame.f_globals)
        return len(frame.f_globals) > before

    def prepare_functions(self, values: Iterable[object]) -> None:
        for value in values:
            if isinstance(value, types.FunctionType | types.MethodType):
                self.prepare(getattr(value, "__func__", value))
                if hasattr(value, "dispatch"):  # `functools.singledispatch`
                    self._show_plain_classes()

    def _prepare_code(self, outer: types.CodeType, namespace: dict[str, object]) -> None:
        for code in codes_in(outer):
            self.codes.add(code)
            for name in _HARMLESS:
                if name in code.co_names and name not in namespace:
                    self._shadow(namespace, name, _HARMLESS[name])
            tests = tests_in(code)
            self.tests_identity |= tests.identity
            if tests.calls_type and "type" not in namespace:
                self._shadow(namespace, "type", _TYPE)
            if tests.classes:
                self._show_plain_classes()

    def _show_plain_classes(self) -> None:
        """Only on demand, as it slows down each use of a symbolic number."""
        if not self._shows_plain_classes:
            self._shows_plain_classes = True
            for kind in SYMBOLIC:
                self.enter_context(patched(kind, "__getattribute__", plain_class))

    def patch_asker(self, frame: FrameType, *, for_number: bool) -> bool:
        """Replace the built-ins that the asking code names. Returns whether any is new."""
        frame = next(each for each in frames.outwards(frame) if _is_asker(frames.module_of(each)))
        namespace, found = frame.f_globals, False
        for name in frame.f_code.co_names:
            replacement = _BY_IDENTITY.get(id(namespace.get(name, vars(builtins).get(name))))
            if replacement is not None and (for_number or name in ("min", "max")):
                self._shadow(namespace, name, replacement)
                if isinstance(replacement, _NumberType) and "type" not in namespace:
                    self._shadow(namespace, "type", _TYPE)
                found = True
        return found

    def _shadow(self, namespace: dict[str, object], name: str, replacement: object) -> None:
        if name in namespace:
            self.callback(namespace.__setitem__, name, namespace[name])
        else:
            self.callback(namespace.pop, name, None)
        namespace[name] = replacement
