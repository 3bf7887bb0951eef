"""Matrix products whose input is rounded to 8 bits too, for the fastest integer kernels."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnxsmith import ir
from onnxsmith.ir import Value
from onnxsmith.ir.tensors import Array
from onnxsmith.ops import op
from onnxsmith.optimizer.runtime_fusions.common import runtime, typed
from onnxsmith.quantize.grids import Range
from onnxsmith.quantize.weights import Stored


class RoundedInput(NamedTuple):
    integers: Value
    scale: Value
    zero_point: Value


def round_input(x: Value, fixed: Range | None) -> RoundedInput:
    """Without a `fixed` range, each call finds that of its own values."""
    if fixed is None:
        return RoundedInput(*op.DynamicQuantizeLinear(x))
    scale, zero_point = map(ir.constant, fixed)
    return RoundedInput(op.QuantizeLinear(x, scale, zero_point), scale, zero_point)


def integer_product(x: RoundedInput, weight: Stored, bias: Array | None, like: Value) -> Value:
    if not weight.is_standard:
        result = runtime.MatMulIntegerToFloat(
            x.integers, weight.codes, x.scale, weight.scales, x.zero_point, None, bias
        )
        return typed(result, like)
    zero_points = np.zeros(weight.quantized.shape[0], np.int8)
    matrix = op.DequantizeLinear(weight.codes, weight.scales, zero_points, axis=1)
    result = op.DequantizeLinear(*x) @ matrix
    # ONNX Runtime would make a float Gemm of a MatMul and an Add, and restore the weights each run.
    return result if bias is None else op.Sum(result, bias)
