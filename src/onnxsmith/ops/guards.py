"""Guards: a few standard nodes that make a run fail unless an input check holds.

A guard reshapes one number, to two elements if its condition is false. Every provider tests that
on the host, and the error has the node's name. The number is 1, and a tensor of the model is
multiplied by it, so that no tool takes the guard for dead code.
"""

from __future__ import annotations

import numpy as np

from onnxsmith.ir import Value
from onnxsmith.ops.builder import current_builder
from onnxsmith.ops.inference.node import GUARD_PREFIX, infer_node
from onnxsmith.ops.opsets import op

CHECKS_KEY = "onnxsmith.input_checks"  # the model's metadata that lists them
_SHAPE_SLICES_SINCE = 15


def guard(holds: Value, text: str) -> Value:
    """A vector of one 1, which cannot be computed unless all of `holds` is true."""
    size = _named(op.Where(holds, [1], [2]), f"1 if {text} else 2")
    largest = op.ReduceMax(size) if size.shape != (1,) else size
    return _named(op.Reshape(np.float32(1), largest), text)


def measure(value: Value, axis: int) -> Value:
    """The size that an axis really has, whatever its input declares, as a vector."""
    text = f"{value.name}.shape[{axis}]"
    if current_builder().opset_version >= _SHAPE_SLICES_SINCE:
        return _named(op.Shape(value, start=axis, end=axis + 1), text)
    return op.Gather(_named(op.Shape(value), text), [axis])


def _named(value: Value, text: str) -> Value:
    node = value.producer()
    assert node is not None
    node.name = GUARD_PREFIX + text
    infer_node(node, current_builder().opset_imports)
    return value
