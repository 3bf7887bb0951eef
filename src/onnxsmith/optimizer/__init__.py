"""Making a model smaller and faster without changing what it computes."""

from onnxsmith.optimizer.inlining import InlinePass, inline
from onnxsmith.optimizer.pipeline import OptimizePass, optimize, rule_names

__all__ = ["InlinePass", "OptimizePass", "inline", "optimize", "rule_names"]
