"""Polynomials that stand in for smooth functions, fitted on first use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxsmith.exporter.operators.registry import lowers, result_dtype
from onnxsmith.exporter.operators.support.dtypes import cast, precise
from onnxsmith.exporter.operators.support.numerics import polynomial
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.ir import DataType, Value

_POINTS = 48


class Fit:
    """The Chebyshev interpolant of a function of float64 tensors, between two bounds.

    Called on a value, it builds as many terms as the value's type can show.
    """

    def __init__(self, function: Callable[[Any], Any], low: float, high: float) -> None:
        self._function, self._middle, self._radius = function, (high + low) / 2, (high - low) / 2

    @functools.cached_property
    def _series(self) -> np.ndarray[Any, Any]:
        def sample(points: Any) -> Any:
            return self._function(torch.from_numpy(points * self._radius + self._middle)).numpy()

        return np.polynomial.chebyshev.chebinterpolate(sample, _POINTS - 1)

    def __call__(self, x: Value) -> Value:
        is_double = x.dtype == DataType.DOUBLE
        sizes = np.abs(self._series)
        negligible = sizes < sizes.max() * (4e-15 if is_double else 1e-8)
        count = next((n for n in range(2, _POINTS) if negligible[n : n + 2].all()), _POINTS)
        coefficients = np.polynomial.chebyshev.cheb2poly(self._series[:count])
        return polynomial((x - self._middle) / self._radius, coefficients)


def in_floats(*operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a function of float32 or float64 values, which numbers become too."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        @lowers(*operators, promote="result")
        def lowering(*args: Any) -> Any:
            return function(*(precise(cast(x, result_dtype())) for x in args))

        return function

    return register
