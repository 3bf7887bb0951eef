"""Which values of a model depend on a random operator."""

from __future__ import annotations

from onnxsmith import ops
from onnxsmith.ir import Graph, Model, Node, Value


def random_values(model: Model) -> set[Value]:
    """The values of the main graph whose elements vary from run to run."""
    functions = model.functions
    drawing: set[tuple[str, str, str]] = set()

    def draws(node: Node) -> bool:
        return ops.is_random(node) or node.op_identifier() in drawing

    while more := {
        key
        for key in functions.keys() - drawing
        if any(map(draws, functions[key].graph.all_nodes()))
    }:
        drawing |= more

    found: set[Value] = set()

    def visit(graph: Graph) -> None:
        for node in graph:
            for subgraph in node.subgraphs:
                visit(subgraph)
            reached = [value for value in node.inputs if value in found]
            if node.op_type in ("Shape", "Size"):
                reached = [value for value in reached if has_random_sizes(value)]
            elif node.op_type == "CastLike" and node.inputs[0] not in found:
                reached = []
            if node.op_type == "If" and not reached:
                ends = zip(node.outputs, *(subgraph.outputs for subgraph in node.subgraphs))
                found.update(output for output, *sides in ends if found.intersection(sides))
            elif (
                reached or draws(node) or any(found.intersection(g.outputs) for g in node.subgraphs)
            ):
                found.update(node.outputs)

    visit(model.graph)
    return found


def has_random_sizes(value: Value | None) -> bool:
    """Whether a random value's shape may be random as well, not being known from the inputs'."""
    if value is None or value.shape is None:
        return True
    return any(size is None or getattr(size, "anonymous", False) for size in value.shape)


def random_outputs(model: Model) -> dict[int, bool]:
    """The position of each random output, and whether its sizes are random too."""
    found = random_values(model)
    return {i: has_random_sizes(v) for i, v in enumerate(model.graph.outputs) if v in found}
