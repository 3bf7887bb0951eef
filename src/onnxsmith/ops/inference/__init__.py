"""Symbolic type and shape inference."""

from onnxsmith.ops.inference import control, elementwise, indexing, layout, linear, spatial
from onnxsmith.ops.inference.model import infer_shapes
from onnxsmith.ops.inference.node import infer_node
from onnxsmith.ops.inference.rules import elements

__all__ = [
    "control",
    "elements",
    "elementwise",
    "indexing",
    "infer_node",
    "infer_shapes",
    "layout",
    "linear",
    "spatial",
]
