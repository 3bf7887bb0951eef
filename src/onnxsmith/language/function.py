"""`@script`, and the function that it gives."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
from collections.abc import Callable, Container, Mapping
from typing import Any, overload

import onnx

from onnxsmith import ir
from onnxsmith.diagnostics import Location, ScriptError
from onnxsmith.ir.backend import active_backend
from onnxsmith.language import calls, liveness, models, source, trees
from onnxsmith.language.errors import is_ours
from onnxsmith.language.signatures import Signature
from onnxsmith.language.tracer import Build, Tracer
from onnxsmith.ops import GraphBuilder, Opset, OpSignature
from onnxsmith.ops.runtime.eager import Eager

_LOCAL = Opset("this", 1)


class OnnxFunction:
    """A Python function that is an ONNX function too.

    Called with arrays, it runs eagerly. Called while a graph is built, it adds to that graph.
    """

    op_schema = None  # only ONNX's own operators have one

    def __init__(
        self,
        function: Callable[..., Any],
        opset: Opset | None = None,
        default_opset: Opset | None = None,
        *,
        is_traced: bool = False,
        is_graph: bool = False,
        **options: Any,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.is_traced, self.options = function, is_traced, options
        self.name: str = getattr(function, "__name__", "function").strip("<>")
        self.opset = opset or _LOCAL
        self.default_opset = default_opset or (None if self.opset.domain else self.opset)
        self.signature = Signature(function, _defining_names())
        self.is_callable_by_name = bool(self.opset.domain) and not is_traced and not is_graph
        code = self._code = getattr(function, "__code__", None)
        # Read now: the file may be edited before the function is first used.
        self.source = None if is_traced or code is None else source.source_of(code)
        if self.is_callable_by_name and self.opset.domain != "ai.onnx.ml":
            self.opset.add_function(self)

    @functools.cached_property
    def op_signature(self) -> OpSignature:
        return self.signature.for_operator(self.name, self.opset)

    @property
    def domain(self) -> str:
        return self.opset.domain

    @property
    def input_types(self) -> dict[str, ir.Type | None]:
        return {parameter.name: parameter.type for parameter in self.signature.inputs}

    @property
    def location(self) -> Location | None:
        if self._code is None:
            return None
        if self.is_traced or (tree := source.definition(self._code)) is None:
            return Location(self._code.co_filename, self._code.co_firstlineno)
        start = tree.col_offset + len("def ")
        return Location(self._code.co_filename, tree.lineno, start, start + len(tree.name.encode()))

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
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
            with Tracer(backend) as tracer:
                return tracer.unwrap(calls.run_inline(self, tracer, arguments))
        finally:
            backend.origin = origin

    def to_function_proto(self) -> onnx.FunctionProto:
        imports = {"": self.options.get("opset_version") or models.opset_of(self)}
        return ir.to_proto(calls.build_function(self, imports, Build(functions={})))

    def to_model(self, **options: Any) -> ir.Model:
        """The function as a model, with those that it calls. See `to_model_proto` for options."""
        defaults = self.options
        if "io_types" in options:
            defaults = {
                k: v for k, v in defaults.items() if k not in ("input_types", "output_types")
            }
        return models.build_model(self, **defaults | options)

    def to_model_proto(self, **options: Any) -> onnx.ModelProto:
        """The function as a model. Options given here override the decorator's.

        They are `io_types`, `input_types`, `output_types`, `input_names`, `output_names`,
        `value_infos`, `opset_version`, `ir_version`, and fields of `ModelProto`.
        """
        return ir.to_proto(self.to_model(**options))

    def staged(self, eager: bool = False) -> Callable[..., Any]:
        return self.function if self.is_traced else source.staged(self.function, eager=eager)

    def bind_by_name(self, given: Mapping[str, Any]) -> inspect.BoundArguments:
        arguments = inspect.BoundArguments(self.signature.python, dict(given))
        arguments.apply_defaults()
        return arguments

    def named_outputs(self, result: Any, taken: Container[str] = ()) -> tuple[list[Any], list[str]]:
        """The results as a flat list, and their names: those of the variables returned last."""
        tensors = trees.leaves(result)
        if not tensors or any(tensor is None for tensor in tensors):
            message = f"{self.name} returns None where a tensor is needed"
            raise ScriptError("missing-return", message, location=self.location)
        written = list(result) if type(result) is dict else self._returned_names()
        names: list[str] = []
        for position in range(len(tensors)):
            name = written[position] if len(written) == len(tensors) else None
            name = name or f"return_val{position if len(tensors) > 1 else ''}"
            while name in names or name in taken or name in self.signature.parameters:
                name += "_out"
            names.append(name)
        return tensors, names

    def _returned_names(self) -> list[str | None]:
        tree = source.definition(self._code) if self._code and not self.is_traced else None
        last = tree.body[-1] if tree else None
        while last is not None and (inner := liveness.blocks(last)):
            last = inner[-1][-1]
        value = last.value if isinstance(last, ast.Return) else None
        items = value.elts if isinstance(value, ast.Tuple) else [value]
        return [item.id if isinstance(item, ast.Name) else None for item in items]

    def __reduce__(self) -> str:
        return self.function.__qualname__  # by name, as Python pickles and copies a function

    def __repr__(self) -> str:
        return f"<OnnxFunction {self.opset.domain}::{self.name}{self.signature.python}>"


class TracedOnnxFunction(OnnxFunction):
    """onnxscript's spelling of `traced(opset)(func)`."""

    def __init__(self, opset: Opset, func: Callable[..., Any]) -> None:
        super().__init__(func, opset, is_traced=True)


def _defining_names() -> Mapping[str, Any]:
    """The local variables where a decorator is being applied, which annotations may name."""
    frame = sys._getframe(1)
    while is_ours(frame.f_code) and frame.f_back:
        frame = frame.f_back
    return frame.f_locals


_Decorator = Callable[[Callable[..., Any]], OnnxFunction]


@overload
def script(opset: Callable[..., Any], /) -> OnnxFunction: ...
@overload
def script(
    opset: Opset | None = None, default_opset: Opset | None = None, **options: Any
) -> _Decorator: ...
def script(opset: Any = None, default_opset: Opset | None = None, **options: Any) -> Any:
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


def traced(opset: Any = None, default_opset: Opset | None = None, **options: Any) -> Any:
    """Like `script`, but the function runs as it is: it needs no source, and is always inlined."""
    return script(opset, default_opset, is_traced=True, **options)


def graph(function: Any = None) -> Any:
    """Mark a nested function as the body of `Scan`, `Loop`, `If` or `SequenceMap`."""
    return script(function, is_graph=True)
