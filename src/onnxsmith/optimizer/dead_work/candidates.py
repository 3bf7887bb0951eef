"""Trying to pack each pair of sizes that could be the batch and the length of tokens."""

from __future__ import annotations

from onnxsmith.ir import Graph, Model
from onnxsmith.optimizer.dead_work.assumptions import sizes_of_full_inputs
from onnxsmith.optimizer.dead_work.axes import shape_of
from onnxsmith.optimizer.dead_work.editing import editing, input_sizes
from onnxsmith.optimizer.dead_work.flow import Blocked, Flow, Tokens, Unmasked
from onnxsmith.optimizer.dead_work.packing import Packer


def pack_candidates(model: Model, by_sequence: bool) -> tuple[int, list[Blocked]]:
    """How many matrix products now skip padding, and what keeps the others from it."""
    packed, obstacles = 0, list[Blocked]()
    with sizes_of_full_inputs(model):
        for tokens in _candidates(model):
            try:
                packed += _pack(model, tokens, by_sequence)
            except Blocked as blocked:
                is_masked = any(value.shape == tokens for value in model.graph.inputs)
                if is_masked and not isinstance(blocked, Unmasked):
                    obstacles.append(blocked)
    return packed, obstacles


def other_obstacles(graph: Graph, has_padding: bool) -> list[Blocked]:
    """Why the analysis found no layer to start from, if users may have hoped for one."""
    masks = {value.shape for value in graph.inputs if value.rank == 2}
    for node in graph:
        shape = node.outputs[0].shape if node.op_type == "DynamicQuantizeLinear" else None
        if shape and len(shape) == 3 and shape[:2] in masks:
            return [Blocked("DynamicQuantizeLinear takes its scale from padding too")]
    if not has_padding:
        return []
    return [Blocked("no float layers were found whose every attention has the mask")]


def _pack(model: Model, tokens: Tokens, by_sequence: bool) -> int:
    with editing(model, "pack_tokens"):
        nodes = model.graph.nodes()
        flow = Flow(model.graph, tokens, input_sizes(model))
        if not flow.layers or not (flow.masks or flow.wipes):
            return 0
        return Packer(flow, by_sequence=by_sequence).run(nodes)


def _candidates(model: Model) -> list[Tokens]:
    """The sizes of the inputs that could be masks, and the first two of the matrix products."""
    products = (node.outputs[0] for node in model.graph if node.op_type == "MatMul")
    values = [x for x in model.graph.inputs if x.rank == 2] + [x for x in products if x.rank == 3]
    sizes = input_sizes(model)
    found = dict.fromkeys(Tokens(*shape_of(value)[:2]) for value in values)
    return [
        tokens
        for tokens in found
        if tokens.batch != 0 and tokens.length not in (0, 1) and all(map(sizes.can_compute, tokens))
    ]
