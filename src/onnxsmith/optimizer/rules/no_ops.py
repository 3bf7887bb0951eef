"""Nodes that hand on their input."""

from __future__ import annotations

import math
from typing import Any

from onnxsmith.ir import DataType, Node, Value
from onnxsmith.ops import op
from onnxsmith.optimizer.rules.shared import UNARY, VIEWS, fits_in, made_by, uniform
from onnxsmith.rewriter import Match, int_list, is_scalar, rule, same_shape

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": 1, "Or": 0, "Xor": 0}
# What these give does not depend on the sign of a zero, or does so only as the runtime pleases.
_BLIND_TO_ZERO_SIGN = {
    *("Abs", "Cos", "Exp", "Log", "Sigmoid", "Softplus", "Softmax", "LogSoftmax", "IsNaN", "IsInf"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "ArgMax", "ArgMin", "Shape"),
    *("MatMul", "Gemm", "Conv", "ConvTranspose", "ReduceSum", "ReduceMean", "GlobalAveragePool"),
    *("LayerNormalization", "BatchNormalization", "InstanceNormalization", "Attention"),
}
# In these, it can change nothing but the sign of a zero in the result.
_PASSING_ON_ZERO_SIGN = (UNARY | VIEWS) - {"Reciprocal"} | {
    *("Add", "Sub", "Mul", "Max", "Min", "Clip", "Where", "Identity", "MaxPool", "Pad"),
    *("Transpose", "Slice", "Split", "Concat", "Gather", "Expand", "Tile", "RMSNormalization"),
}
_SEARCHED_VALUES = 100


@rule.on("Identity")
def remove_identity(node: Node) -> Value | None:
    """Identity(x) is x."""
    return node.inputs[0]


@rule.on("Dropout", since=7)
def remove_dropout(node: Node) -> Value | None:
    """Dropout outside training is x."""
    inferring = node.input(2) is None or is_scalar(node.input(2), 0)
    mask_read = any(value.use_count() for value in node.outputs[1:])
    return node.inputs[0] if inferring and not mask_read else None


@rule.on(*VIEWS, "Expand", "Tile")
def remove_unchanged_shape(node: Node) -> Value | None:
    """A Reshape, Flatten, Squeeze, Expand or Tile to the shape that x has is x."""
    x: Any = node.inputs[0]
    if node.op_type == "Expand" and x.shape is not None:
        return x if fits_in(node.outputs[0].shape, x.shape) else None
    return x if same_shape(x, node.outputs[0]) else None


@rule.on("Concat", "Split", "Sum", "Mean", "Max", "Min")
def remove_single_operand(node: Node) -> Value | None:
    """Joining, summing or comparing one tensor, or splitting it into one, gives that tensor."""
    parts = node.outputs if node.op_type == "Split" else node.inputs
    return node.inputs[0] if len(parts) == 1 else None


@rule(lambda x, pads, fill, axes, mode: op.Pad(x, pads, fill, axes, mode=mode))
def remove_empty_pad(x: Value, pads: Value) -> Value | None:
    """Padding by nothing gives x."""
    amounts = int_list(pads)
    return x if amounts is not None and not any(amounts) else None


@rule.on(*_NEUTRAL, since=7)
def remove_neutral_operand(node: Node, match: Match) -> Value | None:
    """x + 0, x * 1, x & True and the like are x, if they keep its shape and no -0.0 can tell."""
    a, b = node.inputs
    one_sided = node.op_type in ("Sub", "Div", "Pow")
    for x, constant in [(a, b)] if one_sided else [(a, b), (b, a)]:
        if x is None or constant is None or constant.const_value is None:
            continue
        if fits_in(constant.shape, x.shape) and (k := uniform(constant)) == _NEUTRAL[node.op_type]:
            # -0.0 + 0.0 is 0.0, and so is -0.0 - -0.0.
            clears_sign = isinstance(k, float) and k == 0
            clears_sign = clears_sign and (math.copysign(1, k) > 0) == (node.op_type == "Add")
            if not (clears_sign and _zero_sign_matters(node.outputs[0], match)):
                return x
    return None


@rule.on("Where")
def remove_decided_where(node: Node) -> Value | None:
    """A Where whose condition is constant, or whose choices are one value, is that choice."""
    condition, yes, no = node.inputs
    taken = True if yes is no else uniform(condition)
    chosen = yes if taken else no
    return chosen if taken is not None and same_shape(chosen, node.outputs[0]) else None


@rule.on("Neg", "Not", "Relu", "Abs", "Floor", "Ceil", "Round")
def remove_repeated_unary(node: Node) -> Value | None:
    """Neg and Not undo themselves; a second Relu, Abs or rounding changes nothing."""
    if (inner := made_by(node.inputs[0], node.op_type)) is None:
        return None
    return (inner if node.op_type in ("Neg", "Not") else node).inputs[0]


def _zero_sign_matters(start: Value, match: Match) -> bool:
    """Whether a -0.0 here could change a number further on, as in 1 / x."""
    values = [start]
    for value in values:
        if value.use_count() + len(values) > _SEARCHED_VALUES or value.dtype == DataType.STRING:
            return True
        if any(graph is not match.model.graph for graph in value._output_of):
            return True
        for reader, position in value.uses():
            kind = "" if reader.domain else reader.op_type
            dividend = kind == "Div" and position == 0
            base = kind == "Pow" and is_scalar(reader.inputs[1], lambda power: power > 0)
            if kind in _BLIND_TO_ZERO_SIGN:
                continue
            if not (dividend or base or kind in _PASSING_ON_ZERO_SIGN):
                return True
            values += [output for output in reader.outputs if output not in values]
    return False


RULES = [
    remove_identity,
    remove_dropout,
    remove_unchanged_shape,
    remove_single_operand,
    remove_empty_pad,
    remove_neutral_operand,
    remove_decided_where,
    remove_repeated_unary,
]
