"""Operators on weights, as tensors that are computed only when their bytes are needed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxsmith.ir import DataType, LazyTensor, Tensor
from onnxsmith.ir.deferred import SideBySide, Transposed, elementwise, is_shallow, sliced
from onnxsmith.ir.tensors import Array
from onnxsmith.optimizer.rules.graph_queries import FLOATS, VIEWS, fits_in

_REARRANGING = VIEWS | {"Transpose", "Split", "Concat"}
_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Neg": np.negative,
    "Abs": np.abs,
    "Sqrt": np.sqrt,
}


def deferred(
    op_type: str,
    arguments: Sequence[Tensor | None],
    attributes: dict[str, Any],
    dtype: DataType,
    shapes: Sequence[tuple[int, ...]],
) -> list[Tensor] | None:
    """The results of an operator in the newest spelling, or None if it cannot be deferred."""
    inputs = [tensor for tensor in arguments if tensor is not None]
    if not is_shallow(*inputs):
        return None
    x, shape = inputs[0], shapes[0]
    # A node in a branch that is never taken may be invalid, and must not fail the saving.
    moved = sum(tensor.size for tensor in inputs) if op_type == "Concat" else x.size
    if op_type in _REARRANGING and sum(map(math.prod, shapes)) != moved:
        return None
    if op_type == "Split":
        axis = attributes.get("axis", 0)
        ends = np.cumsum([piece[axis] for piece in shapes]).tolist()
        return [
            sliced(x, {axis: slice(end - piece[axis], end)}, piece)
            for piece, end in zip(shapes, ends)
        ]
    if op_type in VIEWS:
        return [LazyTensor(lambda array: array.reshape(shape), [x], dtype, shape)]
    if op_type == "Transpose":
        if (perm := attributes.get("perm")) is not None and list(perm) == sorted(perm):
            return [x]
        return [Transposed(lambda array: array.transpose(perm), [x], dtype, shape)]
    if op_type == "Slice":
        padded = [*arguments, None, None][1:5]
        lists: list[list[int]] = [[] if t is None else t.numpy().tolist() for t in padded]
        starts, ends, axes, steps = lists
        if all(step > 0 for step in steps):
            slices = map(slice, starts, ends, steps or [1] * len(starts))
            return [sliced(x, dict(zip(axes or range(len(starts)), slices)), shape)]
    if op_type == "Concat" and all(tensor.size for tensor in inputs):
        axis = attributes["axis"]
        rowwise = axis % len(shape) != 0
        kind = SideBySide if rowwise else LazyTensor
        return [kind(lambda *a: np.concatenate(a, axis), inputs, dtype, shape, rowwise=rowwise)]
    if dtype in FLOATS and op_type in _ARITHMETIC and all(fits_in(t.shape, shape) for t in inputs):
        return [elementwise(_ARITHMETIC[op_type], inputs, dtype)]
    if dtype in FLOATS and op_type == "Cast" and x.dtype != DataType.STRING:
        return [elementwise(lambda array: array, [x], dtype)]
    return None
