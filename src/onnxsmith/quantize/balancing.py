"""Giving a factor to each input of some matrix products, and its inverse to their columns.

The float model stays as it was, but rounds better. Where the layer before can apply the factors,
they cost no node.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxsmith import ir
from onnxsmith.ir import Node, Value
from onnxsmith.ir.tensors import Array
from onnxsmith.optimizer.rules.graph_queries import derived_name, held, made_by
from onnxsmith.optimizer.runtime_fusions.common import DOMAIN
from onnxsmith.quantize.blocks import Quantized
from onnxsmith.quantize.layers import operand

# The inputs in which an operator's result is linear: a gain, and a shift if there is one.
_GAINS = {
    ("", "LayerNormalization"): (1, 2),
    ("", "RMSNormalization"): (1,),
    (DOMAIN, "SkipLayerNormalization"): (2, 3),
    (DOMAIN, "SkipSimplifiedLayerNormalization"): (2,),
}
_SMALLEST_SHARE = 1 / 16  # of the mean size, for a column that is all but unused

Products = Mapping[Node, Quantized]


class Gains(NamedTuple):
    """A normalization, as one operator or the last Mul of it, and where it has its vectors."""

    node: Node
    places: Sequence[int]


class Rows(NamedTuple):
    """The rows of an earlier product, whose results a gate passes on."""

    matrix: Quantized
    start: int


def absorber(x: Value, products: Products) -> Gains | Rows | None:
    """What can multiply `x` for free, if only `products` read it."""
    readers = [node for node in x.consumers() if (node.domain, node.op_type) != ("", "Shape")]
    if x.is_graph_output() or not all(n in products and x not in n.inputs[1:] for n in readers):
        return None
    width = products[readers[0]].shape[1]
    return _into_gains(x, width) or _into_rows(x, width, products)


def multiply_gains(node: Node, places: Sequence[int], factors: Array) -> None:
    for place in places:
        vector = operand(node, place)
        array = np.asarray(vector.const_value)
        name = derived_name(vector, "balanced")
        node.replace_input_with(
            place, ir.constant((array * factors).astype(array.dtype), name=name)
        )


def typical_sizes(matrices: Sequence[Quantized]) -> Array | None:
    """The factors that serve at 4 bits: the size of each column, as a share of the mean.

    A block's step is set by its largest weight, which drowns the small ones. Those often meet the
    largest inputs.
    """
    sizes = np.sum([_column_sizes(matrix) for matrix in matrices], 0)
    if not (np.isfinite(sizes).all() and sizes.any()):
        return None
    return np.asarray(np.maximum(sizes / sizes.mean(), _SMALLEST_SHARE))


def _column_sizes(matrix: Quantized) -> Array:
    """Each row has a scale of its own, so each counts the same."""
    total = np.zeros(matrix.shape[1], np.float32)
    with np.errstate(all="ignore"):
        for rows in map(np.abs, matrix.float_rows()):
            sums = rows.sum(1)
            total += (1 / np.where(sums == 0, 1, sums)) @ rows
    return total


def _into_gains(x: Value, width: int) -> Gains | None:
    node = x.producer()
    if node is None or node.outputs[0] is not x:
        return None
    places = _GAINS.get((node.domain, node.op_type), ())
    if made_by(x, "Mul"):
        places = (0,) if held(node.inputs[0]) else (1,)
    given = [place for place in places if node.input(place) is not None]
    vectors = [operand(node, place) for place in given]
    if not vectors or not all(held(vector) and vector.shape == (width,) for vector in vectors):
        return None
    return Gains(node, given)


def _into_rows(x: Value, width: int, products: Products) -> Rows | None:
    gate = made_by(x, "Mul")
    for passed in gate.inputs if gate else ():
        if passed.use_count() > 1 or (passed.shape or ())[-1:] != (width,):
            continue
        start = 0
        if split := made_by(passed, "Split"):
            before = [part.shape and part.shape[-1] for part in split.outputs]
            before = before[: split.outputs.index(passed)]
            is_last = split.attributes.get("axis", 0) in (-1, passed.rank - 1)
            if not is_last or not all(isinstance(size, int) for size in before):
                continue
            passed, start = split.inputs[0], sum(before)
        source = passed.producer()
        if source in products and source.input(2) is None and passed.use_count() == 1:
            return Rows(products[source], start)
    return None
