"""Deferred tensors: changed weights that are computed only when their bytes are needed."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from onnxsmith.ir.dtypes import DataType
from onnxsmith.ir.tensors import Array, LazyTensor, Tensor

# A deferred tensor is computed anew on each request, so a long chain of them would be slow.
_MOST_STEPS = 24


class Transposed(LazyTensor):
    """Its source with the axes in another order. Quantizing reads the source itself."""


class SideBySide(LazyTensor):
    """Its sources, joined along another axis than the first."""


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


def sliced(x: Tensor, slices: dict[int, slice], shape: tuple[int, ...]) -> Tensor:
    """The part of `x` that `slices` take along their axes. `shape` is that of the result."""
    index = [slice(None)] * len(shape)
    for axis, part in slices.items():
        index[axis] = part
    return LazyTensor(lambda array: array[tuple(index)], [x], x.dtype, shape)
