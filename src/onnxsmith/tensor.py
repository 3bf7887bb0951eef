"""The tensor of eager mode, under the names that onnxscript uses."""

from onnxsmith.ops.runtime.eager import EagerTensor as Tensor

__all__ = ["Tensor"]
