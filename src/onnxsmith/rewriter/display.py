"""Showing the nodes around a match."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from onnxsmith.diagnostics import format_value
from onnxsmith.ir import Node, Value


def format_nodes(nodes: Iterable[Node]) -> str:
    """One line for each node, in the order of their graph."""
    wanted = dict.fromkeys(nodes)
    ordered: dict[Node, None] = {}
    for node in wanted:
        graph = None if node in ordered else node.graph
        while graph is not None and graph.owner is not None and graph.owner.graph is not None:
            graph = graph.owner.graph
        ordered |= {
            other: None for other in (graph.all_nodes() if graph else ()) if other in wanted
        }
    return "\n".join(map(_line, ordered | wanted))


def backward_slice(start: Node | Value, depth: int = 5) -> list[Node]:
    """A node, or a value's producer, and what it reads from up to `depth` nodes away."""
    node = start.producer() if isinstance(start, Value) else start
    return _slice([node] if node else [], Node.predecessors, depth)


def forward_slice(start: Node | Value, depth: int = 5) -> list[Node]:
    """A node, or a value's readers, and what reads from them up to `depth` nodes away."""
    return _slice(
        start.consumers() if isinstance(start, Value) else [start], Node.successors, depth
    )


def _slice(nodes: list[Node], neighbours: Callable[[Node], list[Node]], depth: int) -> list[Node]:
    found = dict.fromkeys(nodes)
    while nodes and depth > 0:
        beyond = dict.fromkeys(n for node in nodes for n in neighbours(node) if n not in found)
        found |= beyond
        nodes, depth = list(beyond), depth - 1
    return list(found)


def _line(node: Node) -> str:
    attributes = ", ".join(f"{name}={format_value(x)}" for name, x in node.attributes.items())
    return f"{node} <{attributes}>" if attributes else str(node)
