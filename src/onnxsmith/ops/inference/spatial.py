"""Rules for convolution, pooling and resampling."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import numpy as np

from onnxsmith.ir import Dim, Node, dims
from onnxsmith.ops.inference import facts
from onnxsmith.ops.inference.rules import (
    Dims,
    elements,
    fresh,
    given,
    integers,
    numbers,
    shape,
    shape_or,
    shape_rule,
    tamed,
)

_SAME = ("SAME_UPPER", "SAME_LOWER")
_windows_fit: ContextVar[bool] = ContextVar("windows_fit", default=True)


@contextmanager
def assuming_windows_fit(assumed: bool) -> Iterator[None]:
    """Say whether a pool's input is at least as large as its window, which PyTorch requires.

    ONNX Runtime may make one window of a smaller input, where the formula for the size gives none.
    """
    token = _windows_fit.set(assumed)
    try:
        yield
    finally:
        _windows_fit.reset(token)


def windows(
    get: Callable[[str], Any], kernel: Sequence[Dim]
) -> Iterator[tuple[Dim, int, int, int]]:
    """For each spatial axis: the dilated kernel's extent, the stride and the two pads."""
    rank = len(kernel)
    strides, dilations = get("strides") or [1] * rank, get("dilations") or [1] * rank
    pads = (get("auto_pad") != "VALID" and get("pads")) or [0] * 2 * rank
    for axis, size in enumerate(kernel):
        yield (size - 1) * dilations[axis] + 1, strides[axis], pads[axis], pads[axis + rank]


def _slid(node: Node, sizes: Dims, kernel: Sequence[Dim]) -> list[Dim]:
    get = node.attributes.get
    same, ceil = get("auto_pad") in _SAME, get("ceil_mode", 0)
    if same and max(get("dilations") or [1]) > 1 and node.op_type.endswith("Pool"):
        return list(fresh(len(sizes)))  # ONNX pads for the dilated window, and its runtime does not
    counts = [
        (size + window[1] - 1) // window[1] if same else _window_count(size, *window, ceil)
        for size, window in zip(sizes, windows(get, kernel), strict=True)
    ]
    # Where not one window fits, the runtime may still give one.
    return [dims.symbol() if isinstance(n, int) and n <= 0 else tamed(n) for n in counts]


@lru_cache(1 << 12)
def _window_count(size: Dim, extent: Dim, stride: int, before: int, after: int, ceil: int) -> Dim:
    if ceil:  # a window may hang over the end, but not start in the padding there
        return (size + before + dims.minimum(after - extent + stride, 0) + stride - 1) // stride
    return (size + before + after - extent) // stride + 1


def _input_and_weights(node: Node) -> tuple[Dims, Dims]:
    position = 3 if node.op_type == "QLinearConv" else 1
    rank = given(node, 0).rank or len(shape(node, position))
    return shape_or(node, 0, rank), shape_or(node, position, rank)


@shape_rule("Conv ConvInteger QLinearConv DeformConv")
def _conv(node: Node, version: int) -> Dims:
    source, weights = _input_and_weights(node)
    facts.unify(source[1], weights[1] * node.attributes.get("group", 1))
    kernel = node.attributes.get("kernel_shape") or weights[2:]
    return (source[0], weights[0], *_slid(node, source[2:], kernel))


def _spread(node: Node, sizes: Dims, kernel: Sequence[Dim]) -> list[Dim]:
    """The sizes from which sliding the kernel gives `sizes`."""
    extras = node.attributes.get("output_padding") or [0] * len(sizes)
    same = node.attributes.get("auto_pad") in _SAME
    result = []
    for size, extra, (extent, stride, before, after) in zip(
        sizes, extras, windows(node.attributes.get, kernel)
    ):
        full = (size - 1) * stride + extent + extra
        result.append(tamed(dims.minimum(full, size * stride) if same else full - before - after))
    return result


