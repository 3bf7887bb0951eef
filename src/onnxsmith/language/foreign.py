"""Calling a function that another tool made."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeGuard

import onnx

from onnxsmith import ir
from onnxsmith.diagnostics import BuildError
from onnxsmith.ir import Graph, RefAttr, Value
from onnxsmith.language.references import mentioned
from onnxsmith.language.tracer import attribute_data
from onnxsmith.ops import Op, Opset, signature


def call_function(function: Any, *args: object, **keywords: object) -> Any:
    """Run a `FunctionProto`, or any object with `to_function_proto()`, on the current back end.

    Under a builder, its nodes are added inline and respelled for the builder's opset. Arguments
    beyond its inputs are its attributes. The result is one value, or a tuple of several.
    """
    if hasattr(function, "rewritten"):
        return function(*args, **keywords)
    proto = function if isinstance(function, onnx.FunctionProto) else function.to_function_proto()
    body: ir.Function = ir.from_proto(proto)
    inputs = [value.name or "" for value in body.graph.inputs]
    names = [*inputs, *body.attributes]
    given = dict(zip(names, args)) | keywords
    if len(args) > len(names) or not given.keys() <= set(names):
        message = f"{body.name} takes only these arguments: {', '.join(names)}"
        raise BuildError("bad-operator-call", message)
    bindings = {name: attribute_data(given[name]) for name in body.attributes if name in given}
    replay = _Replay(_called_by(function, body))
    results = replay.function(body, [given.get(name) for name in inputs], bindings)
    return results[0] if len(results) == 1 else tuple(results)


def _called_by(function: object, body: ir.Function) -> dict[tuple[str, str, str], ir.Function]:
    """The functions that it may call in iteration: a `FunctionProto` holds only their names."""
    nodes = body.graph.all_nodes()
    versions = body.opset_imports
    if all(signature(node.domain, node.op_type, versions[node.domain]) for node in nodes):
        return {}
    found = [
        ir.from_proto(other.to_function_proto())
        for other in mentioned(function)
        if other is not function and _has_function_proto(other)
    ]
    return {each.identifier(): each for each in found}


class _HasFunctionProto(Protocol):
    def to_function_proto(self) -> onnx.FunctionProto: ...


def _has_function_proto(found: object) -> TypeGuard[_HasFunctionProto]:
    return hasattr(type(found), "to_function_proto")  # an opset has an attribute of any name


class _Replay:
    """Calls a function's operators one by one, on the current back end."""

    def __init__(self, functions: Mapping[tuple[str, str, str], ir.Function]) -> None:
        self.functions = functions

    def function(
        self, function: ir.Function, inputs: Sequence[object], bindings: dict[str, object]
    ) -> list[object]:
        padded = [*inputs, *[None] * len(function.graph.inputs)]
        values = dict(zip(function.graph.inputs, padded))
        return self._graph(function.graph, values, function, function.attributes | bindings)

    def _graph(
        self,
        graph: Graph,
        values: dict[Value, object],
        owner: ir.Function,
        bindings: dict[str, object],
    ) -> list[object]:
        def read(value: Value | None) -> object:
            return None if value is None else values.get(value, value.const_value)

        def resolved(attribute: object) -> object:
            if isinstance(attribute, Graph):
                return self._body(attribute, values, owner, bindings)
            return bindings.get(attribute.name) if isinstance(attribute, RefAttr) else attribute

        for node in graph:
            inputs = [read(value) for value in node.inputs]
            attributes: dict[str, Any] = {name: resolved(x) for name, x in node.attributes.items()}
            attributes = {name: x for name, x in attributes.items() if x is not None}
            if called := self.functions.get(node.op_identifier()):
                results = self.function(called, inputs, attributes)
            else:
                operator = Op(Opset(node.domain, owner.opset_imports[node.domain]), node.op_type)
                made = operator(*inputs, _outputs=len(node.outputs), **attributes)
                results = list(made) if isinstance(made, tuple) else [made]
            values.update(zip(node.outputs, results))
        return [read(value) for value in graph.outputs]

    def _body(
        self,
        graph: Graph,
        values: dict[Value, object],
        owner: ir.Function,
        bindings: dict[str, object],
    ) -> Callable[..., list[object]]:
        def body(*inputs: object) -> list[object]:
            values.update(zip(graph.inputs, inputs))
            return self._graph(graph, values, owner, bindings)

        body.input_types = {f"input{i}": x.type for i, x in enumerate(graph.inputs)}  # type: ignore[attr-defined]
        return body
