"""A float16 cache for attention that computes in float16, so that no step has to convert it."""

from __future__ import annotations

from onnxsmith.ir import DataType, Graph, Node, Value
from onnxsmith.optimizer.dead_code import remove_dead_code
from onnxsmith.verifier.decoding import PAST_PREFIX, PRESENT_PREFIX


def keep_caches_in_half(graph: Graph) -> None:
    """Take the casts off the cache, if each of its tensors has them. Callers want one type."""
    pasts = [x for x in graph.inputs if (x.name or "").startswith(PAST_PREFIX)]
    presents = [x for x in graph.outputs if (x.name or "").startswith(PRESENT_PREFIX)]
    readers = [node for past in pasts for node in past.consumers() if node.op_type != "Shape"]
    halves = {x: half for x in presents if (half := _half_behind(x)) is not None}
    if not pasts or not all(map(_narrows, readers)) or len(halves) < len(presents):
        return
    for past in pasts:
        past.dtype = DataType.FLOAT16
        for cast in filter(_narrows, past.consumers()):
            cast.outputs[0].replace_all_uses_with(past)
    for present, half in halves.items():
        half.name, present.name = present.name, None
    graph.outputs = [halves.get(output, output) for output in graph.outputs]
    remove_dead_code(graph)


def _narrows(node: Node) -> bool:
    return node.op_type == "Cast" and node.outputs[0].dtype == DataType.FLOAT16


def _half_behind(value: Value) -> Value | None:
    node = value.producer()
    source = node.input(0) if node and node.op_type == "Cast" else None
    return source if source is not None and source.dtype == DataType.FLOAT16 else None
