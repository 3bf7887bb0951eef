"""ONNX functions and models in ordinary Python, and back."""

from onnxsmith._lazy import lazy_names

__getattr__, __dir__, __all__ = lazy_names(__name__)
