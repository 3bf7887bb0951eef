"""Orthogonal polynomials, by their three-term recurrences."""

from __future__ import annotations

from collections.abc import Callable

from onnxsmith.exporter.operators.registry import Scalar, aten, lowers, result_dtype
from onnxsmith.exporter.operators.support.axis_reductions import any_true
from onnxsmith.exporter.operators.support.dtypes import cast, cast_like
from onnxsmith.exporter.operators.support.numerics import NAN, is_finite, where
from onnxsmith.exporter.operators.support.shapes import expand, shape
from onnxsmith.ir import DataType, Value
from onnxsmith.ops import loop, op

Recurrence = Callable[[Value, Value, Value, Value], Value]  # (x, k, P[k], P[k - 1]) -> P[k + 1]


def _register_recurrence(
    name: str, linear: Callable[[Value], Value], following: Recurrence, *, shifted: bool = False
) -> None:
    @lowers(getattr(aten, f"special_{name}"), promote="result")
    def evaluate(x: Scalar, n: Scalar) -> Value:
        x, n = cast(x, result_dtype()), cast(n, result_dtype())
        x = x + x - 1 if shifted else x
        degree = where(is_finite(n), n, -1)
        if name.startswith("hermite"):  # torch gives up where these are sure to overflow
            too_high = degree >= (513 if x.dtype == DataType.DOUBLE else 129)
            x, degree = where(too_high, NAN, x), where(too_high, 1, degree)

        def step(index: Value, current: Value, previous: Value) -> list[Value]:
            k = cast_like(index + 1, x)
            is_due = (degree >= k + 1) & ~op.IsNaN(current)
            updated = op.Where(is_due, following(x, k, current, previous), current)
            return [any_true(is_due), updated, current]

        first = where(degree >= 1, linear(x), cast_like(degree > -1, x))
        return loop(None, step, [first, expand(cast_like(1, x), shape(first))], condition=True)[0]


_CHEBYSHEV: dict[str, Callable[[Value], Value]] = {
    "t": lambda x: x,
    "u": lambda x: x + x,
    "v": lambda x: x + x - 1,
    "w": lambda x: x + x + 1,
}
for _kind, _linear in _CHEBYSHEV.items():
    for _prefix in ("", "shifted_"):
        _register_recurrence(
            f"{_prefix}chebyshev_polynomial_{_kind}",
            _linear,
            lambda x, k, p, q: (x + x) * p - q,
            shifted=bool(_prefix),
        )
_register_recurrence(
    "hermite_polynomial_h", lambda x: x + x, lambda x, k, p, q: (x + x) * p - (k + k) * q
)
_register_recurrence("hermite_polynomial_he", lambda x: x, lambda x, k, p, q: x * p - k * q)
_register_recurrence(
    "laguerre_polynomial_l",
    lambda x: 1 - x,
    lambda x, k, p, q: ((k + k + (1 - x)) * p - k * q) / (k + 1),
)
_register_recurrence(
    "legendre_polynomial_p", lambda x: x, lambda x, k, p, q: ((k + k + 1) * x * p - k * q) / (k + 1)
)
