"""Rules that replace an operator's formula by the operator."""

from onnxsmith.optimizer.fusions import activations, attention, normalization, rotary
from onnxsmith.rewriter import Rule

# Each rule runs only where the model's opset has the operator that it builds.
STANDARD: list[Rule] = [*activations.RULES, *normalization.RULES, *rotary.RULES, *attention.RULES]
