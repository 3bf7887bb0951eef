"""Elementary functions and rounding."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from onnxsmith.exporter.operators.registry import aten, lowers
from onnxsmith.exporter.operators.support.dtypes import (
    dtype_of,
    finfo,
    is_bool,
    is_float,
    like,
    widen,
    widened,
)
from onnxsmith.exporter.operators.support.numerics import trunc, where
from onnxsmith.ir import Value
from onnxsmith.ops import op

Unary = Callable[[Value], Value]


def _unary(function: Unary, *operators: Any) -> None:
    lowers(*operators, promote="result")(function)


def _rounding(function: Unary, *operators: Any) -> None:
    lowers(*operators)(lambda x: function(x) if is_float(x) else x)


_unary(op.Exp, aten.exp)
_unary(op.Log, aten.log)
_unary(op.Expm1, aten.expm1, aten.special_expm1)
_unary(op.Log1p, aten.log1p, aten.special_log1p)
_unary(op.Sqrt, aten.sqrt)
_unary(op.Reciprocal, aten.reciprocal)
_unary(op.Sin, aten.sin)
_unary(op.Cos, aten.cos)
_unary(op.Tanh, aten.tanh)
_unary(lambda x: op.Reciprocal(op.Sqrt(x)), aten.rsqrt)
_unary(lambda x: op.Pow(like(2, x), x), aten.exp2, aten.special_exp2)
_unary(widened(lambda x: x * (math.pi / 180)), aten.deg2rad)
_unary(widened(lambda x: x * (180 / math.pi)), aten.rad2deg)
_rounding(op.Floor, aten.floor)
_rounding(op.Ceil, aten.ceil)
_rounding(op.Round, aten.round.default)
_rounding(trunc, aten.trunc, aten.fix)
lowers(aten.frac)(lambda x: x - trunc(x))
lowers(aten.abs, aten.absolute)(op.Abs)


@lowers(aten.neg, aten.negative)
def neg(x: Value) -> Value:
    return -x if dtype_of(x).is_signed() else 0 - x


@lowers(aten.sign, aten.sgn)
def sign(x: Value) -> Value:
    if is_float(x):  # Sign keeps NaN, and torch gives 0
        return where(op.IsNaN(x), 0, op.Sign(x))
    return x if is_bool(x) else op.Sign(x)


@lowers(aten.angle, promote="result")
def angle(x: Value) -> Value:
    return op.Where(op.IsNaN(x), x, where(x < 0, math.pi, 0, x.dtype))


@lowers(aten.round.decimals)
@widened
def round_to(x: Value, *, decimals: int) -> Value:
    if not is_float(x):
        return x
    scale = 10.0 ** abs(decimals)
    return op.Round(x * scale) / scale if decimals >= 0 else op.Round(x / scale) * scale


def _logarithm(base: int) -> Unary:
    def logarithm(x: Value) -> Value:
        """Exact at the powers of the base, so that floor and ceil of it are right."""
        reach = int(-math.log(float(finfo(x := widen(x)).tiny), base))
        whole = op.Clip(op.Round(op.Log(x) / math.log(base)), -reach, reach)
        return whole + op.Log(x / op.Pow(like(base, x), whole)) / math.log(base)

    return logarithm


_unary(_logarithm(2), aten.log2)
_unary(_logarithm(10), aten.log10)
