"""Keeping ONNX Runtime from fusing a residual sum and its LayerNormalization.

On the CPU, its SkipLayerNormalization takes four times as long as the two nodes. A default session
builds it wherever both terms of the sum are known to have one shape of rank 3.
"""

from __future__ import annotations

from onnxsmith.ir import DataType, Model, Node, SymbolicDim, Value, dims
from onnxsmith.ops import GraphBuilder
from onnxsmith.optimizer.rules.graph_queries import made_by
from onnxsmith.optimizer.workarounds.adjacency import fence_input
from onnxsmith.rewriter import same_shape


def keep_residuals_apart(model: Model, *, may_add_nodes: bool) -> None:
    """This comes last, since inferring shapes or simplifying would undo it."""
    for node in model.graph.all_nodes():
        if (total := _residual_sum(node)) is None:
            continue
        is_apart = any(term is not None and _rename_a_size(term) for term in total.inputs)
        if not is_apart and may_add_nodes and node.graph is not None:
            with GraphBuilder(node.graph, model.opset_imports, before=node, origin=node.origin):
                fence_input(node, 0)


def _residual_sum(node: Node) -> Node | None:
    if node.op_type != "LayerNormalization" or node.domain:
        return None
    total: Node | None = made_by(node.inputs[0], "Add", private=True)
    if total is None or total.outputs[0].rank != 3 or total.outputs[0].dtype != DataType.FLOAT:
        return None
    return total if same_shape(*total.inputs) else None


def _rename_a_size(term: Value) -> bool:
    """Store one dynamic size under a second name. The runtime would infer one that is left out."""
    if term.producer() is None or term.use_count() > 1 or term.shape is None:
        return False
    for axis, size in enumerate(term.shape):
        if isinstance(size, SymbolicDim) and not size.anonymous:
            alias = dims.symbol(f"same as {size}")
            term.shape = (*term.shape[:axis], alias, *term.shape[axis + 1 :])
            return True
    return False
