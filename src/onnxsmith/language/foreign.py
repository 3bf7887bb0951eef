"""Calling a function that another tool made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from onnxsmith import ir
from onnxsmith.diagnostics import BuildError
from onnxsmith.ir import Graph, RefAttr, Value
from onnxsmith.language.source import mentioned
from onnxsmith.language.tracer import attribute_data
from onnxsmith.ops import Op, Opset, signature


def call_function(function: Any, *args: Any, **keywords: Any) -> Any:
    """Run a `FunctionProto`, or any object with `to_function_proto()`, on the current back end.

    Under a builder, its nodes are added inline and respelled for the builder's opset. Arguments
    beyond its inputs are its attributes. The result is one value, or a tuple of several.
    """
    if hasattr(function, "staged"):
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


def _called_by(function: Any, body: ir.Function) -> dict[Any, ir.Function]:
    """The functions that it may call in turn: a `FunctionProto` holds only their names."""
    nodes, versions = body.graph.all_nodes(), body.opset_imports
    if all(signature(node.domain, node.op_type, versions[node.domain]) for node in nodes):
        return {}
    others = [x for x in mentioned(function) if hasattr(type(x), "to_function_proto")][1:]
    found = (ir.from_proto(other.to_function_proto()) for other in others)
    return {each.identifier(): each for each in found}


class _Replay:
    def __init__(self, functions: Mapping[Any, ir.Function]) -> None:
        self.functions = functions

    def function(
        self, function: ir.Function, inputs: Sequence[Any], bindings: dict[str, Any]
    ) -> list[Any]:
        padded = [*inputs, *[None] * len(function.graph.inputs)]
        values = dict(zip(function.graph.inputs, padded))
        return self._graph(function.graph, values, function, function.attributes | bindings)

    def _graph(
        self, graph: Graph, values: dict[Value, Any], owner: ir.Function, bindings: dict[str, Any]
    ) -> list[Any]:
        def read(value: Value | None) -> Any:
            return None if value is None else values.get(value, value.const_value)

        def resolved(attribute: Any) -> Any:
            if isinstance(attribute, Graph):
                return self._body(attribute, values, owner, bindings)
            return bindings.get(attribute.name) if isinstance(attribute, RefAttr) else attribute

        for node in graph:
            inputs = [read(value) for value in node.inputs]
            attributes = {name: resolved(x) for name, x in node.attributes.items()}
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
        self, graph: Graph, values: dict[Value, Any], owner: ir.Function, bindings: dict[str, Any]
    ) -> Any:
        def body(*inputs: Any) -> list[Any]:
            values.update(zip(graph.inputs, inputs))
            return self._graph(graph, values, owner, bindings)

        body.input_types = {f"input{i}": x.type for i, x in enumerate(graph.inputs)}  # type: ignore[attr-defined]
        return body
