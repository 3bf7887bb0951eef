"""Computing each dynamic size once, from the graph's inputs where they have it."""

from __future__ import annotations

from onnxsmith.diagnostics import BuildError
from onnxsmith.ir import DataType, Graph, Node, Origin, Value
from onnxsmith.ops import GraphBuilder


def recompute_sizes(graph: Graph, opset_imports: dict[str, int]) -> bool:
    """Build the graph's shape arithmetic anew, and switch to that if it takes fewer nodes."""
    nodes = graph.nodes()
    candidates = [node for node in nodes if _makes_sizes(node)]
    if len(candidates) < 2:
        return False
    builder = GraphBuilder(graph, opset_imports)
    old = {node for node in candidates if _is_computable(builder, node)}

    try:
        replacements = _rebuilt(graph, opset_imports, candidates, old)
        shorter = len(graph) - len(nodes) < len(old)
    except BuildError:  # an old opset lacks some integer arithmetic
        replacements, shorter = {}, False
    if shorter:
        for value, new in replacements.items():
            value.replace_all_uses_with(new)
    unwanted = old if shorter else set(graph.nodes()).difference(nodes)
    for node in reversed(graph):
        if node in unwanted and not node.is_used():
            graph.remove(node)
    return shorter


def _rebuilt(
    graph: Graph, opset_imports: dict[str, int], candidates: list[Node], old: set[Node]
) -> dict[Value, Value]:
    """A new value for each size that `old` hands to the rest of the graph."""
    replacements = {}
    with GraphBuilder(graph, opset_imports, origin=Origin(rule="recompute_sizes")) as builder:
        for node in candidates:
            value = node.outputs[0]
            wanted = value.is_graph_output() or not old.issuperset(value.consumers())
            # Sources are learnt in order, so that no size is read from a tensor that comes later.
            if _is_computable(builder, node) and wanted:
                builder.before = node
                sizes = value.symbolic or ()
                if value.rank:
                    replacements[value] = builder.sizes.vector(sizes)
                else:
                    replacements[value] = builder.sizes.scalar(sizes[0])
    return replacements


def _makes_sizes(node: Node) -> bool:
    if len(node.outputs) != 1 or not node.outputs[0].symbolic or node.subgraphs or node.domain:
        return False
    return node.outputs[0].dtype == DataType.INT64 and node.outputs[0].rank is not None


def _is_computable(builder: GraphBuilder, node: Node) -> bool:
    # A tensor whose shape the graph reads anyway can give the sizes that the inputs lack.
    if node.op_type in ("Shape", "Size") and (source := node.inputs[0]) is not None:
        builder.sizes.learn(source)
    return all(map(builder.sizes.can_compute, node.outputs[0].symbolic or ()))
