"""Constants that a static export has folded an axis into, such as positions and index grids."""

from __future__ import annotations

import math

import numpy as np

from onnxsmith import ir
from onnxsmith.ir import Dim, Node, Value
from onnxsmith.ops import op
from onnxsmith.rewriter import constant_array


def axes_read_in_order(node: Node, sizes: list[int]) -> range:
    """The axes of its data, of these `sizes`, that a gather lists whole and in order.

    Such a gather only reshapes. Indexing a mask by `arange` on each axis is exported as one.
    """
    indices = constant_array(node.input(1)) if sizes else None
    if indices is None or indices.size < 2 or node.attributes.get("batch_dims"):
        return range(0)
    if node.op_type == "Gather":
        first = node.attributes.get("axis", 0) % len(sizes)
        axes, indices = range(first, first + 1), indices[..., None]
    else:
        axes = range(indices.shape[-1])
    grid = [sizes[axis] for axis in axes]
    if indices.size != math.prod(grid) * len(grid):
        return range(0)
    in_order = np.moveaxis(np.indices(grid), 0, -1)
    return axes if np.array_equal(indices.ravel(), in_order.ravel()) else range(0)


def unrepeated(piece: Value, axes: list[int]) -> Value | None:
    """A constant with size 1 on `axes`, unless it varies along them."""
    if (array := constant_array(piece)) is None:
        return None
    first = array[tuple(slice(1 if axis in axes else None) for axis in range(array.ndim))]
    return ir.constant(first) if (array == first).all() else None


def prefix(table: Value, axis: int, size: Dim) -> Value:
    """The first `size` entries. Unlike a Slice, this has just that size or fails."""
    return op.Gather(table, op.Range(0, size, 1), axis=axis)
