"""Whether a value is as close to its reference as rounding can explain."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from onnxsmith.diagnostics import Difference, VerificationError, format_value
from onnxsmith.ir import DataType
from onnxsmith.ir.tensors import Array

# How many times larger, and more frequent, errors may be than the reference's own wobble.
SLACK = 3
# Magnitudes from here up are often masks (-1e4, -1e9), which say nothing about a tensor's scale.
_SENTINEL = 1e4


def precision(dtype: DataType) -> float:
    """The relative error that a model computing in `dtype` gets without further proof."""
    if not dtype.is_floating_point():
        return 0.0
    # Float64 gets little: ONNX attributes are float32, and so are some of the runtime's kernels.
    least = 1e-5 if dtype == DataType.DOUBLE else 2e-4
    return max(least, 2 * float(ml_dtypes.finfo(dtype.numpy()).eps))


def least_precision(types: Set[DataType | None]) -> float:
    """A model that works in half precision inside is no more exact than that."""
    halves = (DataType.FLOAT16, DataType.BFLOAT16)
    return max((precision(half) for half in halves if half in types), default=0.0)


@dataclass(frozen=True)
class Tolerance:
    """By default an element may be off by `precision(dtype)`, or `least` if that is more, times
    its own magnitude plus the tensor's typical one. `rtol` and `atol` set NumPy's test instead."""

    rtol: float | None = None
    atol: float | None = None
    least: float = 0.0

    def __post_init__(self) -> None:
        if not all(bound is None or bound >= 0 for bound in (self.rtol, self.atol)):
            raise VerificationError("cannot-compare", "rtol and atol must be 0 or more")

    @property
    def is_explicit(self) -> bool:
        return self.rtol is not None or self.atol is not None

    def allowed(self, magnitude: Array, dtype: DataType) -> Array:
        if self.is_explicit:
            return (self.atol or 0.0) + (self.rtol or 0.0) * magnitude
        ordinary = magnitude[(magnitude > 0) & (magnitude < _SENTINEL)]
        typical = float(np.median(ordinary[:: ordinary.size // 4096 + 1])) if ordinary.size else 1.0
        underflow = float(ml_dtypes.finfo(dtype.numpy()).smallest_subnormal) + 1e-37
        return max(precision(dtype), self.least) * (magnitude + typical) + underflow


def difference(
    name: str,
    want: Any,
    got: Any,
    tolerance: Tolerance,
    variants: Callable[[], Sequence[Any]] = tuple,
) -> Difference:
    """Compare two arrays, or lists or dicts of them.

    `variants` gives other results that the reference could have had, as when it rounds
    differently. It is called only if the plain test fails.
    """
    if isinstance(want, list | tuple | dict):
        return _container_difference(name, want, got, tolerance, variants)
    shown = format_value(want)
    unlike = Difference(name, shown, math.inf, math.inf, f"is {format_value(got)}, not {shown}")
    if want is None or got is None or isinstance(got, list | tuple | dict):
        return Difference(name, shown) if want is got else unlike
    want, got = np.asarray(want), np.asarray(got)
    if (dtype := DataType.from_numpy(want.dtype)) != DataType.from_numpy(got.dtype):
        return unlike
    if tolerance.is_explicit:
        variants = tuple
    if want.shape != got.shape:
        if want.ndim == got.ndim and any(np.shape(other) != want.shape for other in variants()):
            return Difference(name, shown, note="rounding decides its shape")
        return unlike
    with np.errstate(all="ignore"):
        return _array_difference(name, want, got, dtype, tolerance, variants)


def _container_difference(
    name: str, want: Any, got: Any, tolerance: Tolerance, variants: Callable[[], Sequence[Any]]
) -> Difference:
    def keys(container: Any) -> Any:
        if isinstance(container, list | tuple):
            return range(len(container))
        return container.keys() if isinstance(container, dict) else None

    def items(key: Any) -> list[Any]:
        return [other[key] for other in variants() if keys(other) == keys(want)]

    shown = format_value(want)
    if keys(want) != keys(got):
        return Difference(name, shown, math.inf, math.inf, f"is {format_value(got)}, not {shown}")
    parts = {
        key: difference(name, want[key], got[key], tolerance, functools.partial(items, key))
        for key in keys(want)
    }
    problems = (f"item {key!r} {part.problem}" for key, part in parts.items() if not part.ok)
    worst = max(parts.values(), key=lambda part: part.max_abs, default=Difference(name, shown))
    return replace(worst, type=shown, problem=next(problems, None))


def _array_difference(
    name: str,
    want: Array,
    got: Array,
    dtype: DataType,
    tolerance: Tolerance,
    variants: Callable[[], Sequence[Any]],
) -> Difference:
    found = Difference(name, format_value(want))
    if not (unequal := np.ravel(want != got)).any():
        return found
    if want.dtype.kind == "c":
        dtype = DataType.from_numpy(want.real.dtype)
    inexact = dtype.is_floating_point()
    magnitude = np.nan_to_num(np.abs(_numbers(want)), nan=0.0, posinf=0.0)
    allowed = np.maximum(tolerance.allowed(magnitude, dtype), 1e-45) if inexact else 1.0

    def excess(a: Array, b: Array) -> Array:
        """Each element's error in units of the tolerance. Unequal integers are infinitely off."""
        return _distance(a, b) / allowed if inexact else np.where(np.ravel(a != b), np.inf, 0.0)

    error = _distance(want, got)
    largest = float(error.max())
    found = replace(found, max_abs=largest, max_rel=largest / (float(magnitude.max()) or 1.0))
    errors = error / allowed if inexact else np.where(unequal, np.inf, 0.0)
    if not (wrong := errors > 1).any():
        return found
    others = [other for other in variants() if np.shape(other) == want.shape]
    if others and _explained(errors, [(excess(o, got), excess(want, o)) for o in others]):
        return replace(found, note="within the model's own sensitivity")
    at = np.unravel_index(int(errors.argmax()), want.shape)
    problem = f"is {got[at]!s}, not {want[at]!s}"
    if want.size > 1:
        problem += f", at {[*map(int, at)]}; {wrong.sum()} of {want.size} elements differ"
    return replace(found, problem=problem)


