"""Respelling what ONNX Runtime's own graph rewrites would miscompile in a default session."""

from __future__ import annotations

from onnxsmith.ir import Model
from onnxsmith.optimizer.workarounds import arithmetic
from onnxsmith.rewriter import Rewriter

RULES = [*arithmetic.RULES]


def avoid_miscompiles(model: Model) -> None:
    """Respell each hazard. This comes last, since the simplifying rules would undo it."""
    Rewriter(RULES, strict=False).run(model)
