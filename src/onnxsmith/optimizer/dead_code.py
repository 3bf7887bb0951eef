"""Removing what no output needs."""

from __future__ import annotations

from onnxsmith.ir import Graph, Model, Node

# Their later outputs are by-products. In other operators, the count of outputs has a meaning:
# without its indices, a MaxPool runs on another kernel, which loses NaN and -inf.
_BY_PRODUCTS = frozenset({"Dropout", "LayerNormalization"})


def remove_dead_code(graph: Graph) -> None:
    """Remove unused nodes and outputs, in subgraphs too."""
    for node in reversed(graph.nodes()):
        if node.outputs and not node.is_used():
            graph.remove(node)
            continue
        if len(node.outputs) > 1 and not node.domain:
            _drop_unused_outputs(node)
        for subgraph in node.subgraphs:
            remove_dead_code(subgraph)


def remove_unused_functions(model: Model) -> None:
    called = set()
    graphs = [model.graph] if model.functions else []
    while graphs:
        for node in graphs.pop().all_nodes():
            function = model.functions.get(node.op_identifier())
            if function is not None and function not in called:
                called.add(function)
                graphs.append(function.graph)
                defaults = function.attributes.values()
                graphs += [default for default in defaults if isinstance(default, Graph)]
    model.functions = {key: found for key, found in model.functions.items() if found in called}


def _drop_unused_outputs(node: Node) -> None:
    if node.op_type == "If" and len(node.subgraphs) == 2:
        kept = [place for place, value in enumerate(node.outputs) if value.use_count()]
        for holder in (node, *node.subgraphs):
            holder.outputs = tuple(holder.outputs[place] for place in kept)
    elif node.op_type in _BY_PRODUCTS:
        while not node.outputs[-1].use_count():
            node.outputs = node.outputs[:-1]
