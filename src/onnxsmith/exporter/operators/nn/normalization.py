"""Layer, RMS, group, instance, batch and weight normalization."""

from __future__ import annotations

from collections.abc import Sequence

from onnxsmith.exporter.operators.registry import Float, Unsupported, aten, decomposes, lowers
from onnxsmith.exporter.operators.support.axes import unsqueezed
from onnxsmith.exporter.operators.support.axis_reductions import average, total
from onnxsmith.exporter.operators.support.dtypes import cast_like, finfo, widen
from onnxsmith.exporter.operators.support.shapes import full, rank, reshape, shape
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.ir import DataType, Dim, Value, dims
from onnxsmith.ops import op

Weight = Value | None


def _or_filled(weight: Weight, sizes: Sequence[Dim], fill: float, x: Value) -> Value:
    return full(sizes, fill, x.dtype) if weight is None else cast_like(weight, x)


def _as_wide_as(x: Value, *weights: Weight) -> Value:
    """Torch takes float32 weights beside a half-precision input, and does not round them."""
    return widen(x) if any(w is not None and w.dtype == DataType.FLOAT for w in weights) else x


def _moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    x = widen(x)
    mean = average(x, axes, True)
    centered = x - mean
    return mean, average(centered * centered, axes, True)


def _inverse_deviation(variance: Value, eps: Float) -> Value:
    return op.Reciprocal(op.Sqrt(variance + cast_like(eps, variance)))


def _affine(x: Value, weight: Weight, bias: Weight, axes_after: int = 0) -> Value:
    for operator, operand in ((op.Mul, weight), (op.Add, bias)):
        if operand is not None:
            x = operator(x, unsqueezed(cast_like(operand, x), range(1, axes_after + 1)))
    return x


def _standardized(x: Value, axes: Sequence[int], eps: Float) -> tuple[Value, Value, Value]:
    """The standardized tensor, with the mean and the inverse deviation that made it so."""
    mean, variance = _moments(x, axes)
    scale = _inverse_deviation(variance, eps)
    return (widen(x) - mean) * scale, mean, scale


def _epsilon_attribute(x: Value, eps: Float) -> float | None:
    """Epsilon for an ONNX normalization operator, or None if the call cannot use one.

    The operators hold epsilon, and by their definition the statistics, in float32.
    """
    if x.dtype != DataType.DOUBLE and isinstance(eps, int | float) and 0 not in shape(x):
        return float(eps)
    return None


@lowers(aten.layer_norm)
def layer_norm(
    x: Value, sizes: Sequence[Dim], weight: Weight, bias: Weight, eps: Float, cudnn: bool = False
) -> Value:
    if (epsilon := _epsilon_attribute(x, eps)) is None:
        return _affine(_standardized(x, range(-len(sizes), 0), eps)[0], weight, bias)
    x = _as_wide_as(x, weight, bias)
    weight = _or_filled(weight, shape(x)[-len(sizes) :], 1, x)
    return op.LayerNormalization(x, weight, bias, axis=-len(sizes), epsilon=epsilon)


@lowers(aten.native_layer_norm)
def layer_norm_with_statistics(
    x: Value, sizes: Sequence[Dim], weight: Weight, bias: Weight, eps: Float
) -> Sequence[Value]:
    _, mean, scale = _standardized(x, range(-len(sizes), 0), eps)
    if 0 in sizes:
        mean = full(shape(mean), 0, mean.dtype)
    return layer_norm(x, sizes, weight, bias, eps), mean, scale


@lowers(aten.rms_norm)
def rms_norm(x: Value, sizes: Sequence[Dim], weight: Weight, eps: Float | None) -> Value:
    if eps is None:
        eps = float(finfo(widen(x)).eps)
    if (epsilon := _epsilon_attribute(x, eps)) is None:
        scale = _inverse_deviation(average(widen(x) * widen(x), range(-len(sizes), 0), True), eps)
        return _affine(widen(x) * scale, weight, None)
    x = _as_wide_as(x, weight)
    weight = _or_filled(weight, shape(x)[-len(sizes) :], 1, x)
    return op.RMSNormalization(x, weight, axis=-len(sizes), epsilon=epsilon)


