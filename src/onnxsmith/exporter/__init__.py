"""PyTorch to ONNX: capture, lowering, dynamic shapes and `Program`."""

from onnxsmith.exporter.api import export
from onnxsmith.exporter.inputs.dynamic_shapes import (
    from_dynamic_axes_to_dynamic_shapes,
    from_dynamic_shapes_to_dynamic_axes,
    infer_dynamic_shapes,
)
from onnxsmith.exporter.nodes import symbolic, symbolic_multi_out
from onnxsmith.exporter.program import Program

__all__ = [
    "Program",
    "export",
    "from_dynamic_axes_to_dynamic_shapes",
    "from_dynamic_shapes_to_dynamic_axes",
    "infer_dynamic_shapes",
    "symbolic",
    "symbolic_multi_out",
]
