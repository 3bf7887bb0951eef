"""Choosing what computes operators in eager mode."""

from onnxsmith.ops.runtime.evaluators import (
    Evaluator,
    OnnxReferenceRuntimeEvaluator,
    ORTEvaluator,
    default,
    default_as,
    set_default,
)

__all__ = [
    "Evaluator",
    "ORTEvaluator",
    "OnnxReferenceRuntimeEvaluator",
    "default",
    "default_as",
    "set_default",
]
