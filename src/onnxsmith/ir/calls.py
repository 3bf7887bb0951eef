"""What inlining a model's functions would take, found before anything is changed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import TypeAlias

from onnxsmith.diagnostics import GraphError
from onnxsmith.ir.attributes import AttributeType, RefAttr
from onnxsmith.ir.graph import Function, Graph
from onnxsmith.ir.limits import MAX_INLINED_NODES
from onnxsmith.ir.node import Node

Functions: TypeAlias = Mapping[tuple[str, str, str], Function]
# The nodes that something expands to under None, and under the name of each graph-valued attribute
# how many copies of that graph it adds.
Size: TypeAlias = Counter[str | None]


def reachable(graphs: Iterable[Graph], functions: Functions) -> list[Function]:
    """The functions that the graphs call, directly or not, each after those that it calls."""
    callees: dict[Function, list[Function]] = {}
    waiting = _called(graphs, functions)
    while waiting:
        if (function := waiting.pop()) not in callees:
            callees[function] = _called(graphs_of(function), functions)
            waiting += callees[function]
    try:
        return list(TopologicalSorter(callees).static_order())
    except CycleError as error:
        cycle = " -> ".join(function.name for function in reversed(error.args[1]))
        raise GraphError("cannot-inline", f"a function calls itself: {cycle}") from None


def check_expansion(graphs: Iterable[Graph], ordered: list[Function]) -> None:
    """Refuse runaway growth. `ordered` lists the functions to inline, callees first."""
    sizes: dict[tuple[str, str, str], tuple[Function, Size]] = {}

    def of_attribute(value: object) -> Size:
        if isinstance(value, RefAttr) and value.type in _GRAPH_TYPES:
            return Counter({value.name: 1})
        return sum(map(of_graph, _graphs_in(value)), Counter())

    def of_graph(graph: Graph) -> Size:
        size: Size = Counter({None: len(graph)})
        for node in graph.nodes():
            if node.op_identifier() not in sizes:
                for value in node.attributes.values():
                    size.update(of_attribute(value))
                continue
            function, inner = sizes[node.op_identifier()]
            size[None] += inner[None]
            for name in filter(None, inner):
                for value in (node.attributes.get(name), function.attributes.get(name)):
                    size.update({k: n * inner[name] for k, n in of_attribute(value).items()})
        return Counter({key: min(count, _BEYOND_ANY_MODEL) for key, count in size.items()})

    for function in ordered:
        sizes[function.identifier()] = function, of_graph(function.graph)
    added = sum(of_graph(graph)[None] - len(graph) for graph in graphs)
    if added > MAX_INLINED_NODES:
        raise GraphError(
            "limit-exceeded",
            f"inlining would add more than {MAX_INLINED_NODES:,} nodes",
            fix="keep the most deeply nested functions, with keep=",
        )


def check_arity(function: Function, inputs: int, outputs: int, call: Node | None = None) -> None:
    body = function.graph
    for what, given, own in [("inputs", inputs, body.inputs), ("outputs", outputs, body.outputs)]:
        if given > len(own):
            message = f"too many {what}: {function.name} has {len(own)}, and a call has {given}"
            raise GraphError("cannot-inline", message, node=call)


def graphs_of(function: Function) -> Iterator[Graph]:
    """The body, and the graphs among the defaults."""
    yield function.graph
    for default in function.attributes.values():
        yield from _graphs_in(default)


_GRAPH_TYPES = (AttributeType.GRAPH, AttributeType.GRAPHS)
_BEYOND_ANY_MODEL = 1 << 62


def _graphs_in(value: object) -> list[Graph]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, Graph)]


def _called(graphs: Iterable[Graph], functions: Functions) -> list[Function]:
    found: dict[Function, None] = {}
    for graph in graphs:
        for node in graph.all_nodes():
            if function := functions.get(node.op_identifier()):
                check_arity(function, len(node.inputs), len(node.outputs), node)
                found[function] = None
    return list(found)
