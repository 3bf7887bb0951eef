"""Keeping ONNX Runtime from fusing a residual sum and its LayerNormalization.

On the CPU, its SkipLayerNormalization takes four times as long as the two nodes. A default session
builds it wherever both terms of the sum are known to have one shape of rank 3.
"""

from __future__ import annotations

from onnxsmith.ir import DataType, Model, Node, SymbolicDim, Value, dims
from onnxsmith.ops import GraphBuilder
from onnxsmith.optimizer.workarounds.adjacency import fence_input
from onnxsmith.rewriter import same_shape


def keep_residuals_apart(model: Model, *, may_add_nodes: bool) -> None:
    """This comes last, since inferring shapes or simplifying would undo it."""
    for node in filter(_is_residual_sum, model.graph.all_nodes()):
        is_apart = any(term is not None and _rename_a_size(term) for term in node.inputs)
        reader, *others = node.outputs[0].consumers()
        if may_add_nodes and not (is_apart or others) and reader.graph is not None:
            with GraphBuilder(reader.graph, model.opset_imports, before=reader, origin=node.origin):
                fence_input(reader, 0)


def _is_residual_sum(node: Node) -> bool:
    """Before opset 17 the normalization is spelled out, and the runtime finds it by itself."""
    if node.op_type != "Add" or node.domain or node.outputs[0].dtype != DataType.FLOAT:
        return False
    readers = {reader.op_type for reader in node.outputs[0].consumers()}
    is_normalized = readers in ({"LayerNormalization"}, {"ReduceMean", "Sub"})
    return is_normalized and node.outputs[0].rank == 3 and same_shape(*node.inputs)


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
