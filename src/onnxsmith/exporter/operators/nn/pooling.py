"""Pooling. What ONNX's operators cannot express is gathered window by window."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from onnxsmith.exporter.operators.registry import LoweringFunction, aten, lowers
from onnxsmith.exporter.operators.support.axes import permuted, positions, unsqueezed
from onnxsmith.exporter.operators.support.axis_reductions import any_true, average, extreme, total
from onnxsmith.exporter.operators.support.dtypes import cast, cast_like, is_float, widen
from onnxsmith.exporter.operators.support.numerics import where
from onnxsmith.exporter.operators.support.shapes import full, rank, reshape, shape
from onnxsmith.exporter.operators.support.spatial import (
    Attributes,
    Dims,
    is_static,
    per_axis,
    sizes_attribute,
    with_batch_axis,
)
from onnxsmith.ir import DataType, Dim, Value, dims
from onnxsmith.ops import op

_LONG_MEAN = 1 << 17  # GlobalAveragePool adds in order, and drifts on a flat plane of this size


class _Windows(NamedTuple):
    """The windows along one axis, as columns with a row for each."""

    first: Value
    last: Value
    area: Value  # what an average divides by
    width: Dim  # no window has more elements
    gap: Dim = 1

    def places(self) -> tuple[Value, Value]:
        """Each window's places, padded with its last one, and which of them are no padding."""
        wanted = self.first + positions(self.width) * self.gap
        return op.Min(wanted, self.last), wanted <= self.last


class _SlidingKernel(NamedTuple):
    """How a kernel moves along one axis."""

    size: Dim
    kernel: Dim
    stride: Dim
    pad: Dim = 0
    gap: Dim = 1
    ceil: bool = False

    @property
    def extent(self) -> Dim:
        return (self.kernel - 1) * self.gap + 1

    @property
    def length(self) -> Dim:
        room = self.size + 2 * self.pad - self.extent
        if self.ceil:  # a window may hang over the end, but not start in the padding there
            room += dims.minimum(self.stride - 1, self.extent - self.pad - 1)
        return room // self.stride + 1

    @property
    def is_whole(self) -> bool:
        return (self.kernel, self.pad, self.gap, self.length) == (self.size, 0, 1, 1)

    def windows(self, count_padding: bool = False) -> _Windows:
        start = positions(self.length, 1) * self.stride - self.pad
        end = op.Min(start + self.extent, self.size + self.pad)
        first = op.Max(start, op.Mod(start, self.gap))
        last = first + (op.Min(end, self.size) - 1 - first) / self.gap * self.gap
        area = end - start if count_padding else last + 1 - first
        return _Windows(first, last, area, self.kernel, self.gap)


def _slides(
    x: Value, count: int, kernel: Dims, stride: Dims, padding: Dims, gap: Dims, ceil: bool
) -> list[_SlidingKernel]:
    settings = (per_axis(sizes, count) for sizes in (kernel, stride or kernel, padding, gap))
    return [_SlidingKernel._make([*row, ceil]) for row in zip(shape(x)[-count:], *settings)]


def _attributes(slides: Sequence[_SlidingKernel]) -> Attributes | None:
    """The attributes of an ONNX pooling operator, if it finds the same windows in every opset."""
    _, kernel, stride, pads, gaps, _ = zip(*slides)
    if not is_static(kernel, stride, pads, gaps):
        return None
    ceil = any(slide.length != slide._replace(ceil=False).length for slide in slides)
    if ceil and any(slide.stride > slide.extent - slide.pad for slide in slides):
        return None  # before opset 22, a last window that starts in the padding is kept
    return {
        "kernel_shape": list(kernel),
        "strides": list(stride),
        "pads": list(pads) * 2,
        "dilations": sizes_attribute(gaps, 1),
        "ceil_mode": int(ceil) or None,
    }


def _adaptive_windows(size: Dim, count: Dim) -> _Windows:
    divisor = dims.maximum(count, 1)
    steps = positions(count, 1) * size
    first, end = steps / divisor, (steps + (size + count - 1)) / divisor
    width = dims.minimum(dims.ceildiv(size, divisor) + 1, size)
    return _Windows(first, end - 1, end - first, width)


