"""Run two NumPy callables on the same inputs; find where they first differ."""

from onnxsmith._lazy import lazy_names

__getattr__, __dir__, __all__ = lazy_names(__name__)
