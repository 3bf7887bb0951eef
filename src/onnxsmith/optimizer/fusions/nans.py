"""Which nodes may turn finite numbers into NaN, as k / norm(k) does to a row of padding."""

from __future__ import annotations

from onnxsmith.ir import Node, Value
from onnxsmith.optimizer.rules.graph_queries import VIEWS, made_by
from onnxsmith.rewriter import Match, single_element

_KEEP_SIGN = (*VIEWS, "Cast", "Expand", "Sqrt", "Reciprocal", "ReduceMean", "ReduceSum")
_PARTIAL = frozenset({"Acos", "Acosh", "Asin", "Atanh", "Log", "Reciprocal", "Mod"})
_DEEPEST_PROOF = 8


def nan_sources(value: Value, match: Match) -> frozenset[Node]:
    """The nodes above `value` that may give NaN or divide by zero. Overflow is not counted."""
    known: dict[Value, frozenset[Node]] = match.state.setdefault("nan sources", {})
    pending = [value]
    while pending:
        current = pending[-1]
        node, dtype = current.producer(), current.dtype
        if node is None or (dtype is not None and not dtype.is_floating_point()):
            known[pending.pop()] = frozenset()
            continue
        operands = [x for x in node.inputs if x is not None]
        if missing := [x for x in operands if x not in known]:
            pending += missing
            continue
        own = frozenset([node] if _may_make_nan(node) else [])
        known[pending.pop()] = own.union(*(known[x] for x in operands))
    return known[value]


def _may_make_nan(node: Node) -> bool:
    if node.op_type == "Div":
        return not (single_element(node.inputs[1]) or _is_positive(node.inputs[1]))
    if node.op_type == "Sqrt":
        return not _is_positive(node.inputs[0], or_zero=True)
    if node.op_type == "Pow":
        power = single_element(node.inputs[1])
        is_polynomial = power is not None and power >= 0 and power % 1 == 0
        return not (is_polynomial or _is_positive(node.inputs[0]))
    return node.op_type in _PARTIAL and not _is_positive(node.inputs[0])


def _is_positive(value: Value | None, or_zero: bool = False, depth: int = 0) -> bool:
    """Whether the graph shows that each element is above zero, as an added epsilon does."""
    if (number := single_element(value)) is not None:
        return bool(number > 0 or (or_zero and number == 0))
    if depth > _DEEPEST_PROOF:
        return False
    if node := made_by(value, *_KEEP_SIGN):
        return _is_positive(node.inputs[0], or_zero, depth + 1)
    if node := made_by(value, "Max"):
        return any(_is_positive(x, or_zero, depth + 1) for x in node.inputs)
    if node := made_by(value, "Clip"):
        return node.input(2) is None and _is_positive(node.input(1), or_zero, depth + 1)
    if node := made_by(value, "Add"):
        return all(_is_positive(x, True, depth + 1) for x in node.inputs) and any(
            _is_positive(x, or_zero, depth + 1) for x in node.inputs
        )
    return or_zero and _is_never_negative(value)


def _is_never_negative(value: Value | None) -> bool:
    if node := made_by(value, "Mul"):
        return node.inputs[0] is node.inputs[1]
    if node := made_by(value, "Pow"):
        return bool(single_element(node.inputs[1]) == 2)
    return made_by(value, "Abs", "Relu", "Exp", "ReduceL2", "ReduceSumSquare") is not None
