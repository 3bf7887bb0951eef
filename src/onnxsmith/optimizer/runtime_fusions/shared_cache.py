"""Letting a caller bind one long buffer as both the past and the present of a cache.

The buffer's shape then says nothing about the length of the past, so no node may read it.
"""

from __future__ import annotations

from onnxsmith.ir import Dim, Graph, Model, Origin, SymbolicDim, Value
from onnxsmith.ops import GraphBuilder
from onnxsmith.ops.size_tensors import SizeTensors
from onnxsmith.optimizer.runtime_fusions.common import DOMAIN


def read_sums(graph: Graph) -> None:
    """In a file, an axis "past + new" has only a name. Make it the sum of those two axes."""
    axes = {str(n): n for x in graph.inputs for n in x.shape or () if isinstance(n, SymbolicDim)}

    def read(size: Dim | None) -> Dim | None:
        terms = [term.strip() for term in str(size).split("+")]
        return sum(axes[term] for term in terms) if axes.keys() >= {*terms} else size

    for value in graph.inputs:
        value.shape = value.shape and tuple(map(read, value.shape))


def share_cache(model: Model) -> bool:
    """Compute from the other inputs each size that is read from a cache."""
    graph, changed = model.graph, False
    if not (caches := _caches(graph)):
        return False
    origin = Origin(rule="share_cache")
    builder = GraphBuilder(graph, model.opset_imports, before=next(iter(graph)), origin=origin)
    builder.sizes = sizes = SizeTensors()
    for value in graph.inputs:
        if value not in caches:
            sizes.learn(value)
    for node in [node for cache in caches for node in cache.consumers()]:
        read = node.outputs[0]
        if node.op_type == "Shape" and read.symbolic and all(map(sizes.can_compute, read.symbolic)):
            with builder:
                read.replace_all_uses_with(sizes.vector(read.symbolic))
            changed = True
    return changed


def can_share_cache(model: Model, pasts: list[Value]) -> bool:
    """Whether these inputs, and the outputs that extend them, are GroupQueryAttention's alone."""
    caches = _caches(model.graph)
    is_private = all(cache.use_count() == 1 for cache in caches)
    return is_private and all(past in caches for past in pasts)


def _caches(graph: Graph) -> dict[Value, None]:
    nodes = (n for n in graph if (n.domain, n.op_type) == (DOMAIN, "GroupQueryAttention"))
    values = (value for node in nodes for value in (*node.inputs[3:5], *node.outputs[1:3]))
    return dict.fromkeys(value for value in values if value is not None)
