"""The element types for which a fused operator may stand in for its parts."""

from onnxsmith.ir import DataType

# Fused operators hold their parameters, and may compute, in float32: float64 would lose digits.
FUSED_TYPES = (DataType.FLOAT, DataType.FLOAT16, DataType.BFLOAT16)
