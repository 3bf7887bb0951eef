"""Random numbers for the model's thread, which leave the process's own streams as they are."""

from __future__ import annotations

import functools
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import numpy as np

from onnxsmith.diagnostics import Location
from onnxsmith.exporter.capture.python import frames
from onnxsmith.exporter.torch_internals import DispatchMode, OpOverload, patched, schema_of, torch
from onnxsmith.exporter.trace.entries import draws

_FRACTIONS = {"random", "rand", "random_sample", "uniform"}
_MOST_FORCED = 1000  # a loop that draws until it succeeds must still end


class PythonDraws:
    """Stands in for the global generators of `random` and `numpy.random`.

    With a `fraction`, each uniform draw lies that far through its range, which takes rare sides.
    """

    def __init__(self, seed: int = 0, fraction: float | None = None) -> None:
        self._seed, self._fraction = seed, fraction
        self._generators: dict[type, object] = {}
        self._count = 0
        self.location: Location | None = None  # of the model's first draw

    @contextmanager
    def installed(self) -> Iterator[None]:
        thread = threading.get_ident()

        def function(kind: type, name: str, shared: Callable[..., object]) -> Callable[..., object]:
            def draw(*args: object, **options: object) -> object:
                caller = sys._getframe(1)
                if threading.get_ident() != thread or not frames.is_models(caller):
                    return shared(*args, **options)
                self.location = self.location or Location(
                    caller.f_code.co_filename, caller.f_lineno
                )
                return self._draw(kind, name, args, options)

            return draw

        with ExitStack() as stack:
            for module, kind in ((random, random.Random), (np.random, np.random.RandomState)):
                shared = {name: getattr(module, name) for name in _functions_of(module, kind)}
                stack.callback(vars(module).update, shared)
                vars(module).update({name: function(kind, name, f) for name, f in shared.items()})
            yield

    @contextmanager
    def forcing(self, generators: list[random.Random]) -> Iterator[None]:
        """Make generators that the model holds follow `fraction` too."""
        with ExitStack() as stack:
            for generator in generators if self._fraction is not None else ():
                draw = functools.partial(self._draw, random.Random, "random", (), {})
                stack.enter_context(patched(generator, "random", draw))
            yield

    def _draw(self, kind: type, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if kind not in self._generators:
            self._generators[kind] = kind(self._seed)
        value = getattr(self._generators[kind], name)(*args, **options)
        if name in ("seed", "setstate", "set_state"):  # the model has fixed its numbers
            self._fraction = None
        self._count += 1
        if self._fraction is None or name not in _FRACTIONS or self._count > _MOST_FORCED:
            return value
        bounds = args[:2] if name == "uniform" and len(args) > 1 else (0, 1)
        low, high = options.get("low", bounds[0]), options.get("high", bounds[1])
        return value * 0 + low + (high - low) * self._fraction


@functools.cache
def _functions_of(module: ModuleType, kind: type) -> list[str]:
    return [name for name in module.__all__ if hasattr(kind, name)]


class TorchDraws(DispatchMode):
    """Gives torch's random operators a generator of their own."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(
        self,
        operator: OpOverload,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if not isinstance(operator, OpOverload):  # a branch or a loop, whose body may draw
            return self.call_higher_order(operator, args, kwargs)
        if not draws(operator, args, kwargs):
            return operator(*args, **kwargs)
        places = [kwargs.get("device"), *(x.device for x in args if isinstance(x, torch.Tensor))]
        is_on_cpu = all(place is None or place.type == "cpu" for place in places)
        if is_on_cpu and (seeded := _with_generator(operator)):
            return seeded(*args, **kwargs | {"generator": self._generator})
        with self:
            if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        with torch.random.fork_rng(devices):  # the last resort, for this one call
            return operator(*args, **kwargs)


@functools.cache
def _with_generator(operator: OpOverload) -> OpOverload | None:
    """The overload that takes the same arguments, and a generator by keyword."""

    def others(overload: OpOverload) -> list[tuple[str, str]]:
        return [(a.name, a.type) for a in schema_of(overload).arguments if a.name != "generator"]

    family = operator.overloadpacket
    for overload in (getattr(family, name) for name in family.overloads()):
        takes = any(a.name == "generator" and a.keyword_only for a in schema_of(overload).arguments)
        if takes and others(overload) == others(operator):
            return overload
    return None
