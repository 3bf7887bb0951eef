"""Which nodes the runtime may come to see side by side, and how to keep them apart."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from onnxsmith.ir import Node, Value
from onnxsmith.ops import op
from onnxsmith.rewriter import Match, single_element

# The runtime removes these where they change nothing, or fuses across them.
REMOVABLE = frozenset({"Identity", "Dropout", "Cast", "CastLike", "Expand", "Slice", "Transpose"})
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
_STOPS_TRANSPOSES = frozenset({"MatMul", "Gemm", "Conv", "ConvTranspose", "Shape", "Size"})


def sources(value: Value | None, *op_types: str, past: Collection[str] = REMOVABLE) -> list[Node]:
    """The nodes of these types that may make `value`, once the runtime has removed what it can."""
    found, pending, seen = [], [value], set()
    while pending:
        if (current := pending.pop()) is None or current in seen:
            continue
        seen.add(current)
        if (node := current.producer()) is None or node.domain:
            continue
        if node.op_type in op_types:
            found.append(node)
        pending += _handed_on(node, current, past)
    return found


def _handed_on(node: Node, output: Value, past: Collection[str]) -> Iterator[Value | None]:
    if node.op_type in past:
        yield node.inputs[0]
    elif node.op_type == "If":  # inlined if its condition folds
        for branch in node.subgraphs:
            yield branch.outputs[node.outputs.index(output)]
    elif node.op_type in _NEUTRAL:
        left, right = node.inputs
        if single_element(right) == _NEUTRAL[node.op_type]:
            yield left
        elif node.op_type in ("Add", "Mul") and single_element(left) == _NEUTRAL[node.op_type]:
            yield right


def follows_transpose(value: Value | None, match: Match) -> bool:
    """Whether a Transpose may come to make `value`: the runtime pushes them past most operators."""
    cleared = match.state  # so that all the searches together visit each node once
    pending, seen = [value], set[Node]()
    while pending:
        node = None if (current := pending.pop()) is None else current.producer()
        if node is None or node in seen or cleared.get(node):
            continue
        if node.op_type == "Transpose" or node.subgraphs or node in cleared:
            cleared.update(dict.fromkeys(seen, False))
            return True
        seen.add(node)
        if node.op_type not in _STOPS_TRANSPOSES:
            pending += node.inputs
    cleared.update(dict.fromkeys(seen, True))
    return False


def fence_input(node: Node, position: int) -> bool:
    """Pass an input through a Reshape to its own shape. That copies nothing, and ends a pattern."""
    value = node.inputs[position]
    assert value is not None
    target = op.Shape(value) if value.rank is None else np.zeros(value.rank, np.int64)
    node.replace_input_with(position, op.Reshape(value, target))
    return True
