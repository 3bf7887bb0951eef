"""Checking the operands of a match, and making those of the fused operator."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from onnxsmith.ir import Dim, Value
from onnxsmith.ops import op
from onnxsmith.rewriter import Match, get_dim, same_dim, single_element


def factor(value: Value | None, of: Value) -> float | None:
    """The number in a constant that can be combined with `of` without changing its shape."""
    number = single_element(value, range((of.rank or 0) + 1))
    return number if isinstance(number, float) else None


def is_last_axis(axis: int, value: Value) -> bool:
    return axis == -1 or axis + 1 == value.rank


def fits(size: Dim | None, whole: Dim | None) -> bool:
    """Whether broadcasting `size` with `whole` is sure to give `whole`."""
    return size == 1 or same_dim(size, whole)


def size_of(match: Match, value: Value, axis: int) -> Dim | Value:
    """A size for a list literal: from the graph's inputs if they give it, or else from `value`."""
    size = get_dim(value, axis)
    if size is not None and match.can_compute(size):
        return size
    return op.Shape(value, start=axis, end=axis + 1)


def once(match: Match, key: Hashable, build: Callable[[], Value]) -> Value:
    """`build()`, or what it gave this rule before, so that all layers share one mask or table."""
    key = key, match.root.graph
    made = match.state.get(key)
    if made is None or ((node := made.producer()) is not None and node.graph is None):
        made = match.state[key] = build()
    return made
