"""Elementwise arithmetic that the runtime fuses or removes wrongly."""

from __future__ import annotations

from onnxsmith.ir import DataType, Node, Value
from onnxsmith.ops import op
from onnxsmith.optimizer.rules.zero_signs import clears_zero_sign, zero_sign_matters
from onnxsmith.optimizer.workarounds.adjacency import fence_input, sources
from onnxsmith.rewriter import Match, constant_array, rule, single_element

_SAFE_SCALES = 1e-12, 1e12  # three of these multiply without leaving float32's range


@rule.on("Mul", since=7)
def keep_reciprocal(node: Node) -> bool | None:
    """DivMulFusion makes (1 / n) * x into x / n: for integers too, and without the 1's axes."""
    for position, factor in enumerate(node.inputs):
        for division in sources(factor, "Div"):
            one, divisor = division.inputs
            if one is None or divisor is None or single_element(one) != 1:
                continue
            if (one.dtype and one.dtype.is_integer()) or (one.rank or 0) > (divisor.rank or 0):
                return fence_input(node, position)
    return None


@rule.on("Add", "Mul", "Div", since=7)
def keep_axes_of_constant(node: Node) -> bool | None:
    """The Gelu fusions drop a constant such as [0.5], and with it the axis that a scalar gains."""
    for position, (x, constant) in enumerate([node.inputs, node.inputs[::-1]]):
        if x is None or constant is None or x.rank != 0 or not constant.rank:
            continue
        is_float = x.dtype is not None and x.dtype.is_floating_point()
        if is_float and x.const_value is None and single_element(constant) is not None:
            node.replace_input_with(position, op.Unsqueeze(x, [0]))
            return True
    return None


@rule.on("Add", "Sub", since=8)
def keep_added_zero(node: Node, match: Match) -> Value | None:
    """NoopElimination removes x + 0, although that turns -0.0 into 0.0."""
    left, right = node.inputs
    for x, zero in [(left, right), (right, left)] if node.op_type == "Add" else [(left, right)]:
        clears_sign = clears_zero_sign(node.op_type, single_element(zero))
        array = constant_array(zero) if clears_sign else None
        if array is not None and zero_sign_matters(node.outputs[0], match):
            return op.Sum(x, abs(array))
    return None


@rule.on("Clip", since=11)
def keep_relu_before_clip(node: Node) -> bool | None:
    """FuseReluClip stops the model from loading, unless it is in float32 or float16."""
    if node.outputs[0].dtype in (None, DataType.FLOAT, DataType.FLOAT16):
        return None
    return fence_input(node, 0) if sources(node.inputs[0], "Relu") else None


@rule.on("MatMul", since=7)
def keep_extreme_scale(node: Node) -> bool | None:
    """MatMulScaleFusion scales after the product, which the scale may have kept from overflow."""
    for position, operand in enumerate(node.inputs):
        for scaling in sources(operand, "Mul", "Div"):
            for scale in map(single_element, scaling.inputs):
                if scale and not _SAFE_SCALES[0] < abs(scale) < _SAFE_SCALES[1]:
                    return fence_input(node, position)
    return None


RULES = [
    keep_reciprocal,
    keep_axes_of_constant,
    keep_added_zero,
    keep_relu_before_clip,
    keep_extreme_scale,
]
