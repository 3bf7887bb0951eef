"""The error function, the normal distribution and their inverses."""

from __future__ import annotations

import math

from onnxsmith.exporter.operators.registry import aten, lowers
from onnxsmith.exporter.operators.special.approximation import ChebyshevFit, lowers_in_floats
from onnxsmith.exporter.operators.support.numerics import INF, where, with_sign
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.ir import DataType, Value
from onnxsmith.ops import op

_ROOT_2 = math.sqrt(2)
_CENTRE = 0.75  # erfinv has one fit within this of 0, and another for its tails


def _tail_ratio(log_root: torch.Tensor) -> torch.Tensor:
    root = log_root.exp()
    return -torch.special.ndtri((-root * root).exp() / 2) / _ROOT_2 / root


_ERF = ChebyshevFit(lambda square: square.sqrt().erf() / square.sqrt(), 0, 1)
_ERFCX = ChebyshevFit(lambda u: torch.special.erfcx(4 / u - 4) / u, 0, 1)
_ERFINV = ChebyshevFit(lambda square: square.sqrt().erfinv() / square.sqrt(), 0, _CENTRE**2)
_ERFINV_TAIL = ChebyshevFit(_tail_ratio, 0.16, 3.28)


def _scaled_tail(x: Value) -> Value:
    """erfcx(|x|)."""
    u = 4 / (op.Abs(x) + 4)
    return _ERFCX(u) * u


@lowers(aten.erf, aten.special_erf, promote="result")
def erf(x: Value) -> Value:
    if x.dtype != DataType.DOUBLE:
        return op.Erf(x)
    return op.Where(op.Abs(x) > 1, 1 - erfc(x), x * _ERF(x * x))


@lowers_in_floats(aten.erfc, aten.special_erfc)
def erfc(x: Value) -> Value:
    tail = op.Exp(-x * x) * _scaled_tail(x)
    return op.Where(x < 0, 2 - tail, tail)


@lowers_in_floats(aten.special_erfcx)
def erfcx(x: Value) -> Value:
    tail = _scaled_tail(x)
    return op.Where(x < 0, 2 * op.Exp(x * x) - tail, tail)


@lowers_in_floats(aten.special_ndtr)
def ndtr(x: Value) -> Value:
    return erfc(x / -_ROOT_2) / 2


@lowers_in_floats(aten.special_log_ndtr)
def log_ndtr(x: Value) -> Value:
    tail, exponent = _scaled_tail(x / _ROOT_2) / 2, x / -2 * x
    return op.Where(x < 0, op.Log(tail) + exponent, op.Log1p(-tail * op.Exp(exponent)))


def _inverse(x: Value, gap: Value) -> Value:
    """erfinv(x), given 1 - |x| too, which the caller may know more exactly."""
    root = op.Sqrt(-op.Log(gap))
    tail = where(op.Equal(gap, 0), INF, root * _ERFINV_TAIL(op.Log(root)))
    return op.Where(gap < 1 - _CENTRE, with_sign(tail, x), x * _ERFINV(x * x))


@lowers_in_floats(aten.erfinv, aten.special_erfinv)
def erfinv(x: Value) -> Value:
    return _inverse(x, 1 - op.Abs(x))


@lowers_in_floats(aten.special_ndtri)
def ndtri(p: Value) -> Value:
    return _inverse(2 * p - 1, 2 * op.Min(p, 1 - p)) * _ROOT_2
