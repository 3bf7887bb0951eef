"""Making complex numbers, taking them apart, and their elementary functions."""

from __future__ import annotations

import functools
import math
from typing import TypeAlias

from onnxsmith.exporter.operators.aten.reductions import vector_norm
from onnxsmith.exporter.operators.aten.stable_math import hypot
from onnxsmith.exporter.operators.complex_value import Complex
from onnxsmith.exporter.operators.registry import Scalar, aten, decomposes, lowers, result_dtype
from onnxsmith.exporter.operators.special.trigonometry import atan2, cosh, sinh
from onnxsmith.exporter.operators.support.axis_reductions import Axes
from onnxsmith.exporter.operators.support.broadcasting import broadcast_shape
from onnxsmith.exporter.operators.support.dtypes import cast, cast_like
from onnxsmith.exporter.operators.support.numerics import (
    is_finite,
    nonzero_or_one,
    where,
    with_sign,
)
from onnxsmith.exporter.operators.support.shapes import expand
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.ir import DataType, Value
from onnxsmith.ops import op

ComplexOperand: TypeAlias = Complex | complex | Scalar


_lowers_complex = functools.partial(lowers, complex=True)


_lowers_complex(aten.view_as_complex, aten.view_as_complex_copy)(Complex.unpack)
_lowers_complex(aten.view_as_real, aten.view_as_real_copy)(Complex.pack)
_lowers_complex(aten.real)(lambda z: z.real)
_lowers_complex(aten.imag)(lambda z: z.imag)
_lowers_complex(aten.isnan)(lambda z: op.IsNaN(z.real) | op.IsNaN(z.imag))
_lowers_complex(aten.isinf)(lambda z: op.IsInf(z.real) | op.IsInf(z.imag))
_lowers_complex(aten.isfinite)(lambda z: is_finite(z.real) & is_finite(z.imag))
_lowers_complex(aten.isreal)(lambda z: op.Equal(z.imag, 0))


@_lowers_complex(aten.complex)
def from_parts(real: Value, imag: Value) -> Complex:
    sizes = broadcast_shape([real, imag])
    return Complex(expand(real, sizes), expand(imag, sizes))


@_lowers_complex(aten.polar)
def polar(size: Value, angle: Value) -> Complex:
    return Complex(size * op.Cos(angle), size * op.Sin(angle))


@_lowers_complex(aten.conj, aten._conj, aten.conj_physical, aten._conj_physical)
def conjugate(z: Complex) -> Complex:
    return Complex(z.real, -z.imag)


