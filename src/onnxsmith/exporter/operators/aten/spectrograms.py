"""The short-time Fourier transform and its inverse."""

from __future__ import annotations

from typing import Any

from onnxsmith.exporter.operators.aten.fourier import real_part, to_real, transform
from onnxsmith.exporter.operators.aten.padding import pad
from onnxsmith.exporter.operators.aten.slicing import unfold
from onnxsmith.exporter.operators.registry import Unsupported, aten, lowers
from onnxsmith.exporter.operators.support.axes import moved, transposed, window
from onnxsmith.exporter.operators.support.axis_reductions import total
from onnxsmith.exporter.operators.support.complex_value import Complex
from onnxsmith.exporter.operators.support.dtypes import like
from onnxsmith.exporter.operators.support.padding import pad_constant
from onnxsmith.exporter.operators.support.shapes import expand, full, rank, reshape, shape
from onnxsmith.ir import Dim, Value, dims


def _centred(taper: Any, length: Dim | None, n_fft: Dim, signal: Value) -> Value:
    """The window, as long as a frame."""
    if isinstance(taper, Complex):
        raise Unsupported("its window is complex")
    length = n_fft if length is None else length
    taper = full([length], 1, signal.dtype) if taper is None else like(taper, signal)
    before = (n_fft - length) // 2
    return pad_constant(taper, [before, n_fft - length - before], 0)


@lowers(aten.stft.center)
@lowers(aten.stft.center, complex=True)
def stft(
    x: Value | Complex,
    n_fft: Dim,
    hop: Dim | None,
    win_length: Dim | None,
    taper: Any,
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
    spectra = transform(frames, {rank(real_part(x)): n_fft}, False, normalized / 2, half)
    spectra = spectra.map(transposed)
    return spectra if return_complex or (is_complex and return_complex is None) else spectra.pack()


@lowers(aten.stft.default)
@lowers(aten.stft.default, complex=True)
def uncentred_stft(x: Any, n_fft: Dim, hop: Any, win_length: Any, taper: Any, *rest: Any) -> Any:
    return stft(x, n_fft, hop, win_length, taper, False, "constant", *rest)


def _overlap_add(frames: Value, hop: Dim) -> Value:
    """Cut the frames into hops. Read with rows one hop shorter, each row moves one hop on."""
    *batch, count, size = shape(frames)
    pieces, axis = dims.ceildiv(size, hop), len(batch)
    frames = pad_constant(frames, [0, pieces * hop - size, 0, pieces], 0)
    rows = moved(reshape(frames, [*batch, count + pieces, pieces, hop]), [-2], [-3])
    stream, width = (
        reshape(rows, [*batch, pieces * (count + pieces) * hop]),
        (count + pieces - 1) * hop,
    )
    skewed = reshape(window(stream, axis, 0, pieces * width), [*batch, pieces, width])
    return total(skewed, axis)


@lowers(aten.istft, complex=True)
def istft(
    x: Complex,
    n_fft: Dim,
    hop: Dim | None,
    win_length: Dim | None,
    taper: Any,
    center: bool,
    normalized: bool,
    onesided: bool | None,
    length: Dim | None,
    return_complex: bool,
) -> Value | Complex:
    weights, hop = _centred(taper, win_length, n_fft, x.real), n_fft // 4 if hop is None else hop
    count, axis = shape(x.real)[-1], rank(x.real) - 1
    start, whole = n_fft // 2 if center else 0, n_fft + hop * (count - 1)
    length = whole - 2 * start if length is None else length
    covered = dims.minimum(length, whole - start)
    envelope = window(
        _overlap_add(expand(weights * weights, [count, n_fft]), hop), 0, start, covered
    )

    def signal(frames: Value) -> Value:
        summed = window(_overlap_add(frames * weights, hop), axis - 1, start, covered)
        return pad_constant(summed / envelope, [0, length - covered], 0)

    arguments = x.map(transposed), {axis: n_fft}, True, 0.5 if normalized else 1
    return transform(*arguments).map(signal) if return_complex else signal(to_real(*arguments))
