"""Interpolation and grid sampling. Where Resize would differ from torch, taps are gathered."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from onnxsmith.exporter.operators.registry import Float, Unsupported, aten, decomposes, lowers
from onnxsmith.exporter.operators.support.axes import positions, replaced, unsqueezed, with_shape
from onnxsmith.exporter.operators.support.dtypes import (
    HALVES,
    cast,
    cast_like,
    dtype_of,
    is_float,
    widen,
)
from onnxsmith.exporter.operators.support.numerics import where
from onnxsmith.exporter.operators.support.shapes import rank, shape
from onnxsmith.exporter.torch_internals import OpOverload, torch
from onnxsmith.ir import DataType, Dim, Value, dims
from onnxsmith.ops import op

INT64, FLOAT, DOUBLE = DataType.INT64, DataType.FLOAT, DataType.DOUBLE
_REACH = {"linear": 1, "cubic": 2, "lanczos": 3}

# For the mode, the antialias flag and the number of spatial axes of `interpolate`.
OPERATORS = {
    **{("nearest", False, n): f"upsample_nearest{n}d" for n in (1, 2, 3)},
    **{("nearest-exact", False, n): f"_upsample_nearest_exact{n}d" for n in (1, 2, 3)},
    ("linear", False, 1): "upsample_linear1d",
    ("bilinear", False, 2): "upsample_bilinear2d",
    ("trilinear", False, 3): "upsample_trilinear3d",
    ("bicubic", False, 2): "upsample_bicubic2d",
    ("bilinear", True, 2): "_upsample_bilinear2d_aa",
    ("bicubic", True, 2): "_upsample_bicubic2d_aa",
    ("lanczos", True, 2): "_upsample_lanczos2d_aa",
}


class _Axis(NamedTuple):
    position: int
    size: Dim
    length: Dim  # of the result
    factor: Float | None  # if the caller gave a scale factor, it spaces the samples

    @property
    def exact_factor(self) -> float | None:
        """The number by which the size is multiplied, if that is known and leaves no remainder."""
        if self.factor is None:
            whole = dims.divide_exactly(self.length, self.size)
            return float(whole) if isinstance(whole, int) else None
        if isinstance(self.factor, Value):
            return None
        top, bottom = float(self.factor).as_integer_ratio()
        return float(self.factor) if self.size * top == self.length * bottom else None

    def step(self, dtype: DataType | None, corners: bool = False) -> Value:
        """The distance between samples, rounded as torch rounds it."""
        if corners:
            span = (self.size - 1) * dims.minimum(self.length - 1, 1)
            return cast(span, dtype) / cast(dims.maximum(self.length - 1, 1), dtype)
        if self.factor is None:
            return cast(self.size, dtype) / cast(self.length, dtype)
        return cast(1 / self.factor, dtype)

    def is_scaled_by(self, times: int) -> Value:
        return op.Equal(cast(self.length - self.size * times, INT64), 0)


def _axes(x: Value, lengths: Sequence[Dim], factors: Sequence[Float | None]) -> list[_Axis]:
    return list(map(_Axis, range(2, rank(x)), shape(x)[2:], lengths, factors))


def _resized(
    x: Value,
    axes: Sequence[_Axis],
    factors: Sequence[float | None],
    mode: str,
    spacing: str,
    rounding: str | None = None,
) -> Value:
    lengths = [axis.length for axis in axes]
    by_lengths = None in factors
    result = op.Resize(
        x,
        scales=None if by_lengths else [1.0, 1.0, *factors],
        sizes=lengths if by_lengths else None,
        axes=list(range(2, rank(x))) if by_lengths else None,
        mode=mode,
        coordinate_transformation_mode=spacing,
        nearest_mode=rounding,
    )
    return with_shape(result, [*shape(x)[:2], *lengths])


def nearest(offset: float, x: Value, lengths: Sequence[Dim], *given: Float | None) -> Value:
    axes = _axes(x, lengths, given)
    factors = [axis.exact_factor for axis in axes]
    # Torch multiplies by a float32 reciprocal. If that is too small, samples slip by one.
    if all(f and f.is_integer() and float(np.float32(1 / f)) * f >= 1 for f in factors):
        return _resized(x, axes, factors, "nearest", "asymmetric", rounding="floor")
    for axis in reversed(axes):
        if axis.exact_factor == 1:
            continue
        targets = positions(axis.length)
        places = plain = _nearest_places(targets, offset, axis.step(FLOAT))
        if x.dtype == DOUBLE:
            places = _nearest_places(targets, offset, axis.step(DOUBLE))
        elif offset:
            places = op.Max(plain, cast(_passes_first_pixel(targets, axis.step(FLOAT)), INT64))
        if len(axes) == 2:  # torch has another kernel for small images
            small = cast(sum(lengths), INT64) <= 128
            places = places if places is plain else op.Where(small, plain, places)
            # It ignores a factor that leaves a size as it is, or doubles it.
            if axis.factor is not None and not offset:
                for times in (1, 2):
                    places = op.Where(small & axis.is_scaled_by(times), targets / times, places)
        x = op.Gather(x, op.Min(places, axis.size - 1), axis=axis.position)
    return x


def _nearest_places(targets: Value, offset: float, step: Value) -> Value:
    spots = cast_like(targets, step) + offset if offset else cast_like(targets, step)
    return cast(cast(spots * step, FLOAT), INT64)


def _passes_first_pixel(targets: Value, step: Value) -> Value:
    """Whether (target + 0.5) * step exceeds 1 - 3 / 2**26, worked out in integers.

    Torch takes 0.5 off that product before it rounds, and adds it again. This ends as the rounded
    product does everywhere but just below 1, where floats are twice as dense after the subtraction.
    """
    units = op.Max(cast(op.Min(step, 4) * 2.0**52, INT64), 1)
    return targets * 2 + 1 > op.Div(2**53 - 3 * 2**27, units)


def _resize_factor(axis: _Axis) -> float | None:
    """The factor with which Resize finds torch's size and samples, if there is one."""
    if (exact := axis.exact_factor) is not None or not isinstance(axis.factor, float):
        return exact
    if isinstance(axis.size, int):
        # The kernel multiplies in float32, and shape inference in float64.
        stored = np.float32(axis.factor)
        lengths = {int(np.float32(axis.size) * stored), int(axis.size * float(stored))}
        agrees = lengths == {axis.length} and axis.length != axis.size
    else:
        agrees = (axis.factor * 256).is_integer() and not 1 < axis.factor < 2
    return axis.factor if agrees else None


