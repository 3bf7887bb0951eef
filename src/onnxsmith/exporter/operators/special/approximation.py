"""Polynomials that stand in for smooth functions, fitted on first use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from onnxsmith.exporter.operators.registry import OperatorKey, Scalar, lowers, result_dtype
from onnxsmith.exporter.operators.support.dtypes import cast, to_working_dtype
from onnxsmith.exporter.operators.support.numerics import polynomial
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.ir import DataType, Value
from onnxsmith.ir.tensors import Array

TensorFunction: TypeAlias = Callable[[torch.Tensor], torch.Tensor]
_POINTS = 48


class ChebyshevFit:
    """The Chebyshev interpolant of a function of float64 tensors, between two bounds.

    Called on a value, it builds as many terms as the value's type can show.
    """

    def __init__(self, function: TensorFunction, low: float, high: float) -> None:
        self._function, self._middle, self._radius = function, (high + low) / 2, (high - low) / 2

    @functools.cached_property
    def _series(self) -> Array:
        def sample(points: Array) -> Array:
            return self._function(torch.from_numpy(points * self._radius + self._middle)).numpy()

        return np.polynomial.chebyshev.chebinterpolate(sample, _POINTS - 1)

    def __call__(self, x: Value) -> Value:
        is_double = x.dtype == DataType.DOUBLE
        sizes = np.abs(self._series)
        negligible = sizes < sizes.max() * (4e-15 if is_double else 1e-8)
        count = next((n for n in range(2, _POINTS) if negligible[n : n + 2].all()), _POINTS)
        coefficients = np.polynomial.chebyshev.cheb2poly(self._series[:count])
        return polynomial((x - self._middle) / self._radius, coefficients)


def lowers_in_floats(
    *operators: OperatorKey,
) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Register a lowering that gets each argument, numbers too, as a float32 or float64 value."""

    def register(function: Callable[..., Value]) -> Callable[..., Value]:
        @lowers(*operators, promote="result")
        def lowering(*args: Scalar) -> Value:
            return function(*(to_working_dtype(cast(x, result_dtype())) for x in args))

        return function

    return register
