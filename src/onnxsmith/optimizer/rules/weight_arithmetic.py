"""Weights that are read several times on the way to one new weight, as by `weight_norm`."""

from __future__ import annotations

import math
from collections.abc import Callable

from onnxsmith.ir import Node, Value
from onnxsmith.optimizer.rules.graph_queries import held

_DEEPEST = 16  # nodes between an operand and the constants that it is made of
_MOST_VALUES = 64
_MOST_GROWTH = 1.125  # leaves room for a vector of norms that is read elsewhere too


def is_only_recomputed(weight: Value, can_fold: Callable[[Node], bool]) -> bool:
    """Whether only arithmetic on constants reads a weight, and leaves no more than it takes."""
    known: dict[Node, bool] = {}

    def is_constant(node: Node | None, depth: int = _DEEPEST) -> bool:
        if node is None or not depth:
            return False
        if node not in known:
            known[node] = can_fold(node) and all(
                x is None or held(x) or is_constant(x.producer(), depth - 1) for x in node.inputs
            )
        return known[node]

    values, left = [weight], 0.0
    for value in values:
        readers = value.consumers()
        folded = [reader for reader in readers if is_constant(reader)]
        if value.is_graph_output() or len(folded) < len(readers):
            if value is weight:
                return False
            left += _bits(value)
        values += {x: None for reader in folded for x in reader.outputs if x not in values}
        if len(values) > _MOST_VALUES or _bits(value) > _bits(weight) * _MOST_GROWTH:
            return False
    return left <= _bits(weight) * _MOST_GROWTH


def _bits(value: Value) -> float:
    sizes = [size for size in value.shape or () if isinstance(size, int)]
    if value.dtype is None or tuple(sizes) != value.shape:
        return math.inf
    return math.prod(sizes) * value.dtype.bitwidth
