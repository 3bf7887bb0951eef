"""Discrete Fourier transforms. Signals are packed: a last axis holds their one or two parts."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from onnxsmith.exporter.operators.aten.concatenation import roll
from onnxsmith.exporter.operators.complex_value import PART_TYPES, Complex
from onnxsmith.exporter.operators.registry import (
    Scalar,
    aten,
    lowers,
    require_at_least,
    result_dtype,
)
from onnxsmith.exporter.operators.support.axes import (
    moved,
    narrowed,
    positions,
    replaced,
    size_from,
    unsqueezed,
    with_shape,
)
from onnxsmith.exporter.operators.support.axis_reductions import Axes
from onnxsmith.exporter.operators.support.dtypes import cast, cast_like, dtype_of, to_working_dtype
from onnxsmith.exporter.operators.support.numerics import where
from onnxsmith.exporter.operators.support.padding import pad_constant
from onnxsmith.exporter.operators.support.shapes import axis_of, rank, reshape, shape
from onnxsmith.ir import DataType, Dim, Value, dims
from onnxsmith.ops import current_builder, op

# ONNX Runtime's DFT is slow at a length that is no power of two, and in float32 loses three
# digits at a length of 1000. Up to this length a matrix product is faster. Past it,
# Bluestein's algorithm turns the transform into some whose length is a power of two.
_LONGEST_PRODUCT = 512
Lengths = dict[int, Dim]  # the length of the transform along each axis


def _by_product(x: Value, axis: int, length: Dim, inverse: bool, bins: Dim) -> Value:
    x = moved(x, [axis], [-2])
    *batch, count, parts = shape(x)
    turns = to_working_dtype(positions(count, 3) * positions(bins, 1) % length)
    angles = turns * (2 * math.pi if inverse else -2 * math.pi) / cast_like(length, turns)
    # From each part to each part: cos and sin, then -sin and cos, as shifts of the sine.
    shifts = to_working_dtype([1, 0, 2, 1][: 2 * dims.static(parts)]) * (math.pi / 2)
    basis = cast_like(op.Sin(angles + reshape(shifts, [parts, 1, 2])), x)
    y = reshape(x, [*batch, count * parts]) @ reshape(basis, [count * parts, bins * 2])
    return moved(reshape(y, [*batch, bins, 2]), [-2], [axis])


def _padded(x: Value, axis: int, length: Dim) -> Value:
    return pad_constant(x, [*[0, 0] * (rank(x) - 1 - axis), 0, length - shape(x)[axis]], 0)


def _power_of_two_from(least: Dim) -> Dim:
    if isinstance(least, int):
        return 1 << (least - 1).bit_length()
    powers = cast([1 << place for place in range(31)], DataType.INT64)
    return size_from(op.ReduceMin(where(powers < least, 1 << 31, powers), keepdims=0))


def _times(x: Value, factor: Value) -> Value:
    """The product of a packed signal and a packed complex one."""
    if shape(x)[-1] == 1:
        return x * factor
    real, imaginary = op.Split(x, [1, 1], axis=-1, _outputs=2)
    return real * factor + imaginary * (op.Gather(factor, [1, 0], axis=-1) * [-1.0, 1.0])


def _by_bluestein(x: Value, axis: int, length: Dim, inverse: bool, bins: Dim) -> Value:
    """As 2jk = j² + k² - (k - j)², the transform is a convolution with a chirp."""
    x = moved(x, [axis], [-2])
    count, last = shape(x)[-2], rank(x) - 2
    size = _power_of_two_from(count + bins)

    def chirp(places: Value, is_rising: bool) -> Value:
        """Whole turns are taken off in integers, which keeps the angles exact."""
        angles = (
            to_working_dtype(places * places % (2 * length)) / to_working_dtype(length) * math.pi
        )
        return op.Concat(op.Cos(angles), op.Sin(angles if is_rising else -angles), axis=-1)

    def transformed(signal: Value, backward: bool = False) -> Value:
        return with_shape(op.DFT(signal, None, -2, inverse=int(backward)), shape(signal))

    places = positions(size, 1)
    response = chirp(op.Where(places < bins, places, size - places), not inverse)
    signal = _padded(_times(x, chirp(positions(count, 1), inverse)), last, size)
    spectrum = _times(transformed(signal), op.Squeeze(transformed(unsqueezed(response, [0])), [0]))
    result = narrowed(transformed(spectrum, backward=True), last, 0, bins)
    return moved(_times(result, chirp(positions(bins, 1), inverse)), [-2], [axis])


def _dft_along(x: Value, axis: int, length: Dim, inverse: bool, bins: Dim) -> Value:
    """The first `bins` results of an unscaled transform of `x`, cut or padded to `length`."""
    require_at_least(length, 1, "a Fourier transform has at least one point")
    x = narrowed(x, axis, 0, dims.minimum(shape(x)[axis], length))
    is_power = isinstance(length, int) and length.bit_count() == 1
    is_short = isinstance(length, int) and length <= _LONGEST_PRODUCT and not is_power
    if is_short or current_builder().opset_version < 17:
        return _by_product(x, axis, length, inverse, bins)
    if not is_power and x.dtype != DataType.DOUBLE:
        return cast_like(_by_bluestein(to_working_dtype(x), axis, length, inverse, bins), x)
    sizes = replaced(shape(x), axis, length)
    is_half = bins != length and sizes[-1] == 1 and not inverse
    y = op.DFT(_padded(x, axis, length), None, axis, inverse=int(inverse), onesided=int(is_half))
    y = with_shape(y, replaced((*sizes[:-1], 2), axis, bins if is_half else length))
    y = narrowed(y, axis, 0, bins)
    return cast_like(y * cast_like(length, y) if inverse else y, x)


def _scaled(x: Value, lengths: Lengths, power: float) -> Value:
    """`x` divided by a power of the number of points."""
    count = dims.product(lengths.values())
    if not power:
        return x
    if isinstance(count, int):
        return x * count**-power
    return x / (cast_like(count, x) if power == 1 else op.Sqrt(cast_like(count, x)))


def _packed(x: Value | Complex) -> Value:
    if isinstance(x, Complex):
        return x.pack()
    dtype = PART_TYPES.get(result_dtype(), result_dtype())
    return unsqueezed(cast(x, dtype), [rank(x)])


def _is_own_mirror(length: Dim, bins: Dim, axes_after: int) -> Value:
    """Marks the first bin, and at an even length the middle one."""
    return op.Equal(positions(bins, axes_after) * 2 % length, 0)


def transform(
    x: Value | Complex, lengths: Lengths, inverse: bool, power: float, half: bool = False
) -> Complex:
    """With `half`, the last of the axes keeps only the bins that the others mirror."""
    if not lengths and isinstance(x, Complex):
        return x
    y, bins = _packed(x), dict(lengths)
    if half:
        last, length = bins.popitem()
        bins[last] = length // 2 + 1
    for axis in reversed(lengths):
        y = _dft_along(y, axis, lengths[axis], inverse, bins[axis])
    z = Complex.unpack(_scaled(y, lengths, power))
    if isinstance(x, Complex):
        return z
    # These bins are real. Rounding noise there would make their angle jump from pi to -pi.
    marks = [_is_own_mirror(lengths[a], bins[a], rank(x) - 1 - a) for a in lengths]
    return Complex(z.real, where(functools.reduce(op.And, marks), 0, z.imag))


def to_real(x: Value | Complex, lengths: Lengths, inverse: bool, power: float) -> Value:
    """The transform of a spectrum whose last axis holds one of two mirrored halves."""
    y = _packed(x)
    *others, last = lengths
    count = dims.minimum(shape(y)[last], lengths[last] // 2 + 1)
    y = narrowed(y, last, 0, count)
    for axis in others:
        y = _dft_along(y, axis, lengths[axis], inverse, lengths[axis])
    is_single = _is_own_mirror(lengths[last], count, rank(y) - 1 - last)
    y = _dft_along(
        y * where(is_single, 1, 2, dtype_of(y)), last, lengths[last], inverse, lengths[last]
    )
    return _scaled(op.Gather(y, 0, axis=-1), lengths, power)


def real_part(x: Value | Complex) -> Value:
    return x.real if isinstance(x, Complex) else x


def _lengths(
    x: Value, sizes: Dim | Sequence[Dim] | None, dim: Axes, from_half: bool = False
) -> Lengths:
    """What the arguments `n` or `s`, and `dim`, ask for. A size of -1 asks for the default."""
    if isinstance(sizes, Dim):
        sizes = [sizes]
    if isinstance(dim, int):
        dim = [dim]
    elif dim is None:
        dim = range(-(rank(x) if sizes is None else len(sizes)), 0)
    axes = [axis_of(x, d) for d in dim]
    defaults = [shape(x)[axis] for axis in axes]
    if from_half:
        defaults[-1] = 2 * (defaults[-1] - 1)
    return {
        axis: default if size == -1 else size
        for axis, default, size in zip(axes, defaults, sizes or defaults)
    }


def _register_fft(
    name: str, inverse: bool, *, from_half: bool = False, to_half: bool = False
) -> None:
    def lowering(
        x: Value | Complex, sizes: Dim | Sequence[Dim] | None, dim: Axes, norm: str | None
    ) -> Value | Complex:
        lengths = _lengths(real_part(x), sizes, dim, from_half)
        power = 0.5 if norm == "ortho" else float((norm == "forward") != inverse)
        if from_half:
            return to_real(x, lengths, inverse, power)
        return transform(x, lengths, inverse, power, to_half)

    operators = [getattr(aten, f"fft_{name}{axes}") for axes in ("", "2", "n")]
    lowers(*operators, complex=True)(lowering)
    if from_half:
        lowers(*operators)(lowering)


_register_fft("fft", inverse=False)
_register_fft("ifft", inverse=True)
_register_fft("rfft", inverse=False, to_half=True)
_register_fft("ihfft", inverse=True, to_half=True)
_register_fft("hfft", inverse=False, from_half=True)
_register_fft("irfft", inverse=True, from_half=True)


@lowers(aten._fft_c2c, complex=True)
def complex_to_complex(x: Complex, dim: Sequence[int], norm: int, forward: bool) -> Complex:
    return transform(x, _lengths(x.real, None, dim), not forward, norm / 2)


@lowers(aten._fft_r2c, complex=True)
def real_to_complex(x: Value, dim: Sequence[int], norm: int, onesided: bool) -> Complex:
    return transform(x, _lengths(x, None, dim), False, norm / 2, onesided)


@lowers(aten._fft_c2r, complex=True)
def complex_to_real(x: Complex, dim: Sequence[int], norm: int, length: Dim) -> Value:
    return to_real(x, _lengths(x.real, [*[-1] * (len(dim) - 1), length], dim), True, norm / 2)


def _shifted(x: Value, dim: Sequence[int] | None, direction: int) -> Value:
    axes = range(rank(x)) if dim is None else dim
    return roll(x, [direction * (shape(x)[axis] // 2) for axis in axes], axes) if rank(x) else x


lowers(aten.fft_fftshift)(lambda x, dim: _shifted(x, dim, 1))
lowers(aten.fft_ifftshift)(lambda x, dim: _shifted(x, dim, -1))


def _frequencies(cycles: Value, length: Dim, spacing: Scalar) -> Value:
    cycles = to_working_dtype(cycles)
    return cycles / (cast_like(length, cycles) * cast_like(spacing, cycles))


@lowers(aten.fft_fftfreq)
def frequencies(length: Dim, spacing: Scalar, *, dtype: DataType | None) -> Value:
    cycles = positions(length)
    return _frequencies(op.Where(cycles * 2 < length, cycles, cycles - length), length, spacing)


@lowers(aten.fft_rfftfreq)
def half_frequencies(length: Dim, spacing: Scalar, *, dtype: DataType | None) -> Value:
    return _frequencies(positions(length // 2 + 1), length, spacing)