def _explained(errors: Array, variants: list[tuple[Array, Array]]) -> bool:
    """Whether the errors are no larger and no more frequent than the reference's own wobble.

    Each variant is its distance to the result and to the reference. Ranking both sides keeps one
    ill-conditioned element from excusing all the others.
    """
    nearest = functools.reduce(np.minimum, [to_result for to_result, _ in variants], errors)
    wobble = functools.reduce(np.maximum, [to_reference for _, to_reference in variants])
    unexplained, wobble = np.sort(errors[nearest > 1])[::-1], np.sort(wobble)[::-1]
    return bool(np.all(unexplained <= SLACK * wobble[np.arange(unexplained.size) // SLACK]))


def _numbers(array: Array) -> Array:
    if array.dtype.kind in "OSUT":
        return np.zeros(array.size)
    wide = np.float64 if array.itemsize >= 4 and array.dtype != np.float32 else np.float32
    return np.ravel(array if array.dtype.kind == "c" else array.astype(wide, copy=False))


def _distance(a: Array, b: Array) -> Array:
    """|a - b|, flat. NaN is at no distance from NaN, and infinitely far from all else."""
    a, b = _numbers(a), _numbers(b)
    distance = np.abs(a - b)
    if (odd := np.isnan(distance)).any():
        a, b = a[odd], b[odd]
        distance[odd] = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, np.inf)
    return distance


def coarsened(array: Array, up: bool) -> Array:
    """Floats rounded to a few bits less, away from zero or towards it.

    Unlike added noise this keeps equal values equal and whole numbers exact, so masks, counts and
    tests such as `x == x.max()` behave as before.
    """
    if not DataType.from_numpy(array.dtype).is_floating_point() or array.itemsize < 2:
        return array
    bits = np.dtype(f"u{array.itemsize}")
    dropped = bits.type({2: 1, 4: 2**4 - 1, 8: 2**30 - 1}[array.itemsize])
    with np.errstate(all="ignore"):
        rounded = np.asarray((array.view(bits) + dropped * up) & ~dropped).view(array.dtype)
        return np.where((array == np.floor(array)) | np.isnan(array), array, rounded)
