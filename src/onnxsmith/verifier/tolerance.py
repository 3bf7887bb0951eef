"""Whether a value is as close to its reference as rounding can explain."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from onnxsmith.diagnostics import Difference, VerificationError, format_value
from onnxsmith.ir import DataType
from onnxsmith.ir.tensors import Array

# Gives the other results that a reference could have had.
Variants = Callable[[], Sequence[Any]]

# How many times larger, and more frequent, errors may be than the reference's own wobble.
SLACK = 3
# Wobble excuses errors of this many tolerances, and this share of a value, at most.
_MOST_TOLERANCES, _MOST_SHARE = 25, 0.1
# An offset is rounded by this many steps of its type. What lies under it is taken to be this large
# at most, and where there are too few elements to measure it, this large at least.
_OFFSET_STEPS, _LARGEST_SIGNAL, _UNMEASURED_SIGNAL = 16, 256, 8
# Magnitudes from here up are often masks (-1e4, -1e9), which say nothing about a tensor's scale.
_SENTINEL = 1e4
_SAMPLE = 4096  # elements that stand for a tensor
_SENSITIVE = "within the model's own sensitivity"


def precision(dtype: DataType) -> float:
    """The relative error that a model computing in `dtype` gets without further proof."""
    if not dtype.is_floating_point():
        return 0.0
    # Float64 gets little: ONNX attributes are float32, and so are some of the runtime's kernels.
    least = 1e-5 if dtype == DataType.DOUBLE else 2e-4
    return max(least, 2 * float(ml_dtypes.finfo(dtype.numpy()).eps))


@dataclass(frozen=True)
class Tolerance:
    """By default an element may be off by `precision(dtype)`, or `least` if that is more, times
    its own magnitude plus the tensor's typical one. `rtol` and `atol` set NumPy's test instead.

    With `doubts_offsets`, an error that passes only because the values are large is in doubt.
    """

    rtol: float | None = None
    atol: float | None = None
    least: float = 0.0
    doubts_offsets: bool = True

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
        typical = _median(ordinary) if ordinary.size else 1.0
        underflow = float(ml_dtypes.finfo(dtype.numpy()).smallest_subnormal) + 1e-37
        return self.share(dtype) * (magnitude + typical) + underflow

    def share(self, dtype: DataType) -> float:
        return max(precision(dtype), self.least)

    def hides_under_offset(self, want: Array, error: Array, dtype: DataType) -> bool:
        """Whether an error is large beside how the values vary, though small beside the values."""
        if self.is_explicit or not self.doubts_offsets or self.least > precision(DataType.FLOAT):
            return False
        rounding = _OFFSET_STEPS * float(ml_dtypes.finfo(dtype.numpy()).eps) * np.abs(want)
        sample = want[:: want.size // _SAMPLE + 1].real
        if not (sample := sample[np.isfinite(sample)]).size:
            return False
        centre = _median(sample)
        spread = float(np.abs(sample - centre).mean())
        if want.size < 4:
            spread += _UNMEASURED_SIGNAL
        signal = np.minimum(np.abs(want - centre) + spread, _LARGEST_SIGNAL)
        return bool((error > self.share(dtype) * signal + rounding).any())


def _median(values: Array) -> float:
    return float(np.median(values[:: values.size // _SAMPLE + 1]))


def difference(
    name: str,
    want: object,
    got: object,
    tolerance: Tolerance,
    variants: Variants = tuple,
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
        if not are_floats_of_one_shape(want, got):
            return unlike
        figures = difference(name, want.astype(np.float64), got.astype(np.float64), tolerance)
        return replace(unlike, max_abs=figures.max_abs, max_rel=figures.max_rel)
    if tolerance.is_explicit:
        variants = tuple
    if want.shape != got.shape:
        others = [other for other in variants() if np.shape(other) != want.shape]
        if want.ndim != got.ndim or not others:
            return unlike
        for found in (difference(name, other, got, tolerance) for other in others):
            if found.ok:
                return replace(found, note=_SENSITIVE)
        return Difference(name, shown, doubt="has a shape that rounding decides")
    with np.errstate(all="ignore"):
        found = _array_difference(name, want, got, dtype, tolerance, variants)
        has_values = want.size and (
            np.isfinite(want.flat[0]) if dtype.is_floating_point() else True
        )
        return (
            found
            if has_values
            else replace(found, is_vacuous=not np.isfinite(_numbers(want)).any())
        )


def are_floats_of_one_shape(a: Array, b: Array) -> bool:
    are_floats = (DataType.from_numpy(x.dtype).is_floating_point() for x in (a, b))
    return a.shape == b.shape and all(are_floats)


def _container_difference(
    name: str, want: object, got: object, tolerance: Tolerance, variants: Variants
) -> Difference:
    wanted, found = _items(want) or {}, _items(got)

    def variants_of(key: object) -> list[object]:
        others = [_items(other) or {} for other in variants()]
        return [other[key] for other in others if other.keys() == wanted.keys()]

    shown = format_value(want)
    is_alike = isinstance(want, dict) == isinstance(got, dict)
    if found is None or not is_alike or wanted.keys() != found.keys():
        return Difference(name, shown, math.inf, math.inf, f"is {format_value(got)}, not {shown}")
    parts = {
        key: difference(name, item, found[key], tolerance, functools.partial(variants_of, key))
        for key, item in wanted.items()
    }
    problems = (f"item {key!r} {part.problem}" for key, part in parts.items() if not part.ok)
    worst = max(parts.values(), key=lambda part: part.max_abs, default=Difference(name, shown))
    return replace(
        worst,
        type=shown,
        problem=next(problems, None),
        doubt=next((part.doubt for part in parts.values() if part.doubt), None),
        is_vacuous=all(part.is_vacuous for part in parts.values()),
    )


def _items(container: object) -> dict[object, object] | None:
    if isinstance(container, list | tuple):
        return dict(enumerate(container))
    return container if isinstance(container, dict) else None


def _array_difference(
    name: str,
    want: Array,
    got: Array,
    dtype: DataType,
    tolerance: Tolerance,
    variants: Variants,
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
        if inexact and tolerance.hides_under_offset(_numbers(want), error, dtype):
            return replace(found, doubt=f"is off by {largest:.2g}, which an offset may hide")
        return found
    if others := [other for other in variants() if np.shape(other) == want.shape]:
        # An element that the reference could have given as well needs no further excuse.
        nearest = functools.reduce(np.minimum, [excess(other, got) for other in others], errors)
        wobble = functools.reduce(np.maximum, [excess(want, other) for other in others])
        if not (unmatched := errors[nearest > 1]).size:
            return replace(found, note=_SENSITIVE)
        if _explained(unmatched, wobble):
            most = min(_MOST_TOLERANCES, _MOST_SHARE / tolerance.share(dtype)) if inexact else 0
            if max(unmatched.max(), wobble.max()) <= most:
                return replace(found, note=_SENSITIVE)
            # A jump, as at a tie, says nothing about the elements that it does not reach.
            return replace(found, doubt=f"is off by {largest:.2g}, as rounding alone can make it")
    at = np.unravel_index(int(errors.argmax()), want.shape)
    problem = f"is {got[at]!s}, not {want[at]!s}"
    if want.size > 1:
        problem += f", at {[*map(int, at)]}; {wrong.sum()} of {want.size} elements differ"
    return replace(found, problem=problem)


def _explained(errors: Array, wobble: Array) -> bool:
    """Whether the errors are no larger and no more frequent than the reference's own wobble.

    Ranking both sides keeps one ill-conditioned element from excusing all the others.
    """
    errors, wobble = np.sort(errors)[::-1], np.sort(wobble)[::-1]
    return bool(np.all(errors <= SLACK * wobble[np.arange(errors.size) // SLACK]))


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
