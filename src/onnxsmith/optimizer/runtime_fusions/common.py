"""ONNX Runtime's operator domain."""

from __future__ import annotations

from collections import Counter
from typing import Any

from onnxsmith.ir import DataType, Model, Value
from onnxsmith.ops import Opset

DOMAIN = "com.microsoft"
runtime = Opset(DOMAIN, 1)
KERNEL_TYPES = (DataType.FLOAT, DataType.FLOAT16)
_STANDARD_FUSED = {"Attention", "Gelu", "LayerNormalization", "RMSNormalization", "RotaryEmbedding"}


def typed(value: Value, like: Any, shape: Any = None) -> Value:
    """These operators have no schema here, so their outputs are given their types by hand."""
    value.dtype, value.shape = like.dtype, shape or like.shape
    return value


def fused_operators(model: Model) -> dict[str, int]:
    """How often the model uses each fused operator, ONNX Runtime's or standard."""
    nodes = model.graph.all_nodes()
    fused = (n.op_type for n in nodes if n.domain == DOMAIN or n.op_type in _STANDARD_FUSED)
    return dict(Counter(fused).most_common())
