"""PyTorch to ONNX: capture, lowering, dynamic shapes and `Program`."""

from onnxsmith.exporter.api import export
from onnxsmith.exporter.inputs.dynamic_shapes import (
    from_dynamic_axes_to_dynamic_shapes,
    from_dynamic_shapes_to_dynamic_axes,
    infer_dynamic_shapes,
)
from onnxsmith.exporter.nodes import symbolic, symbolic_multi_out
from onnxsmith.exporter.program import Program
from onnxsmith.exporter.replacement import replace_torch_onnx

__all__ = [
    "Program",
    "export",
    "from_dynamic_axes_to_dynamic_shapes",
    "from_dynamic_shapes_to_dynamic_axes",
    "infer_dynamic_shapes",
    "replace_torch_onnx",
    "symbolic",
    "symbolic_multi_out",
]
