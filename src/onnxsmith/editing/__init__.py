"""Everyday edits of ONNX models, and joining them. Each result is verified against its sources."""

from onnxsmith.editing.edits import edit
from onnxsmith.editing.merging import merge
from onnxsmith.editing.sources import Edited

__all__ = ["Edited", "edit", "merge"]
