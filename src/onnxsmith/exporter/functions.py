"""Turning the nodes of chosen modules into calls of ONNX functions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping

from onnxsmith import ir
from onnxsmith.exporter.inputs.signature import bad_call
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.ir import Function, Graph, Model, Node, Origin, Value

DOMAIN = "modules"


def chosen_modules(model: object, choice: bool | Collection[type]) -> dict[str, str]:
    """The class name of each submodule, by path, that is to become a function."""
    classes = (torch.nn.Module,) if choice is True else choice or ()
    if not isinstance(classes, Collection) or not all(isinstance(kind, type) for kind in classes):
        raise bad_call("export_modules_as_functions must be a bool, or a set of module classes")
    modules = model.named_modules() if classes and isinstance(model, torch.nn.Module) else ()
    return {path: type(m).__name__ for path, m in modules if path and isinstance(m, (*classes,))}


def outline_modules(model: Model, chosen: Mapping[str, str]) -> None:
    """Weights become inputs of the functions, so that like modules share one."""
    imports = model.opset_imports | {DOMAIN: 1}
    variants: dict[str, dict[bytes, str]] = {}
    for depth in sorted({path.count(".") for path in chosen}, reverse=True):
        for graph in reversed(list(model.graph.all_graphs())):
            for path, nodes in _runs(graph, depth):
                if name := chosen.get(path):
                    call, body = _move_to_body(graph, nodes, path)
                    function = Function(DOMAIN, name, body, opset_imports=imports)
                    known = variants.setdefault(name, {})
                    text = ir.to_proto(function).SerializeToString()
                    if text not in known:
                        function.name = known[text] = f"{name}.{len(known)}" if known else name
                        model.functions[function.identifier()] = function
                    call.op_type = known[text]
                    model.opset_imports[DOMAIN] = 1


def _runs(graph: Graph, depth: int) -> Iterator[tuple[str, list[Node]]]:
    """Stretches of nodes from one module at this depth. Any unbroken stretch can be cut out."""
    nodes = graph.nodes()
    modules = [
        (index, ".".join((node.origin.module_path or "").split(".")[: depth + 1]))
        for index, node in enumerate(nodes)
        if node.origin and node.origin.location
    ]
    for path, run in itertools.groupby(modules, lambda pair: pair[1]):
        indices = [index for index, _ in run]
        if path.count(".") == depth:
            yield path, nodes[indices[0] : indices[-1] + 1]


def _move_to_body(graph: Graph, nodes: list[Node], path: str) -> tuple[Node, Graph]:
    """Move the nodes to a graph of their own, and put a call in their place."""
    inside = {*nodes, *(inner for n in nodes for sub in n.subgraphs for inner in sub.all_nodes())}
    leaving = [
        value
        for node in nodes
        for value in node.outputs
        if value.is_graph_output() or not inside.issuperset(value.consumers())
    ]
    origin = Origin(nodes[0].origin and nodes[0].origin.location, path)
    call = Node(DOMAIN, "", name=path, num_outputs=len(leaving), origin=origin)
    graph.insert_before(nodes[0], call)
    for old, new in zip(leaving, call.outputs):
        new.name, new.type = old.name, old.type
        _redirect(old, new, lambda node: node not in inside)
    renamed = dict(zip(leaving, call.outputs))
    graph.outputs = [renamed.get(value, value) for value in graph.outputs]
    body = Graph(outputs=leaving, nodes=[graph.take(node) for node in nodes])
    call.set_inputs(value for value in body.captured() if not _is_setting(value))
    for outer in [value for value in call.inputs if value is not None]:
        body.inputs.append(Value())
        _redirect(outer, body.inputs[-1], inside.__contains__)
    for node in body.all_nodes():  # whatever tells this module from its twins
        node.name = node.origin = None
        for value in node.outputs if node.graph is body else ():
            value.name, value.type = value.name and None, None  # "" marks an omitted output
        node.set_inputs(
            x if x is None or x.const_value is None else ir.constant(x.const_value)
            for x in node.inputs
        )
    return call, body


def _redirect(old: Value, new: Value, chosen: Callable[[Node], bool]) -> None:
    for node, position in old.uses():
        if chosen(node):
            node.replace_input_with(position, new)


def _is_setting(value: Value) -> bool:
    """Whether it is a small constant, such as an axis or a shape, rather than a weight."""
    tensor = value.const_value
    return tensor is not None and (
        tensor.size <= 1 or (tensor.dtype.is_integer() and tensor.size <= 16)
    )
