"""Nodes that hand on their input."""

from __future__ import annotations

from onnxsmith.ir import Node, Value
from onnxsmith.ops import op
from onnxsmith.optimizer.rules.graph_queries import VIEWS, fits_in, operand, uniform
from onnxsmith.optimizer.rules.zero_signs import clears_zero_sign, zero_sign_matters
from onnxsmith.rewriter import Match, Pattern, either, int_list, is_scalar, rule, same_shape

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": 1, "Or": 0, "Xor": 0}


@rule(lambda x: op.Identity(x))
def remove_identity(x: Value) -> Value:
    """Identity(x) is x."""
    return x


@rule.on("Dropout", since=7)
def remove_dropout(node: Node) -> Value | None:
    """Dropout outside training is x."""
    inferring = node.input(2) is None or is_scalar(node.input(2), 0)
    mask_read = any(value.use_count() for value in node.outputs[1:])
    return node.inputs[0] if inferring and not mask_read else None


@rule.on(*VIEWS, "Expand", "Tile")
def remove_unchanged_shape(node: Node) -> Value | None:
    """A Reshape, Flatten, Squeeze, Expand or Tile to the shape that x has is x."""
    x = operand(node, 0)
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
            clears_sign = clears_zero_sign(node.op_type, k)
            if not (clears_sign and zero_sign_matters(node.outputs[0], match)):
                return x
    return None


@rule(lambda condition, yes, no: op.Where(condition, yes, no))
def remove_decided_where(condition: Value, yes: Value, no: Value, match: Match) -> Value | None:
    """A Where whose condition is constant, or whose choices are one value, is that choice."""
    taken = True if yes is no else uniform(condition)
    chosen = yes if taken else no
    return chosen if taken is not None and same_shape(chosen, match.outputs[0]) else None


def _twice(x: Pattern) -> Pattern:
    operators = op.Neg, op.Not, op.Relu, op.Abs, op.Floor, op.Ceil, op.Round
    return either(*(unary(unary(x)) for unary in operators))


@rule(_twice)
def remove_repeated_unary(x: Value, match: Match) -> Value:
    """Neg and Not undo themselves; a second Relu, Abs or rounding changes nothing."""
    outer, inner = match.nodes
    return x if outer.op_type in ("Neg", "Not") else inner.outputs[0]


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
