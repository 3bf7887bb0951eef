"""Cutting tensors up and joining them."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from onnxsmith.ir import DataType, Dim, Node, Value
from onnxsmith.ir.dims import INT64_MAX
from onnxsmith.ops import adapters, op
from onnxsmith.ops.inference import elements
from onnxsmith.optimizer.rules.graph_queries import held, made_by, operand
from onnxsmith.rewriter import Match, get_dim, rule, same_shape

_FEW_READERS = 16
_MOST_JOINED = 256  # so that a long chain of Concats does not cost its square
_SPLIT_TYPES = (DataType.FLOAT, DataType.FLOAT16, DataType.INT64, DataType.INT32)


class Cut(NamedTuple):
    start: int
    end: int
    step: int


def _cuts(node: Node, match: Match) -> dict[int, Cut] | None:
    """What a Slice takes along each axis, counted from the front, if that is constant."""
    view = adapters.modern(node, match.opset_version)
    if view is None:
        return None
    x, *given = (*view[0], None, None)[:5]
    arguments = []
    for value in given:
        items = () if value is None else elements(value)
        numbers = tuple(item for item in items or () if isinstance(item, int))
        if numbers != items:
            return None
        arguments.append(numbers)
    starts, ends, axes, steps = arguments
    places = axes or range(len(starts))
    if x is None or (x.rank is None and min(places, default=0) < 0):
        return None
    cuts = map(Cut, starts, ends, steps or [1] * len(places))
    rank = x.rank or 0
    return {axis + rank if axis < 0 else axis: cut for axis, cut in zip(places, cuts)}


@rule.on("Slice")
def remove_whole_slice(node: Node, match: Match) -> Value | None:
    """A forward Slice that takes everything is x."""
    x, steps = node.inputs[0], (1,) if node.input(4) is None else elements(node.input(4))
    if steps is None or any(step != 1 for step in steps):
        return None
    if same_shape(x, node.outputs[0]):
        return x
    if get_dim(x, 0) is not None:
        return None
    cuts = _cuts(node, match)
    return x if cuts and all(cut == (0, INT64_MAX, 1) for cut in cuts.values()) else None


@rule.on("Slice")
def merge_slices(node: Node, match: Match) -> Value | None:
    """Two Slices in a row become one."""
    inner = made_by(node.inputs[0], "Slice", private=True)
    if inner is None or not (cuts := _cuts(inner, match)) or not (outer := _cuts(node, match)):
        return None
    x = inner.inputs[0]
    for axis, second in outer.items():
        merged = _composed(cuts[axis], second, get_dim(x, axis)) if axis in cuts else second
        if merged is None:
            return None
        cuts[axis] = merged
    starts, ends, steps = map(list, zip(*cuts.values()))
    return op.Slice(x, starts, ends, list(cuts), None if set(steps) == {1} else steps)


@rule.on("Slice", since=13)
def merge_slices_into_split(node: Node, match: Match) -> Value | None:
    """Slices that together take a tensor apart along one axis become a Split."""
    x = operand(node, 0)
    if not 1 < x.use_count() <= _FEW_READERS or x.dtype not in _SPLIT_TYPES or x.const_value:
        return None
    if x.shape is None or (own := _stretch(node, match)) is None:
        return None
    axis, wanted = own
    readers = [reader for reader in x.consumers() if reader.graph is node.graph]
    for split in (n for n in readers if n.op_type == "Split" and not n.domain):
        all_sizes = [get_dim(value, axis) for value in split.outputs]
        sizes = [size for size in all_sizes if isinstance(size, int)]
        if split.attributes.get("axis", 0) % len(x.shape) == axis and sizes == all_sizes:
            for value, end, size in zip(split.outputs, itertools.accumulate(sizes), sizes):
                if wanted == (end - size, end):
                    return value
    found = (_stretch(n, match) for n in readers if n.op_type == "Slice" and not n.domain)
    parts = sorted({other[1] for other in found if other and other[0] == axis})
    starts, ends = map(list, zip(*parts))
    if len(parts) < 2 or [*starts, x.shape[axis]] != [0, *ends]:
        return None
    return op.Split(x, [end - start for start, end in parts], axis=axis)[parts.index(wanted)]


@rule.on("Concat")
def simplify_concat(node: Node) -> Value | None:
    """Concats along one axis merge, empty operands go, and a Split is undone."""
    axis, rank = node.attributes.get("axis", 1), node.outputs[0].rank

    def along(other: Node, default: int) -> bool:
        own = other.attributes.get("axis", default)
        return own == axis or bool(rank and own % rank == axis % rank)

    split = made_by(node.inputs[0], "Split")
    if split and along(split, 0) and split.outputs == node.inputs:
        return split.inputs[0]
    parts: list[Value | None] = []
    for value in node.inputs:
        inner = made_by(value, "Concat", private=True)
        if inner and along(inner, 1) and len(inner.inputs) + len(node.inputs) <= _MOST_JOINED:
            parts += inner.inputs
        elif get_dim(value, axis) != 0:
            parts.append(value)
    return op.Concat(*parts, axis=axis) if parts and tuple(parts) != node.inputs else None


@rule(lambda x, indices, axis: op.Gather(x, indices, axis=axis))
def remove_whole_gather(x: Value, indices: Value, axis: int) -> Value | None:
    """Gathering every index in order gives x."""
    positions = held(indices)
    if positions is None or positions.shape != (get_dim(x, axis),):
        return None
    return x if np.array_equal(positions.numpy(), np.arange(positions.size)) else None


@rule(lambda x, indices, updates: op.ScatterND(x, indices, updates))
def remove_overwritten_scatter(x: Value, indices: Value, updates: Value) -> Value | None:
    """Overwriting every row in order gives the updates."""
    rows = held(indices)
    if rows is None or rows.shape != (get_dim(x, 0), 1) or not same_shape(x, updates):
        return None
    return updates if np.array_equal(rows.numpy()[:, 0], np.arange(rows.size)) else None


def _composed(first: Cut, second: Cut, size: Dim | None) -> Cut | None:
    if first.step < 0 or second.step < 0:
        return None
    if isinstance(size, int):
        taken = range(size)[slice(*first)][slice(*second)]
        return Cut(taken.start, taken.stop, taken.step) if len(taken) > 1 else _few(taken)
    if min(*first, *second) < 0 or first.step != 1:
        return None
    start = min(first.start + second.start, INT64_MAX)
    return Cut(start, min(first.end, first.start + second.end), second.step)


def _few(taken: range) -> Cut:
    return Cut(taken.start, taken.start + len(taken), 1) if taken else Cut(0, 0, 1)


def _stretch(node: Node, match: Match) -> tuple[int, tuple[int, int]] | None:
    """The axis and the bounds of a Slice that takes one unbroken part of one static axis."""
    cuts = _cuts(node, match)
    if cuts is None or len(cuts) != 1:
        return None
    ((axis, cut),) = cuts.items()
    size = get_dim(node.inputs[0], axis)
    if cut.step != 1 or not isinstance(size, int) or not (taken := range(size)[slice(*cut)]):
        return None
    return axis, (taken.start, taken.stop)


RULES = [
    remove_whole_slice,
    merge_slices,
    simplify_concat,
    remove_whole_gather,
    remove_overwritten_scatter,
]
FINISHING = [merge_slices_into_split]
