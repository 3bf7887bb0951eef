"""Activation functions."""

from __future__ import annotations

import math

from onnxsmith.exporter.operators.aten.arithmetic import clamp
from onnxsmith.exporter.operators.registry import Float, Scalar, aten, lowers
from onnxsmith.exporter.operators.special.error_function import erf
from onnxsmith.exporter.operators.support.dtypes import cast, cast_like, widens_halves
from onnxsmith.exporter.operators.support.numerics import INF, is_number, log1p_exp, where
from onnxsmith.exporter.operators.support.shapes import axis_of, rank, reshape, shape
from onnxsmith.ir import DataType, Value
from onnxsmith.ops import Op, op

lowers(aten.relu)(op.Relu)
lowers(aten.sigmoid, aten.special_expit, promote="result")(op.Sigmoid)
lowers(aten.hardtanh)(clamp)
lowers(aten.relu6)(lambda x: clamp(x, 0, 6))


def _has_kernel(x: Value) -> bool:
    """Whether ONNX's own activation will do: its attributes and CPU kernel are float32 only."""
    return x.dtype != DataType.DOUBLE


@lowers(aten.silu)
def silu(x: Value) -> Value:
    return x * op.Sigmoid(x)


@lowers(aten.gelu)
def gelu(x: Value, *, approximate: str) -> Value:
    if _has_kernel(x):
        return op.Gelu(x, approximate=None if approximate == "none" else approximate)
    if approximate == "none":
        return x * 0.5 * (erf(x * math.sqrt(0.5)) + 1)
    return x * 0.5 * (op.Tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)


@lowers(aten.mish)
def mish(x: Value) -> Value:
    return op.Mish(x) if _has_kernel(x) else x * op.Tanh(log1p_exp(x))


@lowers(aten.hardsigmoid)
def hardsigmoid(x: Value) -> Value:
    if _has_kernel(x):
        return op.HardSigmoid(x, alpha=1 / 6, beta=0.5)
    return op.Clip(x + 3, 0, 6) / 6


@lowers(aten.hardswish)
def hardswish(x: Value) -> Value:
    return op.HardSwish(x) if _has_kernel(x) else x * hardsigmoid(x)


@lowers(aten.leaky_relu)
def leaky_relu(x: Value, slope: Scalar) -> Value:
    if _has_kernel(x) and isinstance(slope, int | float):
        return op.LeakyRelu(x, alpha=float(slope))
    return op.Where(x > 0, x, x * cast_like(slope, x))


@lowers(aten.rrelu)
def rrelu(x: Value, lower: Float, upper: Float, training: bool) -> Value:
    if not training:
        return leaky_relu(x, (lower + upper) / 2)
    return leaky_relu(
        x, op.RandomUniformLike(x) * cast_like(upper - lower, x) + cast_like(lower, x)
    )


@lowers(aten.prelu)
def prelu(x: Value, weight: Value) -> Value:
    sizes = [*shape(weight), *[1] * (rank(x) - 2)] if rank(x) and rank(weight) else []
    return _prelu(x, reshape(weight, sizes))


@lowers(aten._prelu_kernel)
def _prelu(x: Value, slope: Value) -> Value:
    return op.PRelu(x, slope) if _has_kernel(x) else leaky_relu(x, slope)


@lowers(aten.elu)
def elu(x: Value, alpha: Scalar, scale: Scalar = 1, input_scale: Scalar = 1) -> Value:
    is_plain = _has_kernel(x) and is_number(input_scale, 1)
    if is_plain and isinstance(alpha, int | float) and isinstance(scale, int | float):
        if scale == 1:
            return op.Elu(x, alpha=float(alpha))
        return op.Selu(x, alpha=float(alpha), gamma=float(scale))
    below = op.Expm1(x * cast_like(input_scale, x)) * cast_like(alpha, x)
    return op.Where(x > 0, x, below) * cast_like(scale, x)


@lowers(aten.selu)
def selu(x: Value) -> Value:
    return elu(x, 1.6732632423543772, 1.0507009873554805)


@lowers(aten.celu)
def celu(x: Value, alpha: Float) -> Value:
    if _has_kernel(x) and isinstance(alpha, int | float) and alpha > 0:
        return op.Celu(x, alpha=float(alpha))
    return elu(x, alpha, 1, 1 / alpha)


@lowers(aten.softplus)
@widens_halves
def softplus(x: Value, beta: Scalar, threshold: Scalar) -> Value:
    scaled = x if is_number(beta, 1) else x * cast_like(beta, x)
    smooth = log1p_exp(scaled) if is_number(beta, 1) else log1p_exp(scaled) / cast_like(beta, x)
    # With such a threshold, both sides of it round alike.
    if _has_kernel(x) and isinstance(threshold, int | float) and 15 <= threshold <= 88:
        return smooth
    return op.Where(scaled > cast_like(threshold, x), x, smooth)


@lowers(aten.log_sigmoid)
def log_sigmoid(x: Value) -> Value:
    return -log1p_exp(-x)


lowers(aten.log_sigmoid_forward)(lambda x: (log_sigmoid(x), None))


@lowers(aten.threshold)
def threshold(x: Value, limit: Scalar, value: Scalar) -> Value:
    return where(x <= cast_like(limit, x), value, x)


@lowers(aten.hardshrink)
def hardshrink(x: Value, limit: Scalar) -> Value:
    return where(op.Abs(x) <= cast_like(limit, x), 0, x)


@lowers(aten.softshrink)
def softshrink(x: Value, limit: Scalar) -> Value:
    return x - clamp(x, -limit, limit)


@lowers(aten.glu)
def glu(x: Value, dim: int) -> Value:
    axis = axis_of(x, dim)
    half = shape(x)[axis] // 2
    value, gate = op.Split(x, [half, half], axis=axis, _outputs=2)
    return value * op.Sigmoid(gate)


def _normalize(operator: Op, x: Value, dim: int) -> Value:
    if rank(x) == 0:
        return op.Squeeze(operator(op.Unsqueeze(x, [0])))
    return operator(x, axis=dim)


@lowers(aten.softmax.int, aten.special_softmax, aten._softmax, promote="result")
def softmax(x: Value, dim: int, dtype: DataType | bool | None = None) -> Value:
    return _normalize(op.Softmax, x, dim)


@lowers(aten.log_softmax.int, aten.special_log_softmax, aten._log_softmax, promote="result")
def log_softmax(x: Value, dim: int, dtype: DataType | bool | None = None) -> Value:
    return _normalize(op.LogSoftmax, x, dim)


@lowers(aten._safe_softmax, promote="result")
def safe_softmax(x: Value, dim: int, dtype: DataType | bool | None = None) -> Value:
    """Zeros, not NaN, along a row that is all -inf."""
    axes = [axis_of(x, dim)] if rank(x) else None
    hidden = op.ReduceMin(cast(op.Equal(x, -INF), DataType.INT32), axes)
    return where(cast(hidden, DataType.BOOL), 0, softmax(x, dim))
