"""Rewriting what ONNX Runtime's own graph rewrites would miscompile in a default session.

Each rule's docstring names the runtime's rewrite, and says what that overlooks.
"""

from __future__ import annotations

from onnxsmith.ir import Model
from onnxsmith.optimizer.workarounds import arithmetic, layout, normalization, quantization
from onnxsmith.rewriter import Rewriter

RULES = [*arithmetic.RULES, *layout.RULES, *normalization.RULES, *quantization.RULES]


def avoid_miscompiles(model: Model) -> None:
    """Rewrite each hazard. This comes last, since the simplifying rules would undo it."""
    Rewriter(RULES, strict=False).run(model)
