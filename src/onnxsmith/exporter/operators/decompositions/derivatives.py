"""The backward operators for which torch has kernels only. Each gives the input's gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxsmith.exporter.operators.registry import aten, decomposes
from onnxsmith.exporter.torch_internals import Tensor, torch

Sizes = Sequence[int]


@decomposes(aten.convolution_backward.default)
def convolution_backward(
    slope: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor, None, None]:
    if any(wanted[1:]):
        return NotImplemented
    if not transposed:
        return _spread(slope, weight, x, stride, padding, dilation, groups), None, None
    zeros = [0] * (x.ndim - 2)
    gathered = aten.convolution(
        slope, weight, None, stride, padding, dilation, False, zeros, groups
    )
    return _cropped(gathered, zeros, x), None, None


@decomposes(aten.avg_pool2d_backward.default)
def average_pool_backward(
    slope: Tensor,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor:
    window = [_per_axis(sizes, 2) for sizes in (kernel, stride or kernel, padding)]
    ones, planes = x.new_ones(1, 1, *x.shape[-2:]), x.reshape(-1, 1, *x.shape[-2:])
    means = aten.avg_pool2d(ones, *window, ceil_mode, count_include_pad, divisor)
    counts = aten.avg_pool2d(ones, *window, ceil_mode, True, 1)
    shares = slope.reshape(planes.shape[0], 1, *slope.shape[-2:]) * (means / counts)
    weight = x.new_ones(1, 1, *window[0])
    return _spread(shares, weight, planes, window[1], window[2], [1], 1).reshape(x.shape)


@decomposes(aten._cdist_backward.default)
def distances_backward(
    slope: Tensor, first: Tensor, second: Tensor, p: float, distances: Tensor
) -> Tensor:
    if not 1 <= p < math.inf:
        return NotImplemented
    gaps, lengths = first.unsqueeze(-2) - second.unsqueeze(-3), distances.unsqueeze(-1)
    ratios = gaps / torch.where(lengths == 0, 1, lengths)
    directions = ratios if p == 2 else ratios.sign() * ratios.abs() ** (p - 1)
    return (slope.unsqueeze(-1) * directions).sum(-2)


def _spread(
    slope: Tensor,
    weight: Tensor,
    x: Tensor,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    """The transposed convolution, made long enough for any size of `x`, and then cut to it."""
    stride, padding, dilation = (_per_axis(s, x.ndim - 2) for s in (stride, padding, dilation))
    zeros, spare = [0] * len(stride), [step - 1 for step in stride]
    whole = aten.convolution(slope, weight, None, stride, zeros, dilation, True, spare, groups)
    return _cropped(whole, padding, x)


def _cropped(whole: Tensor, starts: Sizes, like: Tensor) -> Tensor:
    for axis, start in enumerate(starts, 2):
        whole = whole.narrow(axis, start, like.shape[axis])
    return whole


def _per_axis(sizes: Sizes, count: int) -> list[int]:
    return list(sizes) * (count // len(sizes))