@decomposes(aten.vdot)
def vdot(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a.conj().dot(b) if a.is_complex() else NotImplemented


@_lowers_complex(aten.abs, aten.absolute)
def modulus(z: Complex) -> Value:
    return hypot(z.real, z.imag)


@_lowers_complex(aten.angle)
def angle(z: Complex) -> Value:
    return atan2(z.imag, z.real)


@_lowers_complex(aten.sgn)
def direction(z: Complex) -> Complex:
    size = nonzero_or_one(modulus(z))
    return z.map(lambda part: part / size)


@_lowers_complex(aten.linalg_vector_norm, aten.norm)
def norm(
    z: Value | Complex,
    order: Scalar | None = None,
    dim: Axes = None,
    keepdim: bool = False,
    *,
    dtype: DataType | None = None,
) -> Value:
    size = modulus(z) if isinstance(z, Complex) else z
    return vector_norm(cast(size, result_dtype()), order, dim, keepdim)


def _operand(x: ComplexOperand, other: Complex) -> Complex:
    """A tensor or a number, with parts of the same type as those of `other`."""
    real, imag = (x.real, x.imag) if isinstance(x, Complex | complex) else (x, 0)
    return Complex(cast_like(real, other.real), cast_like(imag, other.real))


@_lowers_complex(aten.eq, promote="common")
def equal(a: Complex, b: ComplexOperand) -> Value:
    b = _operand(b, a)
    return op.Equal(a.real, b.real) & op.Equal(a.imag, b.imag)


_lowers_complex(aten.ne, aten.not_equal, promote="common")(lambda a, b: ~equal(a, b))


def _product(a: Complex, b: Complex) -> Complex:
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


@_lowers_complex(aten.div, aten.divide, aten.true_divide, promote="result", keep=("other",))
def divide(a: Complex, b: ComplexOperand, *, rounding_mode: None = None) -> Complex:
    if not isinstance(b, Complex | complex):
        divisor = b
        return a.map(lambda part: part / cast_like(divisor, part))
    b = _operand(b, a)
    unit = op.Max(op.Abs(b.real), op.Abs(b.imag))  # so that no square overflows
    is_zero = op.Equal(unit, 0)
    scaled = Complex(where(is_zero, 1, b.real / unit), where(is_zero, 0, b.imag / unit))
    size = b.real * scaled.real + b.imag * scaled.imag
    return _product(a, conjugate(scaled)).map(lambda part: part / size)


@_lowers_complex(aten.reciprocal)
def reciprocal(z: Complex) -> Complex:
    return divide(_operand(1, z), z)


@_lowers_complex(aten.exp)
def exp(z: Complex) -> Complex:
    turned = polar(op.Exp(z.real), z.imag)
    return Complex(turned.real, op.Where(op.Equal(z.imag, 0), z.imag, turned.imag))  # not inf * 0


@_lowers_complex(aten.log)
def log(z: Complex) -> Complex:
    return Complex(op.Log(modulus(z)), angle(z))


_lowers_complex(aten.log2)(lambda z: divide(log(z), math.log(2)))
_lowers_complex(aten.log10)(lambda z: divide(log(z), math.log(10)))


@_lowers_complex(aten.sqrt)
def sqrt(z: Complex) -> Complex:
    large = op.Sqrt(modulus(z) / 2 + op.Abs(z.real) / 2)
    small, is_left = op.Abs(z.imag) / nonzero_or_one(large * 2), z.real < 0
    return Complex(
        op.Where(is_left, small, large), with_sign(op.Where(is_left, large, small), z.imag)
    )


_lowers_complex(aten.rsqrt)(lambda z: reciprocal(sqrt(z)))
_lowers_complex(aten.square)(lambda z: _product(z, z))


@_lowers_complex(aten.pow, promote="result")
def power(base: ComplexOperand, exponent: ComplexOperand) -> Complex:
    if not isinstance(base, Complex):
        assert isinstance(exponent, Complex)  # one of the two is a tensor
        base = _operand(base, exponent)
    elif isinstance(exponent, int | float) and exponent in (1, 2, 3):
        return functools.reduce(_product, [base] * int(exponent))
    exponent = _operand(exponent, base)
    result = exp(_product(log(base), exponent))
    at_zero = equal(base, 0) & (exponent.real > 0)
    is_one = equal(exponent, 0)
    return Complex(
        where(is_one, 1, where(at_zero, 0, result.real)), where(is_one | at_zero, 0, result.imag)
    )


@_lowers_complex(aten.sinh)
def _sinh(z: Complex) -> Complex:
    return Complex(sinh(z.real) * op.Cos(z.imag), cosh(z.real) * op.Sin(z.imag))


@_lowers_complex(aten.cosh)
def _cosh(z: Complex) -> Complex:
    return Complex(cosh(z.real) * op.Cos(z.imag), sinh(z.real) * op.Sin(z.imag))


@_lowers_complex(aten.tanh)
def _tanh(z: Complex) -> Complex:
    """Both sides of sinh / cosh are divided by cosh of the real part, which may overflow."""
    slope, cos, sin = op.Tanh(z.real), op.Cos(z.imag), op.Sin(z.imag)
    return divide(Complex(slope * cos, sin), Complex(cos, slope * sin))


def _times_i(z: Complex) -> Complex:
    return Complex(-z.imag, z.real)


def _over_i(z: Complex) -> Complex:
    return Complex(z.imag, -z.real)


_lowers_complex(aten.sin)(lambda z: _over_i(_sinh(_times_i(z))))
_lowers_complex(aten.cos)(lambda z: _cosh(_times_i(z)))
_lowers_complex(aten.tan)(lambda z: _over_i(_tanh(_times_i(z))))
