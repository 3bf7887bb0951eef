"""Replacing a match by a call of a model-local function."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import onnx

from onnxsmith import ir, ops
from onnxsmith.diagnostics import RewriteError
from onnxsmith.ir import Function, Graph, Node, Value
from onnxsmith.ir.cloning import Cloner
from onnxsmith.rewriter.constants import constant_tensor
from onnxsmith.rewriter.match import Match

_FUNCTIONS_SINCE = 8  # IR versions
_OVERLOADS_SINCE = 10


class Script(Hashable, Protocol):
    def to_function_proto(self) -> onnx.FunctionProto: ...


def call_function(
    match: Match, function: Function | Script, *inputs: object, **attributes: object
) -> Any:
    """In a rule: call an `ir.Function` or a script, which joins the model in its opset."""
    if (key := (call_function, function)) not in match.state:
        if isinstance(function, Function):
            made = ir.clone(function)
        else:
            made = ir.from_proto(function.to_function_proto())
        if made.opset_imports.get("", match.opset_version) != match.opset_version:
            ops.convert_function(made, match.opset_version)
        match.state[key] = made
    return _call(match, match.state[key], inputs, attributes)


def _call(
    match: Match, function: Function, inputs: Sequence[object], attributes: dict[str, object]
) -> Value | tuple[Value, ...]:
    model, builder = match.model, match.builder
    if not _same_definition(model.functions.setdefault(function.identifier(), function), function):
        message = f"the model has another function called {function.domain}.{function.name}"
        raise RewriteError("bad-rule", message, fix="give the function another name")
    for domain, version in (*function.opset_imports.items(), (function.domain, 1)):
        builder.opset_imports.setdefault(domain, version)
    needed = _OVERLOADS_SINCE if function.overload else _FUNCTIONS_SINCE
    model.ir_version = max(model.ir_version, needed)
    values = [x if x is None else builder.literal(x) for x in inputs]
    count = len(function.graph.outputs)
    node = builder.add_node(function.domain, function.name, values, attributes, count)
    node.overload = function.overload
    return node.outputs[0] if count == 1 else node.outputs


def as_function(match: Match, domain: str, name: str, *inputs: Value) -> Any:
    """In a rule: move the matched nodes into a function of `inputs`, and call it.

    Whatever else they read must be constant. Matches with the same body share a definition; one
    with other attributes or constants gets a numbered name.
    """
    if _is_whole_function(match):
        return match.decline("the match is a whole function already")
    body = _outline(match, inputs)
    used = {node.domain for node in body.all_nodes()} | {""}
    imports = {key: version for key, version in match.opset_imports.items() if key in used}
    for number in itertools.count():
        function = Function(
            domain, f"{name}_{number}" if number else name, body, opset_imports=imports
        )
        known = match.model.functions.get(function.identifier())
        if known is None or _same_definition(known, function):
            return _call(match, known or function, inputs, {})


def _is_whole_function(match: Match) -> bool:
    graph = match.root.graph
    if graph is None or graph is match.model.graph or graph.owner is not None:
        return False
    constants = {x.producer() for node in match.nodes for x in node.inputs if x is not None}
    made = [node for node in constants if node is not None and node.op_type == "Constant"]
    return len(graph) == len(match.nodes) + len(made)


def _same_definition(a: Function, b: Function) -> bool:
    if a is b:
        return True
    first, second = ir.to_proto(a), ir.to_proto(b)
    del first.value_info[:], second.value_info[:]  # inference may have typed one of them
    return bool(first == second)


def _outline(match: Match, inputs: Sequence[Value]) -> Graph:
    body = Graph([Value(f"input_{position}") for position in range(len(inputs))])
    cloner = Cloner(dict(zip(inputs, body.inputs)))

    def copy(value: Value | None) -> None:
        if value is None or value in cloner.values:
            return
        node: Node | None = value.producer()
        if node is not None and node in match.nodes:
            for source in (*node.inputs, *(x for sub in node.subgraphs for x in sub.captured())):
                copy(source)
            body.append(made := cloner.node(node))
            made.name = made._notes = None
            for output in made.outputs:
                output.name = "" if output.name == "" else None
                output.type = output.symbolic = output._notes = None
        elif (held := constant_tensor(value)) is not None:
            cloner.values[value] = ir.constant(held)
        else:
            message = f"the matched nodes read {value}, which is neither an input nor a constant"
            raise RewriteError("bad-rule", message, fix="pass it to as_function", node=match.root)

    for position, output in enumerate(match.outputs):
        copy(output)
        body.add_output(cloner.value(output), f"output_{position}")
    return body
