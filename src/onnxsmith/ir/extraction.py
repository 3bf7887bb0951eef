"""The part of a model between chosen values."""

from __future__ import annotations

import copy
from collections.abc import Iterable

from onnxsmith.diagnostics import GraphError
from onnxsmith.ir.calls import graphs_of
from onnxsmith.ir.cloning import Cloner, clone
from onnxsmith.ir.graph import Function, Graph, Model
from onnxsmith.ir.node import Node, Value
from onnxsmith.ir.passes import takes_model


@takes_model
def extract(
    model: Model,
    inputs: Iterable[Value | str] | None = None,
    outputs: Iterable[Value | str] | None = None,
) -> Model:
    """A new model that computes `outputs` from `inputs`, which are main-graph values or names.

    Without `inputs`, it takes those of the model's inputs that it needs.
    """
    source = model.graph
    nodes = source.nodes()
    constants = [value for value in source.captured() if value.is_initializer()]
    known = [*(v for node in nodes for v in node.outputs), *constants, *source.initializers]
    known += [*source.outputs, *source.inputs]
    lookup = {value: value for value in known} | {v.name: v for v in known if v.name}

    def find(wanted: Iterable[Value | str]) -> list[Value]:
        try:
            return [lookup[key] for key in ([wanted] if isinstance(wanted, str) else wanted)]
        except KeyError as error:
            raise GraphError("invalid-edit", f"the main graph has no value {error}") from None

    ends = list(source.outputs) if outputs is None else find(outputs)
    starts = [] if inputs is None else list(dict.fromkeys(find(inputs)))
    reached = _reached(ends, starts)
    for value in source.inputs:
        if value in reached and value not in starts:
            if inputs is not None and value.default is None:
                message = f"the outputs also depend on the input {value.name!r}"
                raise GraphError("invalid-edit", message, fix="add it to `inputs`")
            starts.append(value)

    cloner = Cloner()
    graph = Graph(map(cloner.define, starts), name=source.name)
    for value in graph.inputs:
        value.const_value = value.symbolic = None
    given = dict(cloner.values)
    for node in filter(reached.__contains__, nodes):
        graph.append(cloner.node(node))
        # A node that is needed for one output must not take over another that is now an input.
        cloner.values.update({value: given[value] for value in node.outputs if value in given})
    graph.outputs = [cloner.value(value) for value in ends]

    part = copy.copy(model)
    part.graph = Graph()
    part.functions = _functions_of(graph, model)
    part = clone(part)
    part.graph = graph
    return part


def _reached(ends: list[Value], starts: list[Value]) -> set[Value | Node]:
    reached: set[Value | Node] = set(starts)
    waiting: list[Value | None] = list(ends)
    while waiting:
        if (value := waiting.pop()) is None or value in reached:
            continue
        reached.add(value)
        if (node := value.producer()) is not None and node not in reached:
            reached.add(node)
            waiting += [*node.inputs, *(v for graph in node.subgraphs for v in graph.captured())]
    return reached


def _functions_of(graph: Graph, model: Model) -> dict[tuple[str, str, str], Function]:
    waiting, needed = [graph], set()
    while waiting:
        for key in (node.op_identifier() for node in waiting.pop().all_nodes()):
            if key in model.functions and key not in needed:
                needed.add(key)
                waiting += graphs_of(model.functions[key])
    return {key: function for key, function in model.functions.items() if key in needed}
