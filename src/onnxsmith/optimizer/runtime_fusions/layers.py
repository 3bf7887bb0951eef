"""The sum before a Gelu, which that operator can do in the same pass."""

from __future__ import annotations

from onnxsmith.ir import DataType, Value
from onnxsmith.ops import op
from onnxsmith.optimizer.runtime_fusions.common import runtime, typed
from onnxsmith.rewriter import rule, same_shape


@rule(lambda x, bias, kind: op.Gelu(x + bias, approximate=kind), since=20, exclusive=True)
def fuse_bias_gelu(x: Value, bias: Value, kind: str) -> Value | None:
    if x.dtype != DataType.FLOAT or not _is_row(bias, x):
        return None
    return typed((runtime.FastGelu if kind == "tanh" else runtime.BiasGelu)(x, bias), x)


def _is_row(parameter: Value, x: Value) -> bool:
    return bool(x.shape and parameter.dtype == x.dtype and same_shape(parameter, x.shape[-1:]))


RULES = [fuse_bias_gelu]
