"""What several fusions need."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from typing import Any

from onnxsmith.ir import Dim, Value
from onnxsmith.ops import op
from onnxsmith.ops.fused_types import FUSED_TYPES as FUSED_TYPES
from onnxsmith.rewriter import Match, either, get_dim, same_dim, single_element


def product(*factors: Any) -> Any:
    """In a pattern: the factors multiplied in any order and grouping."""
    if len(factors) == 1:
        return factors[0]
    groupings = {}
    for size in range(1, len(factors) // 2 + 1):
        for chosen in itertools.combinations(range(len(factors)), size):
            left = [factors[i] for i in chosen]
            right = [factor for i, factor in enumerate(factors) if i not in chosen]
            unordered = frozenset(tuple(sorted(map(id, side))) for side in (left, right))
            groupings[unordered] = left, right
    return either(*(product(*left) * product(*right) for left, right in groupings.values()))


def factor(value: Value | None, of: Value) -> float | None:
    """The number in a constant that can be combined with `of` without changing its shape."""
    number = single_element(value, range((of.rank or 0) + 1))
    return number if isinstance(number, float) else None


def is_last_axis(axis: int, value: Value) -> bool:
    return axis == -1 or axis + 1 == value.rank


def fits(size: Dim | None, whole: Dim | None) -> bool:
    """Whether broadcasting `size` with `whole` is sure to give `whole`."""
    return size == 1 or same_dim(size, whole)


def size_of(match: Match, value: Value, axis: int) -> Any:
    """A size for a list literal: from the graph's inputs if they give it, or else from `value`."""
    size = get_dim(value, axis)
    return size if match.can_compute(size) else op.Shape(value, start=axis, end=axis + 1)


def once(match: Match, key: Hashable, build: Callable[[], Value]) -> Value:
    """`build()`, or what it gave this rule before, so that all layers share one mask or table."""
    key = key, match.root.graph
    made = match.state.get(key)
    if made is None or ((node := made.producer()) is not None and node.graph is None):
        made = match.state[key] = build()
    return made
