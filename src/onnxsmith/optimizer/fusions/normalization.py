"""LayerNormalization and RMSNormalization.

The statistics fuse first, with a scale of ones. Casts, the scale and the bias then move in.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from onnxsmith.ir import DataType, Value
from onnxsmith.ops import Op, op
from onnxsmith.ops.fused_types import FUSED_TYPES
from onnxsmith.optimizer.fusions.operands import factor
from onnxsmith.rewriter import Match, Pattern, constant_array, either, int_list, rule, same_shape

_MOST_ONES = 1 << 18  # a larger scale would bloat the file


def _over_rms(x: Pattern, measured: Pattern, axes: Pattern, epsilon: Pattern) -> Pattern:
    """x / sqrt(mean(measured ** 2) + epsilon)"""
    variance = op.ReduceMean(either(measured**2, measured * measured), axes) + epsilon
    rms = op.Sqrt(variance)
    return either(x / rms, x * op.Reciprocal(rms), x * (1 / rms), x * variance**-0.5)


def _standardized(
    x: Pattern, axes: Pattern, mean_axes: Pattern, other_axes: Pattern, epsilon: Pattern
) -> Pattern:
    # The graph may subtract the mean once or twice; two patterns can match one node.
    centred = x - op.ReduceMean(x, mean_axes), x - op.ReduceMean(x, other_axes)
    return _over_rms(*centred, axes, epsilon)


def _first_axis(x: Value, axes: Value | None) -> int | None:
    """The first of `axes`, from the back, if they are the last ones of `x`."""
    given, rank = int_list(axes), x.rank
    if not given or not rank or len(given) > rank:
        return None
    trailing = sorted(axis % rank for axis in given) == list(range(rank - len(given), rank))
    return -len(given) if trailing else None


def _unscaled(norm: Op, x: Value, axis: int | None, epsilon: float | None) -> Value | None:
    if axis is None or epsilon is None or x.shape is None or x.dtype not in FUSED_TYPES:
        return None
    sizes = [size for size in x.shape[axis:] if isinstance(size, int) and size > 0]
    if len(sizes) != len(x.shape[axis:]) or math.prod(sizes) > _MOST_ONES:
        return None
    return norm(x, np.ones(sizes, x.dtype.numpy()), axis=axis, epsilon=epsilon)


@rule(_standardized, since=17, exclusive=True)
def fuse_layer_norm(
    x: Value, axes: Value, mean_axes: Value, other_axes: Value, epsilon: Value
) -> Value | None:
    if not _first_axis(x, axes) == _first_axis(x, mean_axes) == _first_axis(x, other_axes):
        return None
    return _unscaled(op.LayerNormalization, x, _first_axis(x, axes), factor(epsilon, x))


@rule(lambda x, axes, epsilon: _over_rms(x, x, axes, epsilon), since=23, exclusive=True)
def fuse_rms_norm(x: Value, axes: Value, epsilon: Value) -> Value | None:
    return _unscaled(op.RMSNormalization, x, _first_axis(x, axes), factor(epsilon, x))


def _norms(x: Pattern, ones: Pattern, axis: Pattern, epsilon: Pattern) -> list[Pattern]:
    both = op.LayerNormalization, op.RMSNormalization
    return [norm(x, ones, axis=axis, epsilon=epsilon) for norm in both]


def _matched_norm(match: Match, ones: Value) -> Op | None:
    """The operator of the norm below the root, provided that its scale changes nothing."""
    array = constant_array(ones)
    return getattr(op, match.nodes[1].op_type) if array is not None and (array == 1).all() else None


def _spans(parameter: Value, x: Value, axis: int) -> bool:
    return parameter.dtype == x.dtype and same_shape(parameter, x.shape and x.shape[axis:])


def _in_float32(x: Pattern, ones: Pattern, axis: Pattern, epsilon: Pattern, to: Pattern) -> Pattern:
    norms = _norms(op.Cast(x, to=DataType.FLOAT), ones, axis, epsilon)
    return either(*(op.Cast(norm, to=to) for norm in norms))


@rule(_in_float32, since=17, exclusive=True)
def fuse_norm_casts(
    x: Value, ones: Value, axis: int, epsilon: float, to: int, match: Match
) -> Value | None:
    """Both operators work in float32 by themselves, and round before they scale.

    bfloat16 keeps its casts, since few runtimes have these operators for it.
    """
    norm = _matched_norm(match, ones)
    return _unscaled(norm, x, axis, epsilon) if norm and x.dtype == to == DataType.FLOAT16 else None


def _scaled(x: Pattern, ones: Pattern, axis: Pattern, epsilon: Pattern, scale: Pattern) -> Pattern:
    return either(*(norm * scale for norm in _norms(x, ones, axis, epsilon)))


@rule(_scaled, since=17, exclusive=True)
def fuse_norm_scale(
    x: Value, ones: Value, axis: int, epsilon: float, scale: Value, match: Match
) -> Value | None:
    norm = _matched_norm(match, ones) if _spans(scale, x, axis) else None
    return norm(x, scale, axis=axis, epsilon=epsilon) if norm else None


@rule(
    lambda x, scale, bias, **attributes: op.LayerNormalization(x, scale, **attributes) + bias,
    since=17,
    exclusive=True,
)
def fuse_norm_bias(x: Value, scale: Value, bias: Value, attributes: dict[str, Any]) -> Value | None:
    if not all(_spans(parameter, x, attributes.get("axis", -1)) for parameter in (scale, bias)):
        return None
    return op.LayerNormalization(x, scale, bias, **attributes)


RULES = [fuse_layer_norm, fuse_rms_norm, fuse_norm_casts, fuse_norm_scale, fuse_norm_bias]
