"""Operators that join, repeat, reverse or rotate tensors."""

from __future__ import annotations

from collections.abc import Sequence

from onnxsmith.exporter.operators.registry import aten, lowers
from onnxsmith.exporter.operators.support.axes import (
    concatenated,
    flat,
    narrowed,
    unsqueezed,
    with_shape,
)
from onnxsmith.exporter.operators.support.shapes import axis_of, rank, reshape, shape
from onnxsmith.ir import Dim, Value, dims
from onnxsmith.ops import op


@lowers(aten.cat, aten.concat, aten.concatenate, promote="result")
def cat(parts: Sequence[Value], dim: int) -> Value:
    count = max(map(rank, parts))  # an empty vector may stand among tensors of any rank
    return concatenated([part for part in parts if rank(part) == count], dim % count)


@lowers(aten.stack, promote="result")
def stack(parts: Sequence[Value], dim: int) -> Value:
    axis = dim % (rank(parts[0]) + 1)
    return concatenated([unsqueezed(part, [axis]) for part in parts], axis)


@lowers(aten.repeat, aten.tile)
def tile(x: Value, repeats: Sequence[Dim]) -> Value:
    x = unsqueezed(x, range(len(repeats) - rank(x)))
    repeats = [*[1] * (rank(x) - len(repeats)), *repeats]
    return x if all(times == 1 for times in repeats) else op.Tile(x, repeats)


@lowers(aten.flip)
def flip(x: Value, flipped: Sequence[int]) -> Value:
    axes = [axis_of(x, dim) for dim in flipped if rank(x) and shape(x)[dim] not in (0, 1)]
    if not (count := len(axes)):
        return x
    backward = op.Slice(x, [-1] * count, [-dims.INT64_MAX] * count, axes, [-1] * count)
    return with_shape(backward, shape(x))


@lowers(aten.roll)
def roll(x: Value, shifts: Sequence[Dim], rolled: Sequence[int]) -> Value:
    if not rolled or not rank(x):
        return reshape(roll(flat(x), shifts, [0]), shape(x))
    for shift, dim in zip(shifts, rolled):
        axis, size = axis_of(x, dim), shape(x)[dim]
        if (cut := -shift % dims.maximum(size, 1)) != 0:
            x = concatenated([narrowed(x, axis, cut, size - cut), narrowed(x, axis, 0, cut)], axis)
    return x
