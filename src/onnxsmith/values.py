"""Opsets, operators and functions, under the module name that onnxscript uses."""

from onnxsmith.language import OnnxFunction, TracedOnnxFunction
from onnxsmith.ops import Op, Opset

__all__ = ["OnnxFunction", "Op", "Opset", "TracedOnnxFunction"]
