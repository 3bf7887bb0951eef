"""The tensor types for annotations: `FLOAT`, `INT64` and the rest."""

from onnxsmith.language.types import TENSOR_TYPES, TensorType

globals().update(TENSOR_TYPES)
__all__ = ["TensorType", *TENSOR_TYPES]
