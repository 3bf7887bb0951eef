"""Random tensors. They follow torch's distributions, with the runtime's own generator."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes

from onnxsmith.exporter.operators.aten.creation import filled
from onnxsmith.exporter.operators.aten.searching import searchsorted
from onnxsmith.exporter.operators.aten.views import broadcast_shape
from onnxsmith.exporter.operators.registry import Unsupported, aten, lowers, result_dtype
from onnxsmith.exporter.operators.support.common import cast, shape
from onnxsmith.ir import DataType, Dim, Value
from onnxsmith.ops import op

DOUBLE = DataType.DOUBLE


def _drawn(distribution: str, sizes: Sequence[Dim], dtype: DataType | None = None) -> Value:
    dtype = dtype or (DOUBLE if result_dtype() == DOUBLE else DataType.FLOAT)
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


def _scaled(drawn: Value, scale: Any, offset: Any) -> Value:
    return drawn * cast(scale, drawn.dtype) + cast(offset, drawn.dtype)


@lowers(aten.uniform)
def uniform(x: Value, low: Any, high: Any) -> Value:
    return _scaled(rand(shape(x)), cast(high, DOUBLE) - cast(low, DOUBLE), low)


@lowers(aten.normal)
def normal(mean: Any, std: Any, sizes: Any = None, *, dtype: DataType | None = None) -> Value:
    if sizes is None:
        sizes = broadcast_shape([x for x in (mean, std) if isinstance(x, Value)])
    return _scaled(randn(sizes), std, mean)


lowers(aten.normal_functional)(lambda x, mean, std: normal(mean, std, shape(x)))
lowers(aten.log_normal)(lambda x, mean, std: op.Exp(normal(mean, std, shape(x))))


@lowers(aten.cauchy)
def cauchy(x: Value, median: Any, sigma: Any) -> Value:
    angle = (_drawn("RandomUniform", shape(x), DOUBLE) - 0.5) * math.pi
    return _scaled(op.Sin(angle) / op.Cos(angle), sigma, median)


def _waits(sizes: Sequence[Dim]) -> Value:
    """Exponentially distributed doubles."""
    return -op.Log(1.0 - _drawn("RandomUniform", sizes, DOUBLE))


lowers(aten.exponential)(lambda x, rate: _waits(shape(x)) / cast(rate, DOUBLE))
lowers(aten.geometric)(lambda x, p: op.Floor(_waits(shape(x)) / -op.Log(1.0 - cast(p, DOUBLE))) + 1)


@lowers(aten.bernoulli)
def bernoulli(x: Value, p: Any = None) -> Value:
    drawn = _drawn("RandomUniform", shape(x))
    return drawn < cast(x if p is None else p, drawn.dtype)


def _integers(sizes: Sequence[Dim], *bounds: Any) -> Value:
    low, high = (cast(bound, DataType.INT64) for bound in (0, *bounds)[-2:])
    steps = _drawn("RandomUniform", sizes, DOUBLE) * (cast(high, DOUBLE) - cast(low, DOUBLE))
    return cast(steps, DataType.INT64) + low


lowers(aten.randint)(lambda *given, dtype: _integers(given[-1], *given[:-1]))
lowers(aten.randint_like)(lambda x, *bounds, dtype: _integers(shape(x), *bounds))


@lowers(aten.random)
def random(x: Value, *bounds: int | None) -> Value:
    if not bounds or bounds[-1] is None:
        raise Unsupported("it needs an upper bound")
    return _integers(shape(x), *bounds)


@lowers(aten.randperm)
def randperm(count: Dim, *, dtype: DataType | None) -> Value:
    return op.TopK(_drawn("RandomUniform", [count], DOUBLE), [count])[1]


@lowers(aten.multinomial)
def multinomial(weights: Value, count: Dim, replacement: bool) -> Value:
    """Each class waits a random time, shorter for a larger weight, and the first ones win."""
    weights = cast(weights, DOUBLE)
    if not replacement:
        return op.TopK(weights / _waits(shape(weights)), [count])[1]
    totals = op.CumSum(weights, -1)
    drawn = _drawn("RandomUniform", [*shape(weights)[:-1], count], DOUBLE)
    return searchsorted(totals, drawn * op.Gather(totals, [-1], axis=-1), right=True)