def interpolate(
    kernel: str,
    antialias: bool,
    x: Value,
    lengths: Sequence[Dim],
    corners: bool,
    *given: Float | None,
) -> Value:
    if not is_float(x):
        raise Unsupported("it blends integers")
    axes = _axes(x, lengths, [None] * len(lengths) if corners else given)
    factors = [_resize_factor(axis) for axis in axes]
    by_sizes = all(axis.factor is None or axis.exact_factor for axis in axes)
    if not antialias and x.dtype != DOUBLE and (by_sizes or None not in factors):
        spacing = "align_corners" if corners else "half_pixel"
        return _resized(x, axes, factors, kernel, spacing)
    x = widen(x)
    for axis in reversed(axes):
        if axis.exact_factor != 1:
            taps = _smoothing_taps if antialias else _taps
            places, weights = taps(kernel, axis, axis.step(x.dtype, corners), corners)
            weights = unsqueezed(weights, range(2, rank(x) - axis.position + 1))
            blended = op.Gather(x, places, axis=axis.position) * weights
            result = op.ReduceSum(blended, [axis.position + 1], keepdims=0)
            x = with_shape(result, replaced(shape(x), axis.position, axis.length))
    return x


def _weight(kernel: str, distance: Value, sharpness: float) -> Value:
    distance = op.Abs(distance)
    if kernel == "linear":
        return op.Relu(1 - distance)
    if kernel == "cubic":
        near = ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1
        far = (((distance - 5) * distance + 8) * distance - 4) * sharpness
        inside = op.Where(distance < 1, near, far)
    else:
        angle = op.Max(distance, 1e-10) * math.pi
        inside = op.Sin(angle) / angle * (op.Sin(angle / 3) / (angle / 3))
    return where(distance < _REACH[kernel], inside, 0)


def _taps(kernel: str, axis: _Axis, step: Value, corners: bool) -> tuple[Value, Value]:
    """For each sample, a row of the places that it blends and a row of their weights."""
    targets = cast_like(positions(axis.length, 1), step)
    spots = targets * step if corners else (targets + 0.5) * step - 0.5
    if kernel == "linear":
        spots = op.Where(axis.is_scaled_by(1), targets, op.Relu(spots))
    around = op.Floor(spots) + [float(n + 1) for n in range(-_REACH[kernel], _REACH[kernel])]
    return op.Clip(cast(around, INT64), 0, axis.size - 1), _weight(kernel, around - spots, -0.75)


