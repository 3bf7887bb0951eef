"""ONNX functions and models in ordinary Python, and back."""

from onnxsmith.language.builder import ModelBuilder
from onnxsmith.language.decompiler import decompile
from onnxsmith.language.foreign import call_function
from onnxsmith.language.function import OnnxFunction, graph, script, traced
from onnxsmith.language.weights import load_weights

__all__ = [
    "ModelBuilder",
    "OnnxFunction",
    "call_function",
    "decompile",
    "graph",
    "load_weights",
    "script",
    "traced",
]
