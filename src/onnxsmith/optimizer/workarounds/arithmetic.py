"""Elementwise arithmetic that the runtime fuses wrongly."""

from __future__ import annotations

from onnxsmith.ir import Value
from onnxsmith.ops import op
from onnxsmith.rewriter import rule, single_element


@rule(lambda one, n, x: op.Div(one, n) * x, since=12)
def keep_integer_reciprocal(one: Value, n: Value, x: Value) -> Value | None:
    """DivMulFusion makes (1 / n) * x into x / n, for integers too."""
    if not (one.dtype and one.dtype.is_integer()) or single_element(one) != 1:
        return None
    return op.Max(op.Div(one, n)) * x


RULES = [keep_integer_reciprocal]
