"""Giving every constant one form, and keeping one of each."""

from __future__ import annotations

from onnxsmith import ir
from onnxsmith.ir import Graph, Model, Value
from onnxsmith.optimizer.duplicates import Duplicates
from onnxsmith.rewriter import constant_tensor

_OVERRIDABLE_SINCE = 4


def lift_constants(model: Model) -> None:
    """Turn Constant nodes, and the initializers of old files, into plain constant values."""
    bodies = [model.graph, *(function.graph for function in model.functions.values())]
    for graph in [graph for body in bodies for graph in body.all_graphs()]:
        if model.ir_version < _OVERRIDABLE_SINCE:  # weights had to be listed as inputs then
            for value in graph.inputs:
                held, value.default = value.default, None
                value.const_value = held
                if value.const_value is not None:
                    value.shape = value.const_value.shape
            graph.inputs = [value for value in graph.inputs if value.const_value is None]
        if graph is not model.graph:  # any graph may come to use them
            graph.initializers = [v for v in graph.initializers if v.const_value is None]
        for node in graph.nodes():
            # As an initializer, a sparse constant would have a sparse type, which no node takes.
            dense = "sparse_value" not in node.attributes
            if node.op_type == "Constant" and dense and not node.domain and node.outputs:
                value = node.outputs[0]
                value.symbolic = None
                if (tensor := constant_tensor(value)) is not None:
                    _redirect(value, ir.constant(tensor, name=value.name))
    model.ir_version = max(model.ir_version, _OVERRIDABLE_SINCE)


def merge_duplicate_weights(graph: Graph, duplicates: Duplicates) -> bool:
    """Make the readers of equal constants read one of them."""
    merged = False
    for value in used_constants(graph):
        if value.const_value is not None and value.dtype is not None:
            first = duplicates.first_like(value, value.const_value)
            if first is not value:
                _redirect(value, first)
                merged = True
    return merged


def declare_constants(graph: Graph) -> None:
    """List the constants that are in use, and no others, as the graph's initializers."""
    listed = (v for v in graph.initializers if v.const_value is None or v.use_count())
    graph.initializers = list(dict.fromkeys([*listed, *used_constants(graph)]))


def used_constants(graph: Graph) -> list[Value]:
    read = (value for node in graph.all_nodes() for value in node.inputs if value is not None)
    return list(dict.fromkeys(value for value in read if value.const_value is not None))


def _redirect(old: Value, new: Value) -> None:
    """Only nodes are redirected: a graph output would need an Identity to keep its name."""
    for node, position in old.uses():
        node.replace_input_with(position, new)
