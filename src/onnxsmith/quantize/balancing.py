"""Evening out a matrix's columns before it is rounded to 4 bits.

A block's step is set by its largest weight, which drowns the small ones. Those often meet the
largest inputs. So each column is divided by its typical size, and the layer before multiplies its
results by the same numbers, which costs no node and leaves the float model as it was.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from onnxsmith import ir
from onnxsmith.ir import DataType, Node, Value
from onnxsmith.ir.tensors import Array
from onnxsmith.optimizer.rules.graph_queries import derived_name, held, made_by
from onnxsmith.optimizer.runtime_fusions.common import DOMAIN
from onnxsmith.quantize.blocks import Quantized

# The inputs in which an operator's result is linear: a gain, and a shift if there is one.
_GAINS = {
    ("", "LayerNormalization"): (1, 2),
    ("", "RMSNormalization"): (1,),
    (DOMAIN, "SkipLayerNormalization"): (2, 3),
    (DOMAIN, "SkipSimplifiedLayerNormalization"): (2,),
}
_SMALLEST_SHARE = 1 / 16  # of the mean size, for a column that is all but unused

Products = Mapping[Node, Quantized]
Absorb = Callable[[Array], None]


def balance(products: Products) -> None:
    """`products` are MatMuls and plain Gemms, each the only reader of its matrix."""
    for x in dict.fromkeys(node.inputs[0] for node in products):
        if x is None or x.dtype != DataType.FLOAT or x.is_graph_output():
            continue
        readers = [node for node in x.consumers() if (node.domain, node.op_type) != ("", "Shape")]
        if not all(node in products and x not in node.inputs[1:] for node in readers):
            continue
        matrices = [products[node] for node in readers]
        width = matrices[0].shape[1]
        if (absorb := _into_gains(x, width) or _into_rows(x, width, products)) is None:
            continue
        sizes = np.sum([_column_sizes(matrix) for matrix in matrices], 0)
        if np.isfinite(sizes).all() and sizes.any():
            factors = np.maximum(sizes / sizes.mean(), _SMALLEST_SHARE)
            absorb(factors)
            for matrix in matrices:
                matrix.divide_columns(factors)


def _column_sizes(matrix: Quantized) -> Array:
    """Each row has a scale of its own, so each counts the same."""
    total = np.zeros(matrix.shape[1], np.float32)
    with np.errstate(all="ignore"):
        for rows in map(np.abs, matrix.float_rows()):
            sums = rows.sum(1)
            total += (1 / np.where(sums == 0, 1, sums)) @ rows
    return total


def _into_gains(x: Value, width: int) -> Absorb | None:
    """After a normalization, as one operator or spelled out to its last Mul."""
    node: Any = x.producer()
    if node is None or node.outputs[0] is not x:
        return None
    places = _GAINS.get((node.domain, node.op_type), ())
    if made_by(x, "Mul"):
        places = (0,) if held(node.inputs[0]) else (1,)
    vectors = {place: node.input(place) for place in places if node.input(place) is not None}
    if not vectors or not all(held(v) and v.shape == (width,) for v in vectors.values()):
        return None

    def absorb(factors: Array) -> None:
        inputs = list(node.inputs)
        for place, vector in vectors.items():
            array = (vector.const_value.numpy() * factors).astype(vector.dtype.numpy())
            inputs[place] = ir.constant(array, name=derived_name(vector, "balanced"))
        node.set_inputs(inputs)

    return absorb


def _into_rows(x: Value, width: int, products: Products) -> Absorb | None:
    """After a gate, which passes on what another product makes."""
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
            return partial(products[source].multiply_rows, start)
    return None
