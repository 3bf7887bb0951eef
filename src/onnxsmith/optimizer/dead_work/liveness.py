"""The nodes that work out, in each run, which tokens are live.

They read the very masks that the attentions read, so they assume nothing of how a mask is made.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from onnxsmith.ir import DataType, Node, Value, dims
from onnxsmith.ops import op
from onnxsmith.optimizer.dead_work import masks
from onnxsmith.optimizer.dead_work.axes import axis_of, listed_axes, operand, shape_of
from onnxsmith.optimizer.dead_work.editing import copy_node
from onnxsmith.optimizer.dead_work.flow import Flow, Stale, Tokens, Wipe, row_axes


class LiveRows(NamedTuple):
    """The live tokens, packed one sequence after another. Each sequence has at least one."""

    tokens: Tokens
    numbers: Value  # [live]: the place of each in the flattened batch
    slots: Value  # [batch, length]: each token's packed row, or a row of its sequence if it is dead
    starts: Value  # [batch]: the first packed row of each sequence
    lengths: Value  # [batch]


def live_rows(flow: Flow) -> LiveRows:
    tokens = flow.tokens
    live = op.Cast(op.Squeeze(_live(flow), [1]), to=DataType.INT64)
    flat = op.Reshape(live, [-1])
    numbers = op.Squeeze(op.NonZero(flat), [0])
    lengths = op.ReduceSum(live, [1], keepdims=0)
    starts = op.CumSum(lengths, 0, exclusive=1)
    latest = op.Reshape(op.CumSum(flat, 0) - 1, tokens, allowzero=1)
    return LiveRows(tokens, numbers, op.Max(latest, op.Unsqueeze(starts, [1])), starts, lengths)


def _live(flow: Flow) -> Value:
    """Booleans of the shape [batch, 1, length]. Until the end, a live token is a positive float."""
    batch, length = flow.tokens
    needed = [_kept_by(wipe) for wipe in flow.wipes]
    needed += [_selected_by(node, flow) for node in flow.selections]
    views: list[Value] = []
    for mask in dict.fromkeys(flow.masks.values()):
        visible = masks.visible_keys(mask.value)
        if shape_of(visible)[1] == 1:
            needed.append(visible)
        elif mask.has_token_queries:
            views.append(visible)
        else:
            needed.append(op.ReduceMax(visible, [1]))
        if mask.gives_nan and mask.has_token_queries and mask.value.dtype != DataType.BOOL:
            needed.append(masks.queries_without_keys(mask.value))  # NaN spreads through zeros
    live = op.Expand(_union(needed or [op.Cast([0], to=DataType.FLOAT)]), [batch, 1, length])
    if views:
        live = _union([live, *(live @ visible for visible in views)])
    is_live = live > 0
    is_whole = op.Not(op.ReduceMax(live, [2]) > 0)
    if views:
        # If the keys that just became live see yet others, their sequence is computed whole.
        missing = op.Where(is_live, 0, _union([live @ visible for visible in views]))
        is_whole = op.Or(is_whole, op.ReduceMax(missing, [2]) > 0)
    return op.Or(is_live, is_whole)


def _union(flags: list[Value]) -> Value:
    return functools.reduce(op.Add, flags)


def _kept_by(wipe: Wipe) -> Value:
    factor, rank = wipe.factor, len(shape_of(wipe.factor))
    kept = factor if factor.dtype == DataType.BOOL else op.Cast(factor, to=DataType.BOOL)
    kept = op.Cast(op.Not(kept) if wipe.inverted else kept, to=DataType.FLOAT)
    if others := [axis for axis in range(rank) if axis not in (wipe.batch_axis, wipe.token_axis)]:
        is_thin = all(shape_of(factor)[axis] == 1 for axis in others)
        kept = op.Squeeze(kept, others) if is_thin else op.ReduceMax(kept, others, keepdims=0)
    if wipe.batch_axis is None:
        return op.Unsqueeze(kept, [0, 1])
    return op.Unsqueeze(op.Transpose(kept) if wipe.batch_axis > wipe.token_axis else kept, [1])


def _selected_by(selection: Node, flow: Flow) -> Value:
    """Apply the same selection to the tokens' numbers, and mark those that come out."""
    data, (batch, length) = operand(selection, 0), flow.tokens
    stale, shape = flow.stale[data], shape_of(data)
    axes = row_axes(data, stale) or ()
    numbers = op.Range(0, batch * length, 1)
    if is_token_major(stale):
        numbers = op.Transpose(op.Reshape(numbers, [batch, length], allowzero=1))
    thin = [size if axis in axes else 1 for axis, size in enumerate(shape)]
    numbers = op.Reshape(numbers, thin, allowzero=1)
    if not _indexes_only(selection, axes):
        numbers = op.Expand(numbers, shape)
    (selected,) = copy_node(selection, [numbers, *selection.inputs[1:]])
    selected = op.Reshape(selected, [-1])
    ones = op.Expand(np.float32(1), op.Shape(selected))
    marks = op.ScatterElements(op.Expand(np.float32(0), [batch * length]), selected, ones)
    return op.Reshape(marks, [batch, 1, length], allowzero=1)


def _indexes_only(selection: Node, axes: tuple[int, ...]) -> bool:
    if selection.op_type == "Gather":
        return axis_of(selection) in axes
    if selection.op_type == "Slice":
        return set(listed_axes(selection) or [-1]) <= set(axes)
    if selection.op_type == "GatherND":
        depth = shape_of(selection.inputs[1])[-1] + selection.attributes.get("batch_dims", 0)
        return isinstance(depth, int) and set(range(dims.static(depth))) <= set(axes)
    return False


def is_token_major(stale: Stale) -> bool:
    """Whether the tokens are counted further out than the sequences, as in [length, batch]."""
    (position,) = stale.positions
    if stale.batch is None:
        return False
    if position.axis == stale.batch.axis:
        return stale.batch.outer != 1
    return position.axis < stale.batch.axis
