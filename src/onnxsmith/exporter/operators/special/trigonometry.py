"""The circular and hyperbolic functions for which ONNX Runtime has only float32 kernels."""

from __future__ import annotations

import math
from collections.abc import Callable

from onnxsmith.exporter.operators.registry import OperatorKey, aten, lowers
from onnxsmith.exporter.operators.special.approximation import ChebyshevFit, lowers_in_floats
from onnxsmith.exporter.operators.support.dtypes import widens_halves
from onnxsmith.exporter.operators.support.numerics import sign_bit, where, with_sign
from onnxsmith.ir import DataType, Value
from onnxsmith.ops import op

Unary = Callable[[Value], Value]

_ATAN = ChebyshevFit(lambda square: square.sqrt().atan() / square.sqrt(), 0, 1)
_HUGE = 1e9  # beyond this, x * x + 1 is x * x


def _register_by_dtype(single: Unary, double: Unary, *operators: OperatorKey) -> Unary:
    @lowers(*operators, promote="result")
    def function(x: Value) -> Value:
        return double(x) if x.dtype == DataType.DOUBLE else single(x)

    return function


def _atan(x: Value) -> Value:
    size = op.Abs(x)
    ratio = op.Min(size, 1 / size)
    angle = ratio * _ATAN(ratio * ratio)
    return with_sign(op.Where(size > 1, math.pi / 2 - angle, angle), x)


def _acos(x: Value) -> Value:
    return 2 * _atan(op.Sqrt(1 - x) / op.Sqrt(1 + x))


def _asinh(x: Value) -> Value:
    size = op.Abs(x)
    moderate = op.Log1p(size + x * x / (op.Sqrt(x * x + 1) + 1))
    return with_sign(op.Where(size > _HUGE, op.Log(size) + math.log(2), moderate), x)


def _acosh(x: Value) -> Value:
    moderate = op.Log1p(x - 1 + op.Sqrt(x - 1) * op.Sqrt(x + 1))
    return op.Where(x > _HUGE, op.Log(x) + math.log(2), moderate)


def _cosh(x: Value) -> Value:
    root = op.Exp(op.Abs(x) / 2)  # exp(x) overflows a little before cosh(x) does
    return root / 2 * root + 0.5 / root / root


atan = _register_by_dtype(op.Atan, _atan, aten.atan, aten.arctan)
asin = _register_by_dtype(
    op.Asin, lambda x: _atan(x / op.Sqrt((1 - x) * (1 + x))), aten.asin, aten.arcsin
)
acos = _register_by_dtype(op.Acos, _acos, aten.acos, aten.arccos)
tan = _register_by_dtype(op.Tan, lambda x: op.Sin(x) / op.Cos(x), aten.tan)
cosh = _register_by_dtype(op.Cosh, _cosh, aten.cosh)
sinh = _register_by_dtype(op.Sinh, lambda x: _cosh(x) * op.Tanh(x), aten.sinh)
asinh = _register_by_dtype(op.Asinh, _asinh, aten.asinh, aten.arcsinh)
acosh = _register_by_dtype(op.Acosh, _acosh, aten.acosh, aten.arccosh)
atanh = _register_by_dtype(
    op.Atanh, lambda x: (op.Log1p(x) - op.Log1p(-x)) / 2, aten.atanh, aten.arctanh
)


@lowers(aten.atan2, aten.arctan2, promote="result")
@widens_halves
def atan2(y: Value, x: Value) -> Value:
    rise, run = op.Abs(y), op.Abs(x)
    slope = where(op.Equal(rise, run), op.Sign(rise), rise / run)  # 0/0 is 0 here, and inf/inf 1
    angle = atan(slope)
    return with_sign(op.Where(sign_bit(x), math.pi - angle, angle), y)


def sin_pi(x: Value) -> Value:
    """sin(pi * x), exactly 0 at whole numbers."""
    whole = op.Round(x)
    return op.Sin((x - whole) * math.pi) * (1 - 2 * op.Abs(op.Mod(whole, 2, fmod=1)))


@lowers_in_floats(aten.sinc, aten.special_sinc)
def sinc(x: Value) -> Value:
    return where(op.Equal(x, 0), 1, sin_pi(x) / (x * math.pi))
