"""The short-time Fourier transform and its inverse."""

from __future__ import annotations

from onnxsmith.exporter.operators.aten.fourier import real_part, to_real, transform
from onnxsmith.exporter.operators.aten.padding import pad
from onnxsmith.exporter.operators.aten.slicing import unfold
from onnxsmith.exporter.operators.complex_value import Complex
from onnxsmith.exporter.operators.registry import Unsupported, aten, lowers
from onnxsmith.exporter.operators.support.axes import moved, narrowed, transposed
from onnxsmith.exporter.operators.support.axis_reductions import total
from onnxsmith.exporter.operators.support.dtypes import cast_like
from onnxsmith.exporter.operators.support.padding import pad_constant
from onnxsmith.exporter.operators.support.shapes import expand, full, rank, reshape, shape
from onnxsmith.ir import Dim, Value, dims


def _centred(taper: Value | Complex | None, length: Dim | None, n_fft: Dim, signal: Value) -> Value:
    """The window, as long as a frame."""
    if isinstance(taper, Complex):
        raise Unsupported("its window is complex")
    length = n_fft if length is None else length
    taper = full([length], 1, signal.dtype) if taper is None else cast_like(taper, signal)
    before = (n_fft - length) // 2
    return pad_constant(taper, [before, n_fft - length - before], 0)


@lowers(aten.stft.center)
@lowers(aten.stft.center, complex=True)
def stft(
    x: Value | Complex,
    n_fft: Dim,
    hop: Dim | None,
    win_length: Dim | None,
    taper: Value | Complex | None,
    center: bool,
    pad_mode: str,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    align_to_window: bool | None,
) -> Value | Complex:
    if align_to_window:
        raise Unsupported("it has no lowering for align_to_window")
    weights = _centred(taper, win_length, n_fft, real_part(x))

    def framed(part: Value) -> Value:
        part = pad(part, [n_fft // 2] * 2, pad_mode, None) if center else part
        return unfold(part, -1, n_fft, n_fft // 4 if hop is None else hop) * weights

    is_complex = isinstance(x, Complex)
    frames = x.map(framed) if isinstance(x, Complex) else framed(x)
    half = not is_complex if onesided is None else onesided
    spectra = transform(frames, {rank(real_part(x)): n_fft}, False, 0.5 if normalized else 0, half)
    spectra = spectra.map(transposed)
    return spectra if return_complex or (is_complex and return_complex is None) else spectra.pack()


@lowers(aten.stft.default)
@lowers(aten.stft.default, complex=True)
def uncentred_stft(
    x: Value | Complex,
    n_fft: Dim,
    hop: Dim | None,
    win_length: Dim | None,
    taper: Value | Complex | None,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    align_to_window: bool | None,
) -> Value | Complex:
    return stft(
        x,
        n_fft,
        hop,
        win_length,
        taper,
        center=False,
        pad_mode="constant",
        normalized=normalized,
        onesided=onesided,
        return_complex=return_complex,
        align_to_window=align_to_window,
    )


def _overlap_add(frames: Value, hop: Dim) -> Value:
    """The sum of frames that each start `hop` after the one before.

    Row i holds the i-th piece of length `hop` of every frame, and then zeros. Reshaping to rows
    that are one hop shorter shifts row i by i hops, so the sum of the rows is the signal.
    """
    *batch, count, size = shape(frames)
    pieces, axis = dims.ceildiv(size, hop), len(batch)
    frames = pad_constant(frames, [0, pieces * hop - size, 0, pieces], 0)
    rows = moved(reshape(frames, [*batch, count + pieces, pieces, hop]), [-2], [-3])
    stream = reshape(rows, [*batch, pieces * (count + pieces) * hop])
    width = (count + pieces - 1) * hop
    skewed = reshape(narrowed(stream, axis, 0, pieces * width), [*batch, pieces, width])
    return total(skewed, axis)


@lowers(aten.istft, complex=True)
def istft(
    x: Complex,
    n_fft: Dim,
    hop: Dim | None,
    win_length: Dim | None,
    taper: Value | Complex | None,
    center: bool,
    normalized: bool,
    onesided: bool | None,
    length: Dim | None,
    return_complex: bool,
) -> Value | Complex:
    weights = _centred(taper, win_length, n_fft, x.real)
    hop = n_fft // 4 if hop is None else hop
    count, axis = shape(x.real)[-1], rank(x.real) - 1
    start = n_fft // 2 if center else 0
    whole = n_fft + hop * (count - 1)
    length = whole - 2 * start if length is None else length
    covered = dims.minimum(length, whole - start)
    envelope = narrowed(
        _overlap_add(expand(weights * weights, [count, n_fft]), hop), 0, start, covered
    )

    def signal(frames: Value) -> Value:
        summed = narrowed(_overlap_add(frames * weights, hop), axis - 1, start, covered)
        return pad_constant(summed / envelope, [0, length - covered], 0)

    spectra = x.map(transposed)
    power = 0.5 if normalized else 1
    if return_complex:
        return transform(spectra, {axis: n_fft}, inverse=True, power=power).map(signal)
    return signal(to_real(spectra, {axis: n_fft}, inverse=True, power=power))