def _in_groups(x: Value, groups: Dim) -> Value:
    batch, channels, *space = shape(x)
    return reshape(x, [batch, groups, channels // groups * dims.product(space)])


def _per_channel(x: Value, weight: Weight, bias: Weight, eps: Float) -> Value:
    if (epsilon := _epsilon_attribute(x, eps)) is None:
        return _affine(_standardized(x, range(2, rank(x)), eps)[0], weight, bias, rank(x) - 2)
    x, channels = _as_wide_as(x, weight, bias), shape(x)[1:2]
    weight, bias = _or_filled(weight, channels, 1, x), _or_filled(bias, channels, 0, x)
    return op.InstanceNormalization(x, weight, bias, epsilon=epsilon)


@lowers(aten.group_norm)
def group_norm(
    x: Value, groups: Dim, weight: Weight, bias: Weight, eps: Float, cudnn: bool = False
) -> Value:
    x = _as_wide_as(x, weight, bias)
    result = reshape(_per_channel(_in_groups(x, groups), None, None, eps), shape(x))
    return _affine(result, weight, bias, rank(x) - 2)


@lowers(aten.native_group_norm)
def group_norm_with_statistics(
    x: Value,
    weight: Weight,
    bias: Weight,
    batch: Dim,
    channels: Dim,
    area: Dim,
    groups: Dim,
    eps: Float,
) -> Sequence[Value]:
    statistics = _standardized(_in_groups(x, groups), [2], eps)[1:]
    return group_norm(x, groups, weight, bias, eps), *(op.Squeeze(s, [2]) for s in statistics)


@lowers(aten.instance_norm)
def instance_norm(
    x: Value,
    weight: Weight,
    bias: Weight,
    mean: Weight,
    variance: Weight,
    from_input: bool,
    momentum: Float,
    eps: Float,
    cudnn: bool,
) -> Value:
    if from_input:
        return _per_channel(x, weight, bias, eps)
    return _normalized_by(x, weight, bias, mean, variance, eps)


def _normalized_by(
    x: Value, weight: Weight, bias: Weight, mean: Weight, variance: Weight, eps: Float
) -> Value:
    if mean is None or variance is None:
        raise Unsupported("it has no running statistics")
    x = _as_wide_as(x, weight, bias, mean, variance)
    weight, bias = _or_filled(weight, shape(mean), 1, x), _or_filled(bias, shape(mean), 0, x)
    if (epsilon := _epsilon_attribute(x, eps)) is None:
        centered = _affine(x, None, -mean, rank(x) - 2)
        return _affine(centered, weight * _inverse_deviation(variance, eps), bias, rank(x) - 2)
    return op.BatchNormalization(x, weight, bias, mean, variance, epsilon=epsilon)


@lowers(aten.batch_norm)
def batch_norm(
    x: Value,
    weight: Weight,
    bias: Weight,
    mean: Weight,
    variance: Weight,
    training: bool,
    momentum: float,
    eps: Float,
    cudnn: bool,
) -> Value:
    if training:
        return batch_norm_in_training(x, weight, bias, training, momentum, eps)[0]
    return _normalized_by(x, weight, bias, mean, variance, eps)


@lowers(aten._native_batch_norm_legit.no_stats)
def batch_norm_in_training(
    x: Value, weight: Weight, bias: Weight, training: bool, momentum: float, eps: Float
) -> Sequence[Value]:
    axes = [0, *range(2, rank(x))]
    result, *statistics = _standardized(x, axes, eps)
    return _affine(result, weight, bias, rank(x) - 2), *(op.Squeeze(s, axes) for s in statistics)


@lowers(aten._native_batch_norm_legit_no_training)
def batch_norm_in_inference(
    x: Value,
    weight: Weight,
    bias: Weight,
    mean: Value,
    variance: Value,
    momentum: float,
    eps: Float,
) -> Sequence[Value]:
    nothing = full([0], 0, x.dtype)
    return _normalized_by(x, weight, bias, mean, variance, eps), nothing, nothing


# In training, these operators write to their running statistics, though most schemas hide that.


def _update_running_statistics(
    x: torch.Tensor,
    axes: Sequence[int],
    mean: torch.Tensor | None,
    variance: torch.Tensor | None,
    momentum: float,
) -> None:
    for running, statistic in ((mean, torch.mean), (variance, torch.var)):
        if running is not None:
            seen = statistic(x.to(running.dtype), list(axes))
            running.mul_(1 - momentum).add_(momentum * (seen.mean(0) if seen.ndim > 1 else seen))


@decomposes(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def tracked_native_batch_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    mean: torch.Tensor | None,
    variance: torch.Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Sequence[torch.Tensor]:
    if not training:
        untrained = aten._native_batch_norm_legit_no_training
        return untrained(x, weight, bias, mean, variance, momentum, eps)
    _update_running_statistics(x, [0, *range(2, x.ndim)], mean, variance, momentum)
    return aten._native_batch_norm_legit.no_stats(x, weight, bias, True, momentum, eps)


@decomposes(aten.batch_norm)
def tracked_batch_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    mean: torch.Tensor | None,
    variance: torch.Tensor | None,
    training: bool,
    momentum: float,
    *rest: float,
) -> torch.Tensor:
    if training:
        _update_running_statistics(x, [0, *range(2, x.ndim)], mean, variance, momentum)
    return NotImplemented


@decomposes(aten.instance_norm)
def tracked_instance_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    mean: torch.Tensor | None,
    variance: torch.Tensor | None,
    from_input: bool,
    momentum: float,
    *rest: float,
) -> torch.Tensor:
    if from_input:
        _update_running_statistics(x, range(2, x.ndim), mean, variance, momentum)
    return NotImplemented


@lowers(aten._weight_norm_interface)
def weight_norm_with_norms(direction: Value, length: Value, dim: int) -> tuple[Value, Value]:
    wide = widen(direction)
    axes = [axis for axis in range(rank(wide)) if axis != dim % rank(wide) or dim == -1]
    norms = op.Sqrt(total(wide * wide, axes, True)) if axes else op.Abs(wide)
    return wide * (widen(length) / norms), norms


lowers(aten._weight_norm)(lambda *arguments: weight_norm_with_norms(*arguments)[0])
