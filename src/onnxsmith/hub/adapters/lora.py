"""A weight with a low-rank update, computed only when its bytes are needed."""

from __future__ import annotations

import numpy as np

from onnxsmith import ir
from onnxsmith.ir.tensors import Array


def with_lora(
    weight: ir.Tensor, down: Array, up: Array, magnitude: Array | None, is_transposed: bool
) -> ir.Tensor:
    """`weight + up @ down`, in float32, since 16 bits would round much of the update away.

    With DoRA's `magnitude`, the weights of each output are then scaled to that length. The outputs
    are the rows, unless the weight `is_transposed`.
    """
    down, up = down.reshape(len(down), -1), up.reshape(len(up), -1)
    left, right = (down.T, up.T) if is_transposed else (up, down)

    def compute(base: Array, left: Array) -> Array:
        merged = left @ right
        merged += base.reshape(merged.shape)
        if magnitude is not None:
            lengths = np.linalg.norm(merged, axis=0 if is_transposed else 1, keepdims=True)
            merged *= magnitude.reshape(lengths.shape) / lengths
        return merged.reshape(base.shape)

    sources = [weight, ir.ArrayTensor(left)]
    return ir.LazyTensor(
        compute, sources, ir.DataType.FLOAT, weight.shape, rowwise=magnitude is None
    )
