"""Pad nodes. As in torch, amounts run from the last axis on, and a negative one crops."""

from __future__ import annotations

from collections.abc import Sequence

from onnxsmith.exporter.operators.registry import Scalar
from onnxsmith.exporter.operators.support.constants import element
from onnxsmith.exporter.operators.support.dtypes import dtype_of
from onnxsmith.exporter.operators.support.shapes import rank
from onnxsmith.ir import Dim, Value
from onnxsmith.ops import op


def margins_by_axis(x: Value, amounts: Sequence[Dim]) -> dict[int, tuple[Dim, Dim]]:
    pairs = zip(reversed(range(rank(x))), zip(amounts[::2], amounts[1::2]))
    return {axis: pair for axis, pair in pairs if pair != (0, 0)}


def pad_in_mode(
    x: Value, amounts: Sequence[Dim], mode: str | None, fill: Value | None = None
) -> Value:
    if not (margins := margins_by_axis(x, amounts)):
        return x
    pads = [margins.get(axis, (0, 0))[side] for side in (0, 1) for axis in range(rank(x))]
    return op.Pad(x, pads, fill, mode=mode)


def pad_constant(x: Value, amounts: Sequence[Dim], number: Scalar) -> Value:
    is_default = repr(number) in ("0", "0.0", "False")  # unlike -0.0
    return pad_in_mode(x, amounts, None, None if is_default else element(number, dtype_of(x)))
