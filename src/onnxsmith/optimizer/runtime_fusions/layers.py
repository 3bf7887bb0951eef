"""The sum before a normalization or a Gelu, which that operator can do in the same pass."""

from __future__ import annotations

from typing import Any

from onnxsmith.ir import DataType, Value
from onnxsmith.ops import op
from onnxsmith.optimizer.fusions.operands import is_last_axis
from onnxsmith.optimizer.runtime_fusions.common import KERNEL_TYPES, runtime, typed
from onnxsmith.rewriter import Match, rule, same_shape


def _skip_layer_norm(x: Any, skip: Any, scale: Any, shift: Any, axis: Any, epsilon: Any) -> Any:
    return op.LayerNormalization(total := x + skip, scale, shift, axis=axis, epsilon=epsilon), total


def _skip_rms_norm(x: Any, skip: Any, scale: Any, axis: Any, epsilon: Any) -> Any:
    return op.RMSNormalization(total := x + skip, scale, axis=axis, epsilon=epsilon), total


@rule(_skip_layer_norm, _skip_rms_norm, since=17)
def fuse_skip_norm(
    x: Any, skip: Any, scale: Value, shift: Value | None, axis: int, epsilon: float, match: Match
) -> tuple[Value, Value | None] | None:
    if not (x.dtype in KERNEL_TYPES and x.rank == 3 and same_shape(x, skip)):
        return None
    if not is_last_axis(axis, x) or not all(_is_row(p, x) for p in (scale, shift) if p is not None):
        return None
    is_rms = match.root.op_type == "RMSNormalization"
    norm = runtime.SkipSimplifiedLayerNormalization if is_rms else runtime.SkipLayerNormalization
    if match.outputs[1].use_count() == 1:
        return typed(norm(x, skip, scale, shift, epsilon=epsilon), x), None
    if not is_rms:
        return match.decline("a LayerNormalization and an Add are faster than this operator")
    result, mean, deviation, total = norm(x, skip, scale, shift, epsilon=epsilon)
    mean.name = deviation.name = ""
    return typed(result, x), typed(total, x)


@rule(lambda x, bias, kind: op.Gelu(x + bias, approximate=kind), since=20, exclusive=True)
def fuse_bias_gelu(x: Value, bias: Value, kind: str) -> Value | None:
    if x.dtype != DataType.FLOAT or not _is_row(bias, x):
        return None
    return typed((runtime.FastGelu if kind == "tanh" else runtime.BiasGelu)(x, bias), x)


def _is_row(parameter: Value, x: Value) -> bool:
    return bool(x.shape and parameter.dtype == x.dtype and same_shape(parameter, x.shape[-1:]))


RULES = [fuse_skip_norm, fuse_bias_gelu]
