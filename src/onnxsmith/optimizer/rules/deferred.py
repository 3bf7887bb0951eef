"""Operators on weights, as tensors that are computed only when their bytes are needed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxsmith.ir import DataType, LazyTensor, Tensor
from onnxsmith.ir.tensors import Array
from onnxsmith.optimizer.rules.shared import FLOATS, VIEWS, fits_in

# A deferred tensor is computed anew on each request, so a long recipe is no bargain.
_MOST_STEPS = 24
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


class Transposed(LazyTensor):
    """Its source with the axes in another order. Quantizing reads the source itself."""


class SideBySide(LazyTensor):
    """Its sources, joined along another axis than the first."""


def deferred(
    op_type: str,
    inputs: Sequence[Any],
    attributes: dict[str, Any],
    dtype: DataType,
    shapes: Sequence[tuple[int, ...]],
) -> list[Tensor] | None:
    """The results of an operator in the newest spelling, or None if it cannot be deferred."""
    if not is_shallow(*filter(None, inputs)):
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
            _sliced(x, {axis: slice(end - piece[axis], end)}, piece)
            for piece, end in zip(shapes, ends)
        ]
    if op_type in VIEWS:
        return [LazyTensor(lambda array: array.reshape(shape), [x], dtype, shape)]
    if op_type == "Transpose":
        if (perm := attributes.get("perm")) is not None and list(perm) == sorted(perm):
            return [x]
        return [Transposed(lambda array: array.transpose(perm), [x], dtype, shape)]
    if op_type == "Slice":
        lists: Any = [[] if t is None else t.numpy().tolist() for t in (*inputs[1:], None, None)]
        starts, ends, axes, steps = lists[:4]
        if all(step > 0 for step in steps):
            slices = map(slice, starts, ends, steps or [1] * len(starts))
            return [_sliced(x, dict(zip(axes or range(len(starts)), slices)), shape)]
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


def elementwise(
    function: Callable[..., Array], inputs: Sequence[Tensor], dtype: DataType
) -> Tensor:
    """`function` of the broadcast inputs, rounded to `dtype` and written in chunks."""
    shape = np.broadcast_shapes(*(x.shape for x in inputs))

    def spread(x: Tensor) -> Tensor:
        return LazyTensor(lambda array: np.broadcast_to(array, shape), [x], x.dtype, shape)

    def compute(*arrays: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(function(*arrays), dtype.numpy())

    sources = [x if x.shape == shape else spread(x) for x in inputs]
    return LazyTensor(compute, sources, dtype, shape, rowwise=True)


def is_shallow(*tensors: Tensor) -> bool:
    """Whether another step may be deferred on top of these tensors."""
    pending = [tensor for tensor in tensors if isinstance(tensor, LazyTensor)]
    for _ in range(_MOST_STEPS):
        if not pending:
            return True
        pending += [source for source in pending.pop().sources if isinstance(source, LazyTensor)]
    return False


def _sliced(x: Tensor, slices: dict[int, slice], shape: tuple[int, ...]) -> Tensor:
    index = [slice(None)] * len(shape)
    for axis, part in slices.items():
        index[axis] = part
    return LazyTensor(lambda array: array[tuple(index)], [x], x.dtype, shape)
