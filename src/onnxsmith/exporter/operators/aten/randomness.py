"""Random tensors. They follow torch's distributions, with the runtime's own generator."""

from __future__ import annotations

import math
from collections.abc import Sequence

import ml_dtypes

from onnxsmith.exporter.operators.aten.cumulative import cumsum
from onnxsmith.exporter.operators.aten.searching import searchsorted
from onnxsmith.exporter.operators.registry import (
    Scalar,
    Unsupported,
    aten,
    lowers,
    result_dtype,
    working_dtype,
)
from onnxsmith.exporter.operators.support.broadcasting import broadcast_shape
from onnxsmith.exporter.operators.support.constants import filled
from onnxsmith.exporter.operators.support.dtypes import cast, to_working_dtype
from onnxsmith.exporter.operators.support.shapes import shape
from onnxsmith.ir import DataType, Dim, Value
from onnxsmith.ops import op

_DIGIT = 1 << 20  # each float that is drawn gives one digit of this base


def _drawn(distribution: str, sizes: Sequence[Dim]) -> Value:
    dtype = working_dtype()
    if sizes and all(isinstance(size, int) for size in sizes):
        return getattr(op, distribution)(shape=list(sizes), dtype=dtype)
    return getattr(op, f"{distribution}Like")(filled(sizes, 0, dtype))


@lowers(aten.rand)
def rand(sizes: Sequence[Dim], *, dtype: DataType | None = None) -> Value:
    drawn = _drawn("RandomUniform", sizes)
    if drawn.dtype == result_dtype():
        return drawn
    steps = 2.0 ** (ml_dtypes.finfo(result_dtype().numpy()).nmant + 1)
    return op.Floor(drawn * steps) / steps  # rounding to nearest could give 1


@lowers(aten.randn)
def randn(sizes: Sequence[Dim], *, dtype: DataType | None = None) -> Value:
    return _drawn("RandomNormal", sizes)


lowers(aten.rand_like)(lambda x, dtype: rand(shape(x)))
lowers(aten.randn_like)(lambda x, dtype: randn(shape(x)))


def _scaled(drawn: Value, scale: Scalar, offset: Scalar) -> Value:
    return drawn * cast(scale, drawn.dtype) + cast(offset, drawn.dtype)


@lowers(aten.uniform)
def uniform(x: Value, low: Scalar, high: Scalar) -> Value:
    return _scaled(rand(shape(x)), to_working_dtype(high) - to_working_dtype(low), low)


@lowers(aten.normal)
def normal(
    mean: Scalar, std: Scalar, sizes: Sequence[Dim] | None = None, *, dtype: DataType | None = None
) -> Value:
    if sizes is None:
        sizes = broadcast_shape([x for x in (mean, std) if isinstance(x, Value)])
    return _scaled(randn(sizes), std, mean)


lowers(aten.normal_functional)(lambda x, mean, std: normal(mean, std, shape(x)))
lowers(aten.log_normal)(lambda x, mean, std: op.Exp(normal(mean, std, shape(x))))


@lowers(aten.cauchy)
def cauchy(x: Value, median: Scalar, sigma: Scalar) -> Value:
    angle = (_drawn("RandomUniform", shape(x)) - 0.5) * math.pi
    return _scaled(op.Sin(angle) / op.Cos(angle), sigma, median)


def _exponential(sizes: Sequence[Dim]) -> Value:
    """Exponentially distributed numbers, none of them 0."""
    return 2.0**-33 - op.Log1p(-_drawn("RandomUniform", sizes))


lowers(aten.exponential)(lambda x, rate: _exponential(shape(x)) / to_working_dtype(rate))
lowers(aten.geometric)(
    lambda x, p: op.Floor(_exponential(shape(x)) / -op.Log1p(-to_working_dtype(p))) + 1
)


@lowers(aten.bernoulli)
def bernoulli(x: Value, p: Scalar | None = None) -> Value:
    drawn = _drawn("RandomUniform", shape(x))
    return drawn < cast(x if p is None else p, drawn.dtype)


def _large_integers(sizes: Sequence[Dim]) -> Value:
    """Uniform below 2**60, which takes more bits than one float32 has."""
    digits = cast(_drawn("RandomUniform", [*sizes, 3]) * float(_DIGIT), DataType.INT64)
    first, second, third = (op.Gather(digits, place, axis=-1) for place in range(3))
    return (first * _DIGIT + second) * _DIGIT + third


def _integers(sizes: Sequence[Dim], *bounds: Scalar) -> Value:
    low, high = (cast(bound, DataType.INT64) for bound in (0, *bounds)[-2:])
    span = high - low
    return _large_integers(sizes) * op.Max(span / _DIGIT**3, 1) % span + low


lowers(aten.randint)(lambda *given, dtype: _integers(given[-1], *given[:-1]))
lowers(aten.randint_like)(lambda x, *bounds, dtype: _integers(shape(x), *bounds))


@lowers(aten.random)
def random(x: Value, *bounds: int | None) -> Value:
    known = [bound for bound in bounds if bound is not None]
    if not bounds or bounds[-1] is None:
        raise Unsupported("it needs an upper bound")
    return _integers(shape(x), *known)


@lowers(aten.randperm)
def randperm(count: Dim, *, dtype: DataType | None) -> Value:
    return op.TopK(_large_integers([count]), [count])[1]


@lowers(aten.multinomial)
def multinomial(weights: Value, count: Dim, replacement: bool) -> Value:
    """Without replacement, the classes with the largest weight over an exponential draw win."""
    weights = to_working_dtype(weights)
    if not replacement:
        return op.TopK(weights / _exponential(shape(weights)), [count])[1]
    totals = cumsum(weights, -1)
    drawn = _drawn("RandomUniform", [*shape(weights)[:-1], count])
    return searchsorted(totals, drawn * op.Gather(totals, [-1], axis=-1), right=True)
