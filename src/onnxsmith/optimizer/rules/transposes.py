"""Transposes."""

from __future__ import annotations

from onnxsmith.ir import Node, Value
from onnxsmith.ops import op
from onnxsmith.optimizer.rules.graph_queries import UNARY, made_by, operand
from onnxsmith.rewriter import Match, rule

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")


def permutation(node: Node) -> list[int] | None:
    """A Transpose's order of axes, if that is known. By default it reverses them."""
    rank = operand(node, 0).rank
    return node.attributes.get("perm") or (None if rank is None else list(range(rank))[::-1])


@rule.on("Transpose")
def remove_unchanged_order(node: Node) -> Value | None:
    """A Transpose that leaves every axis in place is x."""
    perm = permutation(node)
    return node.inputs[0] if perm is not None and perm == sorted(perm) else None


@rule(lambda x, first, second: op.Transpose(op.Transpose(x, perm=first), perm=second))
def merge_transposes(x: Value, match: Match) -> Value | None:
    """Two Transposes in a row become one."""
    second, first = map(permutation, match.nodes)
    if not first or not second:
        return None
    return op.Transpose(x, perm=[first[axis] for axis in second])


@rule.on("Transpose", since=7)
def merge_transposes_across_elementwise(node: Node, match: Match) -> Value | None:
    """Transposes on both sides of an elementwise operator become one, after it."""
    middle = made_by(node.inputs[0], *UNARY, *_ARITHMETIC, private=True)
    if middle is None or not (second := permutation(node)):
        return None
    inner = [made_by(value, "Transpose") for value in middle.inputs]
    first = next((permutation(found) for found in inner if found), None)
    if not first or len(first) != len(second):
        return None
    operands = []
    for position, found in enumerate(inner):
        value = operand(middle, position)
        if value.rank != 0 and (found is None or permutation(found) != first):
            return None
        operands.append(found.inputs[0] if found else value)
    moved = match.builder.add_node("", middle.op_type, operands, dict(middle.attributes))
    return op.Transpose(moved.outputs[0], perm=[first[axis] for axis in second])


RULES = [remove_unchanged_order, merge_transposes, merge_transposes_across_elementwise]