@shape_rule("ConvTranspose")
def _conv_transpose(node: Node, version: int) -> Dims:
    source, weights = _input_and_weights(node)
    get = node.attributes.get
    facts.unify(source[1], weights[0])
    sizes = get("output_shape") or _spread(node, source[2:], get("kernel_shape") or weights[2:])
    return (source[0], weights[1] * get("group", 1), *sizes[2 - len(source) :])


@shape_rule("AveragePool LpPool MaxPool")
def _pool(node: Node, version: int) -> list[Dims]:
    kernel = node.attributes["kernel_shape"]
    source = shape_or(node, 0, len(kernel) + 2)
    counts, get = _slid(node, source[2:], kernel), node.attributes.get
    if not (_windows_fit.get() or get("ceil_mode") or get("auto_pad") in _SAME):
        for axis, (extent, stride, before, after) in enumerate(windows(get, kernel)):
            smallest = extent - before - after
            may_overhang = stride > 1 and not dims.less_equal(smallest, source[axis + 2])
            if may_overhang and smallest != 1:  # the runtime refuses an empty axis
                counts[axis] = dims.symbol()
    return [(*source[:2], *counts)] * 2


@shape_rule("GlobalAveragePool GlobalLpPool GlobalMaxPool")
def _global_pool(node: Node, version: int) -> Dims:
    return (*shape(node)[:2], *[1] * len(shape(node)[2:]))


@shape_rule("MaxUnpool")
def _max_unpool(node: Node, version: int) -> Dims:
    kernel = node.attributes["kernel_shape"]
    source = shape_or(node, 0, len(kernel) + 2)
    if node.input(2) is not None:
        return elements(node.inputs[2]) or fresh(len(source))
    return (*source[:2], *_spread(node, source[2:], kernel))


@shape_rule("Resize Upsample")
def _resize(node: Node, version: int) -> Dims:
    result, get = list(shape(node)), node.attributes.get
    axes = get("axes") or range(len(result))
    sizes: Sequence[Dim] | None = None
    if node.input(3) is not None and given(node, 3).shape != (0,):
        if get("keep_aspect_ratio_policy", "stretch") == "stretch":
            sizes = elements(node.inputs[3])
    # With a region of interest, ONNX scales the region and its runtime the whole axis.
    elif get("coordinate_transformation_mode") != "tf_crop_and_resize":
        if "height_scale" in node.attributes:
            return (*result[:2], *fresh(2))
        scales = get("scales") or numbers(node, 1 if version < 11 else 2) or ()
        sizes = [_scaled(result[axis], scale) for axis, scale in zip(axes, scales)]
    for axis, size in zip(axes, sizes or fresh(len(axes)), strict=True):
        result[axis] = size
    return tuple(result)


def _scaled(size: Dim, scale: Dim | float) -> Dim:
    if not isinstance(scale, int | float):
        return size * scale
    if isinstance(size, int):
        return size if scale == 1 else int(np.float32(size) * np.float32(scale))
    numerator, denominator = scale.as_integer_ratio()
    # The runtime multiplies in float32, which is exact only for short binary fractions.
    return tamed(size * numerator // denominator) if denominator <= 256 else dims.symbol()


@shape_rule("GridSample")
def _grid_sample(node: Node, version: int) -> Dims:
    source, grid = _input_and_weights(node)
    return (facts.unify(source[0], grid[0]), source[1], *grid[1:-1])


@shape_rule("AffineGrid")
def _affine_grid(node: Node, version: int) -> Dims:
    batch, _, *sizes = integers(node, 1, 0)
    return (facts.unify(batch, shape_or(node, 0, 3)[0]), *sizes, len(sizes))


@shape_rule("Col2Im")
def _col2im(node: Node, version: int) -> Dims:
    batch, rows, _ = shape_or(node, 0, 3)
    return (batch, rows // dims.product(integers(node, 2, 1)), *integers(node, 1, 0))


@shape_rule("RoiAlign MaxRoiPool")
def _roi_pool(node: Node, version: int) -> Dims:
    get = node.attributes.get
    sizes = get("pooled_shape") or (get("output_height", 1), get("output_width", 1))
    return (shape_or(node, 1, 2)[0], shape_or(node, 0, 4)[1], *sizes)
