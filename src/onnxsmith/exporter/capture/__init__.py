"""Running a model on tensors without data, to record what it computes."""

from onnxsmith.exporter.capture import conjugates as conjugates
from onnxsmith.exporter.capture import packing as packing
from onnxsmith.exporter.capture import quantized as quantized
from onnxsmith.exporter.capture import questions as questions
from onnxsmith.exporter.capture import resizing as resizing
from onnxsmith.exporter.capture import strided as strided
from onnxsmith.exporter.capture.session import Trace, capture

__all__ = ["Trace", "capture"]
