"""`@script`, and the function that it gives."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, overload

import onnx

from onnxsmith import ir
from onnxsmith.diagnostics import ScriptError
from onnxsmith.ir.backend import active_backend
from onnxsmith.language import calls, models
from onnxsmith.language.definition import ScriptDefinition
from onnxsmith.language.runtime import rewritten
from onnxsmith.language.tracer import Build, Tracer
from onnxsmith.ops import GraphBuilder, Opset
from onnxsmith.ops.runtime.eager import Eager


class OnnxFunction(ScriptDefinition):
    """A Python function that is an ONNX function too.

    Called with arrays, it runs eagerly. Called while a graph is built, it adds to that graph.
    """

    op_schema = None  # only ONNX's own operators have one

    def __call__(self, /, *args: object, **keywords: object) -> Any:
        arguments = self.signature.python.bind(*args, **keywords)
        arguments.apply_defaults()
        backend = active_backend.get()
        if backend is None or isinstance(backend, Eager):
            return calls.run_eagerly(self, arguments, nested=backend is not None)
        if isinstance(backend, Tracer):
            return calls.call_in_graph(self, backend, arguments)
        if not isinstance(backend, GraphBuilder):
            return self.function(*args, **keywords)
        origin = backend.origin
        try:
            with Tracer(backend, Build(rewritten)) as tracer:
                return tracer.unwrap(calls.run_inline(self, tracer, arguments))
        finally:
            backend.origin = origin

    def to_function_proto(self) -> onnx.FunctionProto:
        imports = {"": self.options.get("opset_version") or models.opset_of(self)}
        return ir.to_proto(calls.build_function(self, imports, Build(rewritten, functions={})))

    def to_model(self, **options: Any) -> ir.Model:
        """The function as a model, with those that it calls. See `to_model_proto` for options."""
        defaults = self.options
        if "io_types" in options:
            defaults = {
                k: v for k, v in defaults.items() if k not in ("input_types", "output_types")
            }
        return models.build_model(self, **defaults | options)

    def to_model_proto(self, **options: object) -> onnx.ModelProto:
        """The function as a model. Options given here override the decorator's.

        They are `io_types`, `input_types`, `output_types`, `input_names`, `output_names`,
        `value_infos`, `opset_version`, `ir_version`, and fields of `ModelProto`.
        """
        return ir.to_proto(self.to_model(**options))

    def __reduce__(self) -> str:
        return self.function.__qualname__  # by name, as Python pickles and copies a function

    def __repr__(self) -> str:
        return f"<OnnxFunction {self.opset.domain}::{self.name}{self.signature.python}>"


class TracedOnnxFunction(OnnxFunction):
    """onnxscript's spelling of `traced(opset)(func)`."""

    def __init__(self, opset: Opset, func: Callable[..., object]) -> None:
        super().__init__(func, opset, is_traced=True)


_Decorator = Callable[[Callable[..., object]], OnnxFunction]


@overload
def script(opset: Callable[..., object], /) -> OnnxFunction: ...
@overload
def script(
    opset: Opset | None = None, default_opset: Opset | None = None, **options: object
) -> _Decorator: ...
def script(
    opset: Callable[..., object] | Opset | None = None,
    default_opset: Opset | None = None,
    **options: Any,
) -> OnnxFunction | _Decorator:
    """Make an `OnnxFunction`, whose `if`, `for` and `while` on tensors become ONNX control flow.

    The function belongs to `opset`, and is built for `default_opset` or else the newest standard
    opset that it mentions. `options` are defaults for `to_model_proto`.
    """
    if callable(opset):
        return OnnxFunction(opset, None, default_opset, **options)
    if not isinstance(opset, Opset | None):
        raise ScriptError(
            "bad-signature", f"script takes a function or an Opset, not {opset!r:.40}"
        )
    return functools.partial(OnnxFunction, opset=opset, default_opset=default_opset, **options)


@overload
def traced(opset: Callable[..., object], /) -> OnnxFunction: ...
@overload
def traced(
    opset: Opset | None = None, default_opset: Opset | None = None, **options: object
) -> _Decorator: ...
def traced(
    opset: Any = None, default_opset: Opset | None = None, **options: object
) -> OnnxFunction | _Decorator:
    """Like `script`, but the function runs as it is: it needs no source, and is always inlined."""
    return script(opset, default_opset, is_traced=True, **options)


@overload
def graph() -> _Decorator: ...
@overload
def graph(function: Callable[..., object]) -> OnnxFunction: ...
def graph(function: Callable[..., object] | None = None) -> OnnxFunction | _Decorator:
    """Mark a nested function as the body of `Scan`, `Loop`, `If` or `SequenceMap`."""
    decorator = script(is_graph=True)
    return decorator if function is None else decorator(function)
