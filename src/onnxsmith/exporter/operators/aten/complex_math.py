"""Making complex numbers, taking them apart, and their elementary functions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from onnxsmith.exporter.operators.aten.reductions import vector_norm
from onnxsmith.exporter.operators.aten.stable_math import hypot
from onnxsmith.exporter.operators.registry import aten, decomposes, lowers, result_dtype
from onnxsmith.exporter.operators.special.trigonometry import atan2, cosh, sinh
from onnxsmith.exporter.operators.support.broadcasting import broadcast_shape
from onnxsmith.exporter.operators.support.complex_value import Complex
from onnxsmith.exporter.operators.support.dtypes import cast, like
from onnxsmith.exporter.operators.support.numerics import (
    is_finite,
    nonzero_or_one,
    where,
    with_sign,
)
from onnxsmith.exporter.operators.support.shapes import expand
from onnxsmith.ir import Value
from onnxsmith.ops import op

Function = Callable[..., Any]


def _lowers(*operators: Any, **options: Any) -> Callable[[Function], Function]:
    return lowers(*operators, complex=True, **options)


_lowers(aten.view_as_complex, aten.view_as_complex_copy)(Complex.unpack)
_lowers(aten.view_as_real, aten.view_as_real_copy)(Complex.pack)
_lowers(aten.real)(lambda z: z.real)
_lowers(aten.imag)(lambda z: z.imag)
_lowers(aten.isnan)(lambda z: op.IsNaN(z.real) | op.IsNaN(z.imag))
_lowers(aten.isinf)(lambda z: op.IsInf(z.real) | op.IsInf(z.imag))
_lowers(aten.isfinite)(lambda z: is_finite(z.real) & is_finite(z.imag))
_lowers(aten.isreal)(lambda z: op.Equal(z.imag, 0))


@_lowers(aten.complex)
def from_parts(real: Value, imag: Value) -> Complex:
    sizes = broadcast_shape([real, imag])
    return Complex(expand(real, sizes), expand(imag, sizes))


@_lowers(aten.polar)
def polar(size: Value, angle: Value) -> Complex:
    return Complex(size * op.Cos(angle), size * op.Sin(angle))


@_lowers(aten.conj, aten._conj, aten.conj_physical, aten._conj_physical)
def conjugate(z: Complex) -> Complex:
    return Complex(z.real, -z.imag)


@decomposes(aten.vdot)
def vdot(a: Any, b: Any) -> Any:
    return a.conj().dot(b) if a.is_complex() else NotImplemented


@_lowers(aten.abs, aten.absolute)
def modulus(z: Complex) -> Value:
    return hypot(z.real, z.imag)


@_lowers(aten.angle)
def angle(z: Complex) -> Value:
    return atan2(z.imag, z.real)


@_lowers(aten.sgn)
def direction(z: Complex) -> Complex:
    size = nonzero_or_one(modulus(z))
    return z.map(lambda part: part / size)


@_lowers(aten.linalg_vector_norm, aten.norm)
def norm(z: Any, *args: Any, dtype: Any = None) -> Value:
    size = modulus(z) if isinstance(z, Complex) else z
    return vector_norm(cast(size, result_dtype()), *args)


def _operand(x: Any, other: Complex) -> Complex:
    """A tensor or a number, with parts of the same type as those of `other`."""
    parts = (x.real, x.imag) if isinstance(x, Complex | complex) else (x, 0)
    return Complex(*(like(part, other.real) for part in parts))


@_lowers(aten.eq, promote="common")
def equal(a: Complex, b: Any) -> Value:
    b = _operand(b, a)
    return op.Equal(a.real, b.real) & op.Equal(a.imag, b.imag)


_lowers(aten.ne, aten.not_equal, promote="common")(lambda a, b: ~equal(a, b))


def _product(a: Complex, b: Complex) -> Complex:
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


@_lowers(aten.div, aten.divide, aten.true_divide, promote="result", keep=("other",))
def divide(a: Complex, b: Any, *, rounding_mode: None = None) -> Complex:
    if not isinstance(b, Complex | complex):
        return a.map(lambda part: part / like(b, part))
    b = _operand(b, a)
    unit = op.Max(op.Abs(b.real), op.Abs(b.imag))  # so that no square overflows
    is_zero = op.Equal(unit, 0)
    scaled = Complex(where(is_zero, 1, b.real / unit), where(is_zero, 0, b.imag / unit))
    size = b.real * scaled.real + b.imag * scaled.imag
    return _product(a, conjugate(scaled)).map(lambda part: part / size)


@_lowers(aten.reciprocal)
def reciprocal(z: Complex) -> Complex:
    return divide(_operand(1, z), z)


@_lowers(aten.exp)
def exp(z: Complex) -> Complex:
    turned = polar(op.Exp(z.real), z.imag)
    return Complex(turned.real, op.Where(op.Equal(z.imag, 0), z.imag, turned.imag))  # not inf * 0


@_lowers(aten.log)
def log(z: Complex) -> Complex:
    return Complex(op.Log(modulus(z)), angle(z))


_lowers(aten.log2)(lambda z: divide(log(z), math.log(2)))
_lowers(aten.log10)(lambda z: divide(log(z), math.log(10)))


@_lowers(aten.sqrt)
def sqrt(z: Complex) -> Complex:
    large = op.Sqrt(modulus(z) / 2 + op.Abs(z.real) / 2)
    small, is_left = op.Abs(z.imag) / nonzero_or_one(large * 2), z.real < 0
    return Complex(
        op.Where(is_left, small, large), with_sign(op.Where(is_left, large, small), z.imag)
    )


_lowers(aten.rsqrt)(lambda z: reciprocal(sqrt(z)))
_lowers(aten.square)(lambda z: _product(z, z))


@_lowers(aten.pow, promote="result")
def power(base: Any, exponent: Any) -> Complex:
    if not isinstance(base, Complex):
        base = _operand(base, exponent)
    elif isinstance(exponent, int | float) and exponent in (1, 2, 3):
        return functools.reduce(_product, [base] * int(exponent))
    exponent = _operand(exponent, base)
    result, at_zero = exp(_product(log(base), exponent)), equal(base, 0) & (exponent.real > 0)
    is_one = equal(exponent, 0)
    return Complex(
        where(is_one, 1, where(at_zero, 0, result.real)), where(is_one | at_zero, 0, result.imag)
    )


@_lowers(aten.sinh)
def _sinh(z: Complex) -> Complex:
    return Complex(sinh(z.real) * op.Cos(z.imag), cosh(z.real) * op.Sin(z.imag))


@_lowers(aten.cosh)
def _cosh(z: Complex) -> Complex:
    return Complex(cosh(z.real) * op.Cos(z.imag), sinh(z.real) * op.Sin(z.imag))


@_lowers(aten.tanh)
def _tanh(z: Complex) -> Complex:
    """Both sides of sinh / cosh are divided by cosh of the real part, which may overflow."""
    slope, cos, sin = op.Tanh(z.real), op.Cos(z.imag), op.Sin(z.imag)
    return divide(Complex(slope * cos, sin), Complex(cos, slope * sin))


def _times_i(z: Complex) -> Complex:
    return Complex(-z.imag, z.real)


def _over_i(z: Complex) -> Complex:
    return Complex(z.imag, -z.real)


_lowers(aten.sin)(lambda z: _over_i(_sinh(_times_i(z))))
_lowers(aten.cos)(lambda z: _cosh(_times_i(z)))
_lowers(aten.tan)(lambda z: _over_i(_tanh(_times_i(z))))
