"""The graph IR: models, graphs, nodes, values, types, dims and tensors, and their files."""

from onnxsmith._lazy import lazy_names

__getattr__, __dir__, __all__ = lazy_names(__name__)