def _smoothing_taps(kernel: str, axis: _Axis, step: Value, corners: bool) -> tuple[Value, Value]:
    """As `_taps`, with a kernel that widens with the step and ends at the border."""
    step = where(axis.is_scaled_by(1), 1, step)
    stretch = op.Max(step, 1)
    reach = stretch * _REACH[kernel]
    centers = (cast_like(positions(axis.length, 1), step) + 0.5) * step
    first = op.Max(cast(centers - reach + 0.5, INT64), 0)
    last = op.Min(cast(centers + reach + 0.5, INT64), axis.size) - 1
    around = first + op.Range(0, cast(op.Ceil(reach), INT64) * 2 + 1, 1)
    weights = _weight(kernel, (cast_like(around, step) - centers + 0.5) / stretch, -0.5)
    weights = where(around <= last, weights, 0)
    totals = op.ReduceSum(weights, [1])
    return op.Min(around, last), weights / where(op.Equal(totals, 0), 1, totals)


def scaled_sizes(x: torch.Tensor, factors: Sequence[float]) -> list[int | torch.SymInt]:
    return [_scaled_size(size, factor) for size, factor in zip(x.shape[2:], factors)]


def _scaled_size(size: int, factor: float) -> int | torch.SymInt:
    """int(size * factor), in integers where the factor is a simple fraction that allows it.

    Only a product that should be whole can round to the wrong side, and it does not if the float
    falls short of the fraction by at most half a step in the last place of any product.
    """
    if type(factor) is float and factor > 0:
        fraction = Fraction(factor).limit_denominator(1024)
        if float(fraction) == factor and fraction - Fraction(factor) <= fraction / 2**54:
            return size * fraction.numerator // fraction.denominator
    return torch.sym_int(size * factor)


def _with_sizes(
    operator: OpOverload, x: torch.Tensor, sizes: Sequence[int] | None, *settings: Any
) -> torch.Tensor:
    """The `vec` overload by the default one. Only some modes have `align_corners`."""
    *corners, factors = settings
    return operator(x, sizes or scaled_sizes(x, factors), *corners, *(factors or ()))


for (_mode, _antialias, _), _name in OPERATORS.items():
    if (_operator := getattr(aten, _name, None)) is None:
        continue
    decomposes(_operator.vec)(functools.partial(_with_sizes, _operator.default))
    if _kernel := next((kernel for kernel in _REACH if _mode.endswith(kernel)), None):
        lowers(_operator.default)(functools.partial(interpolate, _kernel, _antialias))
    else:
        lowers(_operator.default)(functools.partial(nearest, 0.0 if _mode == "nearest" else 0.5))


def _at_rounded_pixels(grid: Value, space: Sequence[Dim], corners: bool, whole: bool) -> Value:
    """A float32 grid that points where torch samples, which finds the pixels in half precision."""
    spans = [size - 1 if corners else size for size in space]
    sizes = cast_like(cast(spans, INT64), grid)
    pixels = widen((grid + 1) / 2 * sizes if corners else ((grid + 1) * sizes - 1) / 2)
    pixels = op.Round(pixels) if whole else pixels
    return (pixels * 2 + (0.0 if corners else 1.0)) / op.Max(
        cast_like(cast(spans, INT64), pixels), 1
    ) - 1


@lowers(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d, promote="result")
def grid_sample(x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Value:
    if x.dtype in HALVES:
        x, grid = widen(x), _at_rounded_pixels(grid, shape(x)[:1:-1], corners, mode == 1)
    if (mode, padding) == (1, 2):  # ONNX Runtime rounds before it reflects, so ties would differ
        turns = op.Floor((grid - 1) / 4)
        grid, padding = op.Where(op.Abs(grid) <= 1, grid, op.Abs(grid - 3 - turns * 4) - 1), 1
    return op.GridSample(
        x,
        grid,
        mode=("linear", "nearest", "cubic")[mode],
        padding_mode=("zeros", "border", "reflection")[padding],
        align_corners=int(corners),
    )


@lowers(aten.affine_grid_generator)
def affine_grid(theta: Value, sizes: Sequence[Dim], corners: bool) -> Value:
    """AffineGrid is recent, and puts the one point of an axis of size 1 at its end."""
    theta, space = widen(theta), sizes[2:]
    columns = unsqueezed(theta, range(1, len(space) + 1))
    grid = op.Gather(columns, len(space), axis=-1)
    for column, size in enumerate(reversed(space)):
        offsets = cast(positions(size, column + 1) * 2 - (size - 1), dtype_of(theta))
        spots = offsets / cast_like(dims.maximum(size - 1, 1) if corners else size, offsets)
        grid = grid + spots * op.Gather(columns, column, axis=-1)
    return grid
