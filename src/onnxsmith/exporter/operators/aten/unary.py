"""Elementary functions and rounding."""

from __future__ import annotations

import math
from collections.abc import Callable

from onnxsmith.exporter.operators.registry import OperatorKey, aten, lowers
from onnxsmith.exporter.operators.support.dtypes import (
    cast_like,
    dtype_of,
    finfo,
    is_bool,
    is_float,
    widen,
    widens_halves,
)
from onnxsmith.exporter.operators.support.numerics import trunc, where
from onnxsmith.ir import Value
from onnxsmith.ops import op

Unary = Callable[[Value], Value]


def _register_unary(function: Unary, *operators: OperatorKey) -> None:
    lowers(*operators, promote="result")(function)


def _register_rounding(function: Unary, *operators: OperatorKey) -> None:
    lowers(*operators)(lambda x: function(x) if is_float(x) else x)


_register_unary(op.Exp, aten.exp)
_register_unary(op.Log, aten.log)
_register_unary(op.Expm1, aten.expm1, aten.special_expm1)
_register_unary(op.Log1p, aten.log1p, aten.special_log1p)
_register_unary(op.Sqrt, aten.sqrt)
_register_unary(op.Reciprocal, aten.reciprocal)
_register_unary(op.Sin, aten.sin)
_register_unary(op.Cos, aten.cos)
_register_unary(op.Tanh, aten.tanh)
_register_unary(lambda x: op.Reciprocal(op.Sqrt(x)), aten.rsqrt)
_register_unary(lambda x: op.Pow(cast_like(2, x), x), aten.exp2, aten.special_exp2)
_register_unary(widens_halves(lambda x: x * (math.pi / 180)), aten.deg2rad)
_register_unary(widens_halves(lambda x: x * (180 / math.pi)), aten.rad2deg)
_register_rounding(op.Floor, aten.floor)
_register_rounding(op.Ceil, aten.ceil)
_register_rounding(op.Round, aten.round.default)
_register_rounding(trunc, aten.trunc, aten.fix)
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
@widens_halves
def round_to(x: Value, *, decimals: int) -> Value:
    if not is_float(x):
        return x
    scale = 10.0 ** abs(decimals)
    return op.Round(x * scale) / scale if decimals >= 0 else op.Round(x / scale) * scale


def _logarithm(base: int) -> Unary:
    def logarithm(x: Value) -> Value:
        """Exact at the powers of the base, so that floor and ceil of it are right."""
        x = widen(x)
        reach = int(-math.log(float(finfo(x).tiny), base))
        whole = op.Clip(op.Round(op.Log(x) / math.log(base)), -reach, reach)
        return whole + op.Log(x / op.Pow(cast_like(base, x), whole)) / math.log(base)

    return logarithm


_register_unary(_logarithm(2), aten.log2)
_register_unary(_logarithm(10), aten.log10)
