"""Functions whose plain formula would overflow, or give NaN at 0 or at infinity."""

from __future__ import annotations

import math

from onnxsmith.exporter.operators.registry import Scalar, aten, lowers, result_dtype
from onnxsmith.exporter.operators.support.dtypes import cast, cast_like, widen, widens_halves
from onnxsmith.exporter.operators.support.numerics import INF, log1p_exp, where
from onnxsmith.ir import Value
from onnxsmith.ops import Op, op


def _gap(a: Value, b: Value) -> Value:
    """-|a - b|, which is 0 between equal infinities."""
    return where(op.Equal(a, b), 0, -op.Abs(a - b))


@lowers(aten.logaddexp, promote="result")
@widens_halves
def logaddexp(a: Value, b: Value) -> Value:
    return op.Max(a, b) + log1p_exp(_gap(a, b))


@lowers(aten.logaddexp2, promote="result")
@widens_halves
def logaddexp2(a: Value, b: Value) -> Value:
    return op.Max(a, b) + log1p_exp(_gap(a, b) * math.log(2)) / math.log(2)


@lowers(aten.hypot, promote="result")
@widens_halves
def hypot(a: Value, b: Value) -> Value:
    """Scaled by the larger side, whose square might overflow."""
    a, b = op.Abs(a), op.Abs(b)
    large = op.Max(a, b)
    ratio = where(op.Equal(large, 0), 0, op.Min(a, b) / large)
    return where(op.IsInf(a) | op.IsInf(b), INF, large * op.Sqrt(ratio * ratio + 1))


@lowers(aten.xlogy, aten.special_xlogy)
def xlogy(x: Scalar, y: Scalar, log: Op = op.Log) -> Value:
    x, y = (widen(cast(operand, result_dtype())) for operand in (x, y))
    return where(op.Equal(x, 0) & ~op.IsNaN(y), 0, x * log(y))


lowers(aten.special_xlog1py)(lambda x, y: xlogy(x, y, op.Log1p))


@lowers(aten.logit, aten.special_logit, promote="result")
@widens_halves
def logit(x: Value, eps: float | None) -> Value:
    if eps is not None and eps >= 0:
        x = where(x < eps, eps, where(x > 1 - cast_like(eps, x), 1 - cast_like(eps, x), x))
    return op.Log(x / (1 - x))


@lowers(aten.special_entr, promote="result")
@widens_halves
def entropy(x: Value) -> Value:
    return where(x < 0, -INF, where(op.Equal(x, 0), 0, -x * op.Log(x)))
