"""Rules that replace an operator's spelled-out form by the operator."""

from onnxsmith.rewriter import Rule

STANDARD: list[Rule] = []
