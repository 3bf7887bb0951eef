"""Leading Python's calls of TorchScript, and its use of their attributes, to the interpreter."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING

from onnxsmith.exporter.capture.torchscript.state import active_mirror
from onnxsmith.exporter.capture.tracer import Tracer
from onnxsmith.exporter.torch_internals import patched, script_attributes, torch

if TYPE_CHECKING:
    from onnxsmith.exporter.capture.torchscript.interpreter import Interpreter, Script
    from onnxsmith.exporter.capture.torchscript.objects import Mirror


@contextmanager
def interpreting(tracer: Tracer) -> Iterator[None]:
    @functools.cache
    def interpreter() -> Interpreter:
        """Most models hold no TorchScript, and never need it."""
        from onnxsmith.exporter.capture.torchscript.interpreter import Interpreter

        return Interpreter(tracer)

    def mirror() -> Mirror:
        return interpreter().mirror

    def replacing(
        owner: type, name: str, ours: Callable[..., object], applies: Callable[..., bool]
    ) -> AbstractContextManager[None]:
        plain = getattr(owner, name)

        def method(*args: object, **kwargs: object) -> object:
            is_ours = active_mirror.get() is mirror and applies(*args)  # or it is another thread
            return (ours if is_ours else plain)(*args, **kwargs)

        return patched(owner, name, method)

    def is_scripted(script: Script, *args: object) -> bool:
        """The methods of classes that are written in C++ have no graph."""
        return isinstance(script, torch.ScriptFunction) or "torch.classes." not in str(
            script.schema.arguments[0].type
        )

    def call(script: Script, /, *args: object, **kwargs: object) -> object:
        return interpreter().call(script, args, kwargs)

    def is_attribute(owner: object, name: str, *value: object) -> bool:
        return isinstance(owner, torch.ScriptModule) and name in mirror().module(owner).attributes

    def read(owner: torch.ScriptModule, name: str) -> object:
        return mirror().outward(mirror().module(owner).attributes[name])

    def write(owner: torch.ScriptModule, name: str, value: object) -> None:
        tracer.branches.watch([module := mirror().module(owner)])
        module.attributes[name] = mirror().inward(value, script_attributes(owner)[name])

    with ExitStack() as stack:
        stack.callback(active_mirror.reset, active_mirror.set(mirror))
        for kind in (torch.ScriptMethod, torch.ScriptFunction):
            stack.enter_context(replacing(kind, "__call__", call, is_scripted))
        for name, ours in (("getattr", read), ("setattr", write)):
            for spelling in (name, f"__{name}__"):
                stack.enter_context(replacing(torch.ScriptObject, spelling, ours, is_attribute))
        yield
