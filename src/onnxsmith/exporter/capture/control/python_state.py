"""Python state that lies in no container: globals, closure cells, slots, classes and arrays."""

from __future__ import annotations

import functools
import pickle
import random
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from onnxsmith.exporter.capture.python.call_graph import codes_in, functions_reached, is_model_code
from onnxsmith.exporter.capture.python.frames import names_at

_ABSENT = object()
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_LARGEST_ARRAY = 1 << 16  # in bytes; a larger one is taken for data, which forward only reads
# `state_in` for the types whose state lies outside Python.
NATIVE_STATE: dict[type, Callable[..., list[object]]] = {}


class Attributes:
    """Some attributes of an object, to be read and put back as the contents of a container."""

    def __init__(self, target: Any, names: Iterable[str]) -> None:
        self._target, self.names = target, sorted(names)

    def contents(self) -> list[object]:
        return list(map(self._get, self.names))

    def refill(self, contents: list[object]) -> None:
        for name, value in zip(self.names, contents):
            if value is not self._get(name):
                self._set(name, value)

    def _get(self, name: str) -> object:
        try:
            return getattr(self._target, name)
        except (AttributeError, ValueError):  # an empty slot or cell
            return _ABSENT

    def _set(self, name: str, value: object) -> None:
        if value is _ABSENT:
            delattr(self._target, name)
        else:
            setattr(self._target, name, value)


class _Cell(Attributes):
    def contents(self) -> list[object]:
        try:
            return [self._target.cell_contents]
        except ValueError:
            return [_ABSENT]


class _Globals(Attributes):
    def contents(self) -> list[object]:
        return [self._target.get(name, _ABSENT) for name in self.names]

    def _get(self, name: str) -> object:
        return self._target.get(name, _ABSENT)

    def _set(self, name: str, value: object) -> None:
        if value is _ABSENT:
            del self._target[name]
        else:
            self._target[name] = value


class _Elements(Attributes):
    _last = b""

    def _get(self, name: str) -> object:
        if (now := self._target.tobytes()) != self._last:  # equal contents must be one object
            self._last = now
        return self._last

    def _set(self, name: str, value: object) -> None:
        assert isinstance(value, bytes)
        self._target.flat = np.frombuffer(value, self._target.dtype)
        self._last = value


class GeneratorState(Attributes):
    _last = b""

    def _get(self, name: str) -> object:
        target = self._target
        if isinstance(target, np.random.Generator):
            state: object = target.bit_generator.state
        else:
            state = target.getstate() if isinstance(target, random.Random) else target.get_state()
        if (now := pickle.dumps(state)) != self._last:
            self._last = now
        return self._last

    def _set(self, name: str, value: object) -> None:
        assert isinstance(value, bytes)
        target, state = self._target, pickle.loads(value)
        self._last = value
        if isinstance(target, np.random.Generator):
            target.bit_generator.state = state
        elif isinstance(target, random.Random):
            target.setstate(state)
        else:
            target.set_state(state)


def state_in(item: object, followed: set[object]) -> list[object]:
    """What can change in an object besides its `__dict__`, and what its code names.

    `followed` gathers the functions whose code has been read.
    """
    kind = type(item)
    if kind in NATIVE_STATE:
        return NATIVE_STATE[kind](item, followed)
    if type(item) is types.FunctionType:
        cells = [_Cell(cell, ["cell_contents"]) for cell in item.__closure__ or ()]
        if not is_model_code(item.__globals__.get("__name__")):
            return []
        return [*cells, item.__defaults__, item.__kwdefaults__, *_named_by(item, followed)]
    if isinstance(item, _GENERATORS) and not isinstance(item, random.SystemRandom):
        return [GeneratorState(item, ["generator state"])]
    if type(item) is np.ndarray:
        is_state = item.flags.writeable and item.nbytes <= _LARGEST_ARRAY
        return [_Elements(item, ["flat"])] if is_state and item.dtype.kind in "biufc" else []
    if isinstance(item, type):
        if not is_model_code(item.__module__):
            return []
        data = (n for n, x in vars(item).items() if n[:2] != "__" and not hasattr(x, "__get__"))
        return [Attributes(item, data), *item.__bases__, *_named_by(item, followed)]
    if not is_model_code(kind.__module__):
        return []
    if not hasattr(kind, "__slots__"):
        return [kind]
    members = {name: x for base in reversed(kind.__mro__) for name, x in vars(base).items()}
    slots = (name for name, x in members.items() if type(x) is types.MemberDescriptorType)
    return [kind, Attributes(item, slots)]


def _named_by(source: object, followed: set[object]) -> list[object]:
    found: list[object] = []
    for function, names in functions_reached(source, followed):
        namespace = function.__globals__
        found.append(function)
        if assigned := _assigned_globals(function.__code__):
            found.append(_Globals(namespace, assigned))
        for value in (namespace[name] for name in sorted(names & namespace.keys())):
            if type(value) is not types.ModuleType:
                found.append(value)
            elif is_model_code(value.__name__):
                found.append(_Globals(vars(value), names & vars(value).keys()))
    return found


@functools.lru_cache(4096)
def _assigned_globals(code: types.CodeType) -> set[str]:
    return {name for each in codes_in(code) for name in names_at(each, "STORE_GLOBAL")}
