"""Running a model on tensors without data, to record what it computes."""

from onnxsmith.exporter.capture.session import capture

__all__ = ["capture"]
