"""ONNX Runtime's operator domain."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Sequence

from onnxsmith.ir import DataType, Dim, Graph, Model, Node, Value
from onnxsmith.ops import Opset
from onnxsmith.ops.kernels import RUNTIME_DOMAIN

DOMAIN = RUNTIME_DOMAIN
runtime = Opset(DOMAIN, 1)
KERNEL_TYPES = (DataType.FLOAT, DataType.FLOAT16)
PROBE_NAME = "attention kernel check"
_STANDARD_FUSED = {"Attention", "Gelu", "LayerNormalization", "RMSNormalization", "RotaryEmbedding"}


def typed(value: Value, like: Value, shape: Sequence[Dim | None] | None = None) -> Value:
    """These operators have no schema here, so their outputs are given their types by hand."""
    value.dtype, value.shape = like.dtype, tuple(shape) if shape else like.shape
    return value


def is_probe(node: Node) -> bool:
    """Whether the node tests the device, and is none of the model's layers."""
    return (node.name or "").startswith(PROBE_NAME)


def fused_operators(model: Model) -> dict[str, int]:
    """How often the model uses each fused operator, ONNX Runtime's or standard."""
    return dict(_fused_in(model.graph).most_common())


def _fused_in(graph: Graph) -> Counter[str]:
    fused = (n for n in graph if n.domain == DOMAIN or n.op_type in _STANDARD_FUSED)
    counts = Counter(node.op_type for node in fused if not is_probe(node))
    for node in graph:  # only one branch of an If runs
        counts += functools.reduce(operator.or_, map(_fused_in, node.subgraphs), Counter[str]())
    return counts