def _even_slides(x: Value, counts: Dims) -> list[_SlidingKernel] | None:
    """Adaptive pooling as plain pooling, where the windows tile the input."""
    slides = []
    for size, count in zip(shape(x)[-len(counts) :], counts):
        if count != 1 and not (is_static([size, count]) and count and size % count == 0):
            return None
        slides.append(_SlidingKernel(size, size // count, size // count))
    return slides


def _sums(x: Value, windows: Sequence[_Windows], divide: bool = True) -> Value:
    for axis, along in enumerate(windows, rank(x) - len(windows)):
        places, inside = along.places()
        after = range(2, rank(x) - axis + 1)
        taken = where(unsqueezed(inside, after), op.Gather(x, places, axis=axis), 0)
        x = total(taken, axis + 1)
        if divide:
            x = x / reshape(cast_like(along.area, x), [shape(x)[axis], *[1] * len(after)])
    return x


def _means(x: Value, slides: Sequence[_SlidingKernel], count_padding: bool) -> Value:
    if all(slide.is_whole for slide in slides):
        is_long = dims.less_equal(_LONG_MEAN, dims.product(shape(x)[-len(slides) :]))
        if rank(x) == len(slides) + 2 and not is_long:
            return op.GlobalAveragePool(x)
        return average(x, range(-len(slides), 0), True)
    attributes = _attributes(slides)
    if attributes is None or x.dtype == DataType.DOUBLE:
        return _sums(widen(x), [slide.windows(count_padding) for slide in slides])
    pool = functools.partial(op.AveragePool, count_include_pad=int(count_padding), **attributes)
    return with_batch_axis(x, len(slides), pool)


def avg_pool(
    count: int,
    x: Value,
    kernel: Dims,
    stride: Dims,
    padding: Dims,
    ceil: bool,
    count_padding: bool,
    divisor: Dim | None = None,
) -> Value:
    slides = _slides(x, count, kernel, stride, padding, [1], ceil)
    if divisor is None and is_float(x):
        return _means(x, slides, count_padding)
    windows = [slide.windows(count_padding) for slide in slides]
    sums = _sums(widen(x), windows, divide=False)
    if divisor is not None:
        return sums / cast_like(divisor, sums)
    areas = [reshape(w.area, [shape(w.area)[0], *[1] * i]) for i, w in enumerate(windows[::-1])]
    return sums / cast_like(functools.reduce(op.Mul, areas), sums)


def adaptive_avg_pool(count: int, x: Value, sizes: Dims) -> Value:
    sizes = per_axis(sizes, count)
    if tuple(sizes) == shape(x)[-count:]:
        return x
    if slides := _even_slides(x, sizes):
        return _means(x, slides, False)
    return _sums(widen(x), list(map(_adaptive_windows, shape(x)[-count:], sizes)))


def _in_windows(x: Value, windows: Sequence[_Windows]) -> Value:
    """`x` with windows along each pooled axis, and a last axis for their elements."""
    front = rank(x) - len(windows)
    for position, along in enumerate(windows):
        x = op.Gather(x, along.places()[0], axis=front + 2 * position)
    x = permuted(x, [*range(front), *range(front, rank(x), 2), *range(front + 1, rank(x), 2)])
    return reshape(x, [*shape(x)[: -len(windows)], dims.product(shape(x)[-len(windows) :])])


def _largest_places(x: Value, windows: Sequence[_Windows]) -> Value:
    """Where in its plane each window has its first largest element, or its last NaN."""
    plane, elements = shape(x)[-len(windows) :], _in_windows(x, windows)
    best = op.ArgMax(elements, axis=-1, keepdims=0)
    if is_float(x):
        nans = cast(op.IsNaN(elements), DataType.INT32)
        last = op.ArgMax(nans, axis=-1, keepdims=0, select_last_index=1)
        best = op.Where(any_true(nans, -1), last, best)
    places = _in_windows(reshape(positions(dims.product(plane)), plane), windows)
    *counts, width = shape(places)
    rows = reshape(positions(dims.product(counts)) * width, counts)
    return op.Gather(reshape(places, [dims.product(counts) * width]), rows + best)


def _maxima(x: Value, windows: Sequence[_Windows]) -> Value:
    for axis, along in enumerate(windows, rank(x) - len(windows)):
        x = extreme(op.Gather(x, along.places()[0], axis=axis), axis + 1)
    return x


def _largest(x: Value, slides: Sequence[_SlidingKernel]) -> Value:
    if (attributes := _attributes(slides)) and all(slide.pad < slide.kernel for slide in slides):
        return with_batch_axis(x, len(slides), lambda x: op.MaxPool(x, **attributes))
    if all(slide.is_whole for slide in slides):
        return extreme(x, range(-len(slides), 0), True)
    return _maxima(x, [slide.windows() for slide in slides])


def max_pool(
    count: int, x: Value, kernel: Dims, stride: Dims, padding: Dims, dilation: Dims, ceil: bool
) -> Value:
    return _largest(x, _slides(x, count, kernel, stride, padding, dilation, ceil))


def max_pool_with_indices(
    count: int, x: Value, kernel: Dims, stride: Dims, padding: Dims, dilation: Dims, ceil: bool
) -> tuple[Value, Value]:
    """MaxPool's own indices are invalid for a window of NaN or -inf. Unused ones cost nothing."""
    slides = _slides(x, count, kernel, stride, padding, dilation, ceil)
    return _largest(x, slides), _largest_places(x, [slide.windows() for slide in slides])


def adaptive_max_pool(count: int, x: Value, sizes: Dims) -> tuple[Value, Value]:
    sizes = per_axis(sizes, count)
    windows = list(map(_adaptive_windows, shape(x)[-count:], sizes))
    slides = _even_slides(x, sizes)
    values = _largest(x, slides) if slides else _maxima(x, windows)
    return values, _largest_places(x, windows)


@lowers(aten.max_unpool2d, aten.max_unpool3d)
def max_unpool(x: Value, places: Value, sizes: Dims, *unused: Dims) -> Value:
    front, plane = shape(x)[: -len(sizes)], shape(x)[-len(sizes) :]
    x, places = (reshape(y, [*front, dims.product(plane)]) for y in (x, places))
    zeros = full([*front, dims.product(sizes)], 0, x.dtype)
    return reshape(op.ScatterElements(zeros, places, x, axis=-1), [*front, *sizes])


_FAMILIES: dict[str, LoweringFunction] = {
    "avg_pool{}d": avg_pool,
    "adaptive_avg_pool{}d": adaptive_avg_pool,
    "_adaptive_avg_pool{}d": adaptive_avg_pool,
    "max_pool{}d": max_pool,
    "max_pool{}d_with_indices": max_pool_with_indices,
    "adaptive_max_pool{}d": adaptive_max_pool,
}
for _name, _function in _FAMILIES.items():
    for _count in (1, 2, 3):
        lowers(f"aten::{_name.format(_count)}")(functools.partial(_function, _count))
