"""The very large numbers that an additive attention mask may hold.

ONNX Runtime's Attention gives zeros for a row of the lowest finite number, where a Softmax weighs
all keys alike. Both lowerings and fusions allow for that.
"""

from __future__ import annotations

import math

import numpy as np

from onnxsmith.ir import DataType, Node, Value
from onnxsmith.ops import op
from onnxsmith.rewriter.constants import constant_array

LOWEST = float(np.finfo(np.float32).min)
ABOVE_LOWEST = float(np.nextafter(np.float32(LOWEST), np.float32(0)))
_MOVE_ELEMENTS = ("Expand", "Reshape", "Slice", "Squeeze", "Unsqueeze", "Transpose", "Identity")
_ORDINARY = 64  # added to a half-precision score, anything larger rounds most of it away


def _standard_producer(value: Value | None) -> Node | None:
    node = None if value is None else value.producer()
    return None if node is None or node.domain or node.has_references() else node


def extremes(mask: Value | None) -> set[float] | None:
    """The very large elements that `mask` may hold, or None if it may hold anything."""
    found: set[float] = set()
    stack, seen = [mask], set()
    while stack:
        if (value := stack.pop()) in seen:
            continue
        seen.add(value)
        node = _standard_producer(value)
        if node and node.op_type in ("Where", "Trilu", *_MOVE_ELEMENTS):
            stack += node.inputs[1:] if node.op_type == "Where" else node.inputs[:1]
        elif node and node.op_type == "ConstantOfShape":
            found.update(np.ravel(node.attributes.get("value", 0)).tolist())
        elif (array := constant_array(value)) is not None:
            found.update(np.unique(array[abs(array) > _ORDINARY]).tolist())
        else:
            return None
    return {element for element in found if abs(element) > _ORDINARY}


def may_hold(mask: Value, number: float) -> bool:
    return (found := extremes(mask)) is None or number in found


def is_exact(mask: Value) -> bool:
    """Whether the precision in which the mask is added makes no visible difference."""
    return mask.dtype == DataType.FLOAT or extremes(mask) in (set(), {-math.inf})


def above_lowest(mask: Value) -> Value:
    """The mask with the next number in place of the lowest, so that no row of it gives zeros."""
    if mask.dtype != DataType.FLOAT or not may_hold(mask, LOWEST):
        return mask
    return op.Where(op.Equal(mask, LOWEST), ABOVE_LOWEST, mask)
