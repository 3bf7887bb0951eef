"""Which nodes draw random numbers, and so must be neither folded nor merged."""

from __future__ import annotations

from onnxsmith.ir import Node
from onnxsmith.ops.inference.rules import constant_of

_RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike"}
    | {"RandomUniform", "RandomUniformLike"}
)


def is_random(node: Node) -> bool:
    """Whether the node, or one in its subgraphs, may give other results on each run."""
    if node.subgraphs:
        return any(is_random(inner) for graph in node.subgraphs for inner in graph)
    if node.op_type == "Dropout" and node.input(2) is not None:
        training = constant_of(node.inputs[2])
        return training is None or bool(training.numpy().any())
    return node.op_type in _RANDOM or (bool(node.domain) and "Dropout" in node.op_type)
