"""Convolutions, and the patches that they slide over."""

from __future__ import annotations

from onnxsmith.exporter.operators.registry import aten, lowers
from onnxsmith.exporter.operators.support.axes import flat, moved, permuted, positions, unsqueezed
from onnxsmith.exporter.operators.support.numerics import where
from onnxsmith.exporter.operators.support.padding import pad_constant
from onnxsmith.exporter.operators.support.shapes import expand, full, numel, rank, reshape, shape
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


def padded(x: Value, before: Dims, after: Dims) -> Value:
    """`x` with zeros around its last axes. A negative amount crops."""
    return pad_constant(x, [n for pair in zip(before[::-1], after[::-1]) for n in pair], 0)


@lowers(aten.conv1d, aten.conv2d, aten.conv3d, aten._convolution_mode, promote="result")
def conv(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Dims,
    padding: Dims | str,
    dilation: Dims,
    groups: Dim,
) -> Value:
    kernel = shape(weight)[2:]
    stride, dilation = per_axis(stride, len(kernel)), per_axis(dilation, len(kernel))
    if padding == "same":
        reach = [(size - 1) * step for size, step in zip(kernel, dilation)]
        before, after = [n // 2 for n in reach], [n - n // 2 for n in reach]
    else:
        before = after = per_axis(0 if isinstance(padding, str) else padding, len(kernel))
    if x.dtype == DataType.DOUBLE:
        x = padded(x, before, after)
        return with_batch_axis(
            x, len(kernel), lambda x: _by_product(x, weight, bias, stride, dilation, groups)
        )
    if not is_static(before, after):
        x, before, after = padded(x, before, after), [], []
    settings = _settings(kernel, stride, before + after, dilation, groups)
    return with_batch_axis(x, len(kernel), lambda x: op.Conv(x, weight, bias, **settings))


def _by_product(
    x: Value, weight: Value, bias: Value | None, stride: Dims, dilation: Dims, groups: Dim
) -> Value:
    """ONNX Runtime has no convolution in float64."""
    filters, *kernel = shape(weight)
    columns, counts = _patches(x, kernel[1:], dilation, stride)
    batch, depth, places = shape(x)[0], dims.product(kernel), dims.product(counts)
    rows = reshape(weight, [groups, filters // groups, depth])
    product = rows @ reshape(columns, [batch, groups, depth, places])
    result = reshape(product, [batch, filters, *counts])
    return result if bias is None else result + unsqueezed(bias, range(1, len(counts) + 1))


def _patches(x: Value, kernel: Dims, dilation: Dims, stride: Dims) -> tuple[Value, list[Dim]]:
    """`x` with axes for the kernel, then axes for its places; and how many places each has."""
    front = rank(x) - len(kernel)
    counts: list[Dim] = []
    for size, gap, step in zip(kernel, dilation, stride):
        axis = front + 2 * len(counts)
        count = (shape(x)[axis] - (size - 1) * gap - 1) // step + 1
        counts.append(count)
        x = op.Gather(x, positions(size, 1) * gap + positions(count) * step, axis=axis)
    order = [*range(front), *range(front, rank(x), 2), *range(front + 1, rank(x), 2)]
    return permuted(x, order), counts


def _transposed_by_product(
    x: Value, weight: Value, stride: Dims, groups: Dim, dilation: Dims
) -> Value:
    """A plain convolution with the mirrored kernel, over `x` with zeros between its elements."""
    channels, filters, *kernel = shape(weight)
    for axis, step in enumerate(stride, rank(x) - len(kernel)):
        size = shape(x)[axis]
        places = positions((size - 1) * step + 1, rank(x) - axis - 1)
        spread = op.Gather(x, positions((size - 1) * step + 1) / step, axis=axis)
        x = where(op.Equal(places % step, 0), spread, 0)
    for axis, size in enumerate(kernel, 2):
        weight = op.Gather(weight, op.Sub(size - 1, positions(size)), axis=axis)
    weight = moved(reshape(weight, [groups, channels // groups, filters, *kernel]), [1], [2])
    weight = reshape(weight, [groups * filters, channels // groups, *kernel])
    reach = [(size - 1) * gap for size, gap in zip(kernel, dilation)]
    return conv(x, weight, None, [1], reach, dilation, groups)


def _settings(kernel: Dims, stride: Dims, pads: Dims, dilation: Dims, groups: Dim) -> Attributes:
    return {
        "kernel_shape": list(kernel) if is_static(kernel) else None,
        "strides": sizes_attribute(stride),
        "pads": sizes_attribute(pads),
        "dilations": sizes_attribute(dilation),
        "group": dims.static(groups),
    }


@lowers(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d, promote="result")
def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Dims,
    padding: Dims,
    extra: Dims,
    groups: Dim,
    dilation: Dims,
) -> Value:
    count = rank(weight) - 2
    stride, padding, extra, dilation = (
        per_axis(sizes, count) for sizes in (stride, padding, extra, dilation)
    )
    if x.dtype == DataType.DOUBLE:
        whole = _transposed_by_product(x, weight, stride, groups, dilation)
    elif is_static(padding, extra) and all(n < step for n, step in zip(extra, stride)):
        settings = _settings(shape(weight)[2:], stride, padding * 2, dilation, groups)
        settings["output_padding"] = sizes_attribute(extra, 0)
        return with_batch_axis(x, count, lambda x: op.ConvTranspose(x, weight, bias, **settings))
    else:
        whole = conv_transpose(x, weight, None, stride, [0], [0], groups, dilation)
    result = padded(whole, [-n for n in padding], [e - n for e, n in zip(extra, padding)])
    return result if bias is None else result + unsqueezed(bias, range(1, count + 1))


@lowers(aten.convolution, aten._convolution, promote="result")
def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Dims,
    padding: Dims,
    dilation: Dims,
    is_transposed: bool,
    extra: Dims,
    groups: Dim,
    *cudnn_flags: bool,
) -> Value:
    if is_transposed:
        return conv_transpose(x, weight, bias, stride, padding, extra, groups, dilation)
    return conv(x, weight, bias, stride, padding, dilation, groups)


@lowers(aten.conv_tbc)
def conv_time_first(x: Value, weight: Value, bias: Value, pad: Dim) -> Value:
    result = conv(permuted(x, [1, 2, 0]), permuted(weight, [2, 1, 0]), bias, [1], [pad], [1], 1)
    return permuted(result, [2, 0, 1])


@lowers(aten.im2col)
def im2col(x: Value, kernel: Dims, dilation: Dims, padding: Dims, stride: Dims) -> Value:
    *batch, channels, _, _ = shape(x)
    kernel, dilation, padding, stride = (
        per_axis(n, 2) for n in (kernel, dilation, padding, stride)
    )
    patches, counts = _patches(padded(x, padding, padding), kernel, dilation, stride)
    return reshape(patches, [*batch, channels * dims.product(kernel), dims.product(counts)])


def _scattered_patches(
    x: Value, size: Dims, kernel: Dims, dilation: Dims, padding: Dims, stride: Dims
) -> Value:
    """Add each element where im2col would take it from. ONNX Runtime's Col2Im lacks float64."""
    plane = [n + 2 * pad for n, pad in zip(size, padding)]
    places, _ = _patches(reshape(positions(dims.product(plane)), plane), kernel, dilation, stride)
    front = [*shape(x)[:-2], shape(x)[-2] // dims.product(kernel)]
    x = reshape(x, [*front, numel(places)])
    zeros = full([*front, dims.product(plane)], 0, x.dtype)
    sums = op.ScatterElements(zeros, expand(flat(places), shape(x)), x, axis=-1, reduction="add")
    crops = [-pad for pad in padding]
    return padded(reshape(sums, [*front, *plane]), crops, crops)


@lowers(aten.col2im)
def col2im(
    x: Value, size: Dims, kernel: Dims, dilation: Dims, padding: Dims, stride: Dims
) -> Value:
    if x.dtype == DataType.DOUBLE:
        size, kernel, dilation, padding, stride = (
            per_axis(n, 2) for n in (size, kernel, dilation, padding, stride)
        )
        return _scattered_patches(x, size, kernel, dilation, padding, stride)
    settings: Attributes = {
        "dilations": sizes_attribute(per_axis(dilation, 2)),
        "pads": sizes_attribute(per_axis(padding, 2) * 2),
        "strides": sizes_attribute(per_axis(stride, 2)),
    }
    return with_batch_axis(
        x, 1, lambda x: op.Col2Im(x, per_axis(size, 2), per_axis(kernel, 2), **settings)
    )
