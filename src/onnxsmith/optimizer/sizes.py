"""Computing each dynamic size once, from the graph's inputs where they have it."""

from __future__ import annotations

from typing import Any

from onnxsmith.ir import DataType, Graph, Node, Origin, Value
from onnxsmith.ops import GraphBuilder


def recompute_sizes(graph: Graph, opset_imports: dict[str, int]) -> bool:
    """Build the graph's shape arithmetic anew, and switch to that if it takes fewer nodes."""
    nodes = graph.nodes()
    candidates = [node for node in nodes if _makes_sizes(node)]
    if len(candidates) < 2 or opset_imports.get("", 0) < 9:
        return False
    builder = GraphBuilder(graph, opset_imports)
    old = {node for node in candidates if _is_computable(builder, node)}

    # A new builder, so that no size is read from a tensor that comes later.
    builder = GraphBuilder(graph, opset_imports, origin=Origin(rule="recompute_sizes"))
    replacements: dict[Value, Value] = {}
    with builder:
        for node in candidates:
            value: Any = node.outputs[0]
            wanted = value.is_graph_output() or not old.issuperset(value.consumers())
            if _is_computable(builder, node) and wanted:
                builder.before, sizes = node, builder.sizes
                replacements[value] = (
                    sizes.vector(value.symbolic) if value.rank else sizes.scalar(*value.symbolic)
                )
    shorter = len(graph) - len(nodes) < len(old)
    for value, new in replacements.items() if shorter else ():
        value.replace_all_uses_with(new)
    losers = old if shorter else set(graph.nodes()).difference(nodes)
    for node in reversed(graph):
        if node in losers and not node.is_used():
            graph.remove(node)
    return shorter


def _makes_sizes(node: Node) -> bool:
    if len(node.outputs) != 1 or not node.outputs[0].symbolic or node.subgraphs or node.domain:
        return False
    return node.outputs[0].dtype == DataType.INT64 and node.outputs[0].rank is not None


def _is_computable(builder: GraphBuilder, node: Node) -> bool:
    # A tensor whose shape the graph reads anyway can give the sizes that the inputs lack.
    if node.op_type in ("Shape", "Size") and (source := node.inputs[0]) is not None:
        builder.sizes.learn(source)
    return all(map(builder.sizes.can_compute, node.outputs[0].symbolic or ()))
