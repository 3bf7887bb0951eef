"""What ONNX operators mean: schemas, the builder, adapters, shape inference and evaluation."""

from onnxsmith._lazy import lazy_names

__getattr__, __dir__, __all__ = lazy_names(__name__)
