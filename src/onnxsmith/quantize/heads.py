"""Output heads, whose rounding errors go straight into the logits."""

from __future__ import annotations

import numpy as np

from onnxsmith.ir import Node, Tensor
from onnxsmith.ir.tensors import Array
from onnxsmith.optimizer.rules.graph_queries import held

_HEAD_ASPECT, _OUTLYING_GAIN, _STEPS_TO_NORM = 8, 8, 6
_MOST_MOVED = 16  # a larger gain would leave the weights beside its own too few of the 8 bits


def is_head(product: Node, rows: Tensor) -> bool:
    """It is wide, and no other product follows it, as one does the wide half of a gated layer."""
    if rows.shape[0] < _HEAD_ASPECT * rows.shape[1]:
        return False
    later, seen = [product], {product}
    for node in later:
        for reader in (x for result in node.outputs for x in result.consumers() if x not in seen):
            if reader.op_type in ("MatMul", "Gemm"):
                return False
            seen.add(reader)
            later.append(reader)
    return True


def outlying_gains(product: Node, rows: Tensor) -> Array | None:
    """For an output head after a norm with a few huge gains, as GPT-2's is: how huge each is.

    Left in the input, they would multiply the rounding errors of their columns, and set the step
    to which the runtime rounds the inputs beside them. Either swamps the logits.
    """
    node, width = product if is_head(product, rows) else None, rows.shape[1]
    for _ in range(_STEPS_TO_NORM):
        source = node.input(0) if node else None
        if source is None or (node := source.producer()) is None:
            break
        vectors = [x for x in map(held, node.inputs) if x and x.shape == (width,)]
        if vectors and node.op_type != "Add":
            gains = np.abs(vectors[0].numpy().astype(np.float32))
            usual = np.median(gains)
            is_outlying = 0 < _OUTLYING_GAIN * usual < gains.max() < np.inf
            return np.clip(gains / usual, 1, _MOST_MOVED) if is_outlying else None
    return None
