"""Padding in every mode. Torch lists the amounts from the last axis on; a negative one crops."""

from __future__ import annotations

from collections.abc import Sequence

from onnxsmith.exporter.operators.registry import Float, aten, lowers, require_at_least
from onnxsmith.exporter.operators.support.axes import concatenated, narrowed, positions
from onnxsmith.exporter.operators.support.padding import margins_by_axis, pad_constant, pad_in_mode
from onnxsmith.exporter.operators.support.shapes import shape
from onnxsmith.ir import Dim, Value, dims
from onnxsmith.ops import op


def _only_grows(amounts: Sequence[Dim]) -> bool:
    return all(dims.less_equal(0, amount) for amount in amounts)


@lowers(aten.pad)
def pad(x: Value, amounts: Sequence[Dim], mode: str, number: Float | None) -> Value:
    if mode == "constant":
        return pad_constant(x, amounts, 0 if number is None else number)
    modes = {"reflect": pad_reflect, "replicate": pad_replicate, "circular": pad_circular}
    return modes[mode](x, amounts)


lowers(aten.constant_pad_nd)(pad_constant)


@lowers(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
def pad_reflect(x: Value, amounts: Sequence[Dim]) -> Value:
    if _only_grows(amounts):
        return pad_in_mode(x, amounts, "reflect")
    for axis, (before, after) in margins_by_axis(x, amounts).items():
        last = shape(x)[axis] - 1
        places = op.Abs(positions(last + 1 + before + after) - before)
        x = op.Gather(x, op.Sub(last, op.Abs(places - last)), axis=axis)
    return x


@lowers(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)
def pad_replicate(x: Value, amounts: Sequence[Dim]) -> Value:
    if _only_grows(amounts):
        return pad_in_mode(x, amounts, "edge")
    for axis, (before, after) in margins_by_axis(x, amounts).items():
        size = shape(x)[axis]
        x = op.Gather(x, op.Clip(positions(size + before + after) - before, 0, size - 1), axis=axis)
    return x


@lowers(aten._pad_circular)
def pad_circular(x: Value, amounts: Sequence[Dim]) -> Value:
    """Unlike the other modes, this one crops first and pads with what is left."""
    for axis, margin in margins_by_axis(x, amounts).items():
        before, after = (dims.maximum(amount, 0) for amount in margin)
        size = shape(x)[axis] + sum(dims.minimum(amount, 0) for amount in margin)
        require_at_least(size, dims.maximum(before, after), "circular padding wraps at most once")
        x = narrowed(x, axis, before - margin[0], size)
        x = concatenated(
            [narrowed(x, axis, size - before, before), x, narrowed(x, axis, 0, after)], axis
        )
    return x
