"""Bessel and Airy functions. Each is split into its singular or growing part and a smooth rest."""

from __future__ import annotations

import math

from onnxsmith.exporter.operators.registry import aten
from onnxsmith.exporter.operators.special.approximation import (
    ChebyshevFit,
    TensorFunction,
    lowers_in_floats,
)
from onnxsmith.exporter.operators.support.numerics import INF, polynomial, where
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.ir import Value
from onnxsmith.ops import op

# Where each kind changes from its form about 0 to its form in 1 / x.
_I_FAR, _K_FAR, _J_FAR, _AIRY_FAR = 8, 2, 5, 8


def _of_square(function: TensorFunction, end: float) -> ChebyshevFit:
    return ChebyshevFit(lambda square: function(square.sqrt()), 0, end * end)


def _of_reciprocal(function: TensorFunction, start: float) -> ChebyshevFit:
    return ChebyshevFit(lambda reciprocal: function(1 / reciprocal), 0, 1 / start)


def _register_modified(order: int) -> None:
    """Register I and K of order 0 or 1."""
    scaled_i = getattr(torch.special, f"i{order}e")
    scaled_k = getattr(torch.special, f"scaled_modified_bessel_k{order}")
    sign = 1 if order else -1

    def plain_i(x: torch.Tensor) -> torch.Tensor:
        return scaled_i(x) * x.exp()

    near_i = _of_square(lambda x: plain_i(x) / x**order, _K_FAR)
    middle_i = ChebyshevFit(lambda x: scaled_i(x) / x**order, 0, _I_FAR)
    far_i = _of_reciprocal(lambda x: scaled_i(x) * x.sqrt(), _I_FAR)
    near_k = _of_square(
        lambda x: (scaled_k(x) / x.exp() - sign * x.log() * plain_i(x)) * x**order, _K_FAR
    )
    far_k = _of_reciprocal(lambda x: scaled_k(x) * x.sqrt(), _K_FAR)

    @lowers_in_floats(getattr(aten, f"special_i{order}e"))
    def first_scaled(x: Value) -> Value:
        size = op.Abs(x)
        near, far = middle_i(size), far_i(1 / size) / op.Sqrt(size)
        is_far = size > _I_FAR
        if order == 1:  # an odd function
            far, near = far * op.Sign(x), near * x
        return op.Where(is_far, far, near)

    aliases = [aten.special_i1] if order else [aten.i0, aten.special_i0]

    @lowers_in_floats(getattr(aten, f"special_modified_bessel_i{order}"), *aliases)
    def first(x: Value) -> Value:
        return first_scaled(x) * op.Exp(op.Abs(x))

    @lowers_in_floats(getattr(aten, f"special_scaled_modified_bessel_k{order}"))
    def second_scaled(x: Value) -> Value:
        regular, singular = near_k(x * x), op.Log(x) * near_i(x * x)
        near = regular / x + singular * x if order else regular - singular
        near = where(op.Equal(x, 0), INF, near * op.Exp(x))
        return op.Where(x > _K_FAR, far_k(1 / x) / op.Sqrt(x), near)

    @lowers_in_floats(getattr(aten, f"special_modified_bessel_k{order}"))
    def second(x: Value) -> Value:
        return second_scaled(x) * op.Exp(-x)


def _register_ordinary(order: int) -> None:
    """Register J and Y of order 0 or 1. Far out they are a cos(x) + b sin(x), a and b smooth."""
    j, y = (getattr(torch.special, f"bessel_{kind}{order}") for kind in "jy")
    near_j = _of_square(lambda x: j(x) / x**order, _J_FAR)
    near_y = _of_square(lambda x: (y(x) - 2 / math.pi * x.log() * j(x)) * x**order, _J_FAR)
    far_a = _of_reciprocal(lambda x: (j(x) * x.cos() + y(x) * x.sin()) * x.sqrt(), _J_FAR)
    far_b = _of_reciprocal(lambda x: (j(x) * x.sin() - y(x) * x.cos()) * x.sqrt(), _J_FAR)

    def far(size: Value, along_a: Value, along_b: Value) -> Value:
        return (far_a(1 / size) * along_a + far_b(1 / size) * along_b) / op.Sqrt(size)

    @lowers_in_floats(getattr(aten, f"special_bessel_j{order}"))
    def first(x: Value) -> Value:
        size = op.Abs(x)
        near, wave = near_j(x * x), far(size, op.Cos(size), op.Sin(size))
        is_far = size > _J_FAR
        if order == 1:  # an odd function
            wave, near = wave * op.Sign(x), near * x
        return op.Where(is_far, wave, near)

    @lowers_in_floats(getattr(aten, f"special_bessel_y{order}"))
    def second(x: Value) -> Value:
        regular, singular = near_y(x * x), op.Log(x) * near_j(x * x) * (2 / math.pi)
        near = where(
            op.Equal(x, 0), -INF, regular / x + singular * x if order else regular + singular
        )
        return op.Where(x > _J_FAR, far(x, op.Sin(x), -op.Cos(x)), near)


for _order in (0, 1):
    _register_modified(_order)
    _register_ordinary(_order)


@lowers_in_floats(aten.special_spherical_bessel_j0)
def spherical_j0(x: Value) -> Value:
    return where(op.IsInf(x), 0, where(op.Equal(x, 0), 1, op.Sin(x) / x))


_AIRY_SEAM = -2.09  # torch's own function has a small step here, which no one fit would follow
_AIRY_LEFT = ChebyshevFit(torch.special.airy_ai, -_AIRY_FAR, _AIRY_SEAM)
_AIRY_MIDDLE = ChebyshevFit(torch.special.airy_ai, _AIRY_SEAM, 0)
_LOG_AIRY_RIGHT = ChebyshevFit(lambda x: torch.special.airy_ai(x).log(), 0, _AIRY_FAR)


@lowers_in_floats(aten.special_airy_ai)
def airy_ai(x: Value) -> Value:
    """Far from 0, the asymptotic series 9.7.5 and 9.7.9 of NIST's DLMF."""
    terms = [1.0]
    for k in range(1, 16):
        terms.append(terms[-1] * (6 * k - 5) * (6 * k - 1) / (72 * k))
    size = op.Abs(x)
    zeta, scale = size * op.Sqrt(size) * (2 / 3), op.Sqrt(op.Sqrt(size) * math.pi)
    decay = op.Exp(-zeta) / 2 * polynomial(-1 / zeta, terms)
    even, odd = (polynomial(-1 / (zeta * zeta), terms[start::2]) for start in (0, 1))
    wave = op.Cos(zeta - math.pi / 4) * even + op.Sin(zeta - math.pi / 4) * odd / zeta
    far = op.Where(x > 0, decay, wave) / scale + (x - x)  # torch gives NaN at both infinities
    left = op.Where(x < _AIRY_SEAM, _AIRY_LEFT(x), _AIRY_MIDDLE(x))
    near = op.Where(x > 0, op.Exp(_LOG_AIRY_RIGHT(x)), left)
    return op.Where(size > _AIRY_FAR, far, near)
