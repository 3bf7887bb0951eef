"""Respelling an operator for another opset version."""

from onnxsmith.ops.adapters import downgrades, expansions, moved_attributes, upgrades
from onnxsmith.ops.adapters.respell import adapt, modern

__all__ = ["adapt", "downgrades", "expansions", "modern", "moved_attributes", "upgrades"]
