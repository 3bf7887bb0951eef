"""Proving from the graph that an attention mask hides every later position.

A mask's rows are queries and its columns keys. Its *horizon* is a number such that row i is sure
to hide each column beyond i + horizon. Whatever else it hides, such as padding, does not matter.
"""

from __future__ import annotations

import math

from onnxsmith.ir import DataType, Dim, Node, Value, dims
from onnxsmith.optimizer.rules.graph_queries import made_by, uniform
from onnxsmith.optimizer.runtime_fusions.ramps import Ramp, axis_moves, ramp_of, ramp_sum
from onnxsmith.rewriter import same_dim, single_element

_MOST_STEPS = 200
# For each comparison: which operand is the lower one, and by how much at least.
_ORDERS = {"LessOrEqual": (0, 0), "Less": (0, 1), "GreaterOrEqual": (1, 0), "Greater": (1, 1)}


def hides_the_future(mask: Value, queries: Dim, keys: Dim) -> bool:
    """Whether the last `queries` of `keys` positions each see none after their own."""
    horizons = _Proof(queries, keys).horizons(mask, True)
    return queries == 1 or any(dims.less_equal(horizon, keys - queries) for horizon in horizons)


class _Proof:
    def __init__(self, queries: Dim, keys: Dim) -> None:
        self.queries, self.keys, self.steps = queries, keys, 0

    def source(self, value: Value | None) -> Node | None:
        self.steps += 1
        node = None if value is None or self.steps > _MOST_STEPS else value.producer()
        return None if node is None or node.domain else node

    def horizons(self, mask: Value | None, shown: bool) -> list[Dim]:
        """A Boolean mask hides with `not shown`, and any other with -inf."""
        if mask is None or (node := self.source(mask)) is None:
            return []
        name, first, is_additive = node.op_type, node.input(0), mask.dtype != DataType.BOOL
        if name in _ORDERS:
            return self.comparison(node, shown)
        if name == "Not":
            return self.horizons(first, not shown)
        if name == ("Add" if is_additive else "And" if shown else "Or"):
            return [found for x in node.inputs for found in self.horizons(x, shown)]
        if name == "Where" and is_additive:
            condition, then, otherwise = node.inputs
            if -math.inf in (fills := (single_element(then), single_element(otherwise))):
                return self.horizons(condition, fills[1] == -math.inf)
        if name == "Trilu" and self.spans(mask):
            return self.triangle(node, -math.inf if is_additive else not shown)
        moved = name in ("Expand", "Unsqueeze", "Reshape") and _keeps_matrices(node)
        return self.horizons(first, shown) if moved else []

    def spans(self, mask: Value) -> bool:
        rows, columns = (None, None, *(mask.shape or ()))[-2:]
        return bool(same_dim(rows, self.queries) and same_dim(columns, self.keys))

    def comparison(self, node: Node, shown: bool) -> list[Dim]:
        lower, gap = _ORDERS[node.op_type]
        if not shown:
            lower, gap = 1 - lower, 1 - gap
        room = ramp_sum(ramp_of(node.inputs[1 - lower]), ramp_of(node.inputs[lower]), -1)
        wanted = {-2: (1, self.queries), -1: (-1, self.keys)}
        return [room.offset - gap] if room and room.slopes == wanted else []

    def triangle(self, node: Node, hidden: float) -> list[Dim]:
        diagonal = Ramp(0, {}) if node.input(1) is None else ramp_of(node.inputs[1])
        if diagonal is None or diagonal.slopes:
            return []
        if not node.attributes.get("upper", 1):
            return [diagonal.offset] if hidden is False else []
        return [diagonal.offset - 1] if hidden and _filling(node.inputs[0]) == hidden else []


def _keeps_matrices(node: Node) -> bool:
    if node.op_type == "Expand":
        return True
    moves = axis_moves(node)
    return moves is not None and all(a == b or max(a, b) < -2 for a, b in moves.items())


def _filling(value: Value | None) -> object:
    if node := made_by(value, "ConstantOfShape"):
        return node.attributes["value"].numpy().item() if "value" in node.attributes else 0
    return uniform(node.inputs[0] if (node := made_by(value, "Expand")) else value)
