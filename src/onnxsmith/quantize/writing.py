"""Putting integer weights in the place of float ones, in a copy of the model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnxsmith import ir
from onnxsmith.ir import Graph, LazyTensor, Node, Value
from onnxsmith.ir.tensors import Array
from onnxsmith.ops import op
from onnxsmith.ops.conversion import replace_node
from onnxsmith.optimizer.rules.graph_queries import derived_name, held
from onnxsmith.quantize.activations import RoundedInput, integer_product, round_input
from onnxsmith.quantize.blocks import Quantized
from onnxsmith.quantize.copies import Copy
from onnxsmith.quantize.grids import Range
from onnxsmith.quantize.layers import Layer, Use, operand
from onnxsmith.quantize.weights import Stored
from onnxsmith.targets import IntegerWeights, Target
from onnxsmith.targets.target import BLOCKED_DEQUANTIZE_SINCE


@dataclass
class Form:
    """How a layer is stored, and what that asks of its readers."""

    matrix: Quantized
    # Whether the readers must make up for the divided columns, as no earlier layer does.
    needs_multiplying: bool = False
    input_range: Range | None = None


class Writer:
    def __init__(self, copy: Copy, target: Target) -> None:
        self._copy, self._target = copy, target
        # Products of one input share its nodes.
        self._multiplied: dict[tuple[Value, Graph | None, int], Value] = {}
        self._rounded: dict[tuple[Value, Graph | None, Range | None], RoundedInput] = {}
        self.inputs: dict[Layer, Value] = {}  # what each product now reads

    def write(self, forms: Mapping[Layer, Form]) -> None:
        stored = {layer: self._stored(layer, form.matrix) for layer, form in forms.items()}
        readers = {use.node: (layer, use) for layer in forms for use in layer.uses}
        for original, node in self._copy.nodes.items():
            if original in readers:
                layer, use = readers[original]
                if use.kind == "product":
                    self.inputs.setdefault(layer, operand(node))
                self._write_use(use._replace(node=node), forms[layer], stored[layer])

    def write_floats(self, layer: Layer, form: Form) -> None:
        """Give a layer that stays in float the factors that its neighbours count on."""
        divisors = None if form.needs_multiplying else form.matrix.column_divisors
        factors = form.matrix.row_factors
        if divisors is None and factors is None:
            return
        node = self._copy.nodes[layer.node]
        is_transposed = not node.attributes.get("transB")

        def balanced(rows: Array) -> Array:
            rows = rows if divisors is None else rows / divisors
            rows = rows if factors is None else rows * factors[:, None]
            return rows.T if is_transposed else rows

        shape = layer.rows.shape[::-1] if is_transposed else layer.rows.shape
        tensor = LazyTensor(balanced, [layer.rows], layer.dtype, shape)
        node.replace_input_with(1, ir.constant(tensor, name=derived_name(layer.weight, "balanced")))

    def _stored(self, layer: Layer, matrix: Quantized) -> Stored:
        form, opset = self._target.integer_weights, self._copy.model.opset_imports.get("", 0)
        has_blocks = form is IntegerWeights.DEQUANTIZE_LINEAR and opset >= BLOCKED_DEQUANTIZE_SINCE
        # No standard operator looks up a row of 4-bit integers, and ONNX Runtime fails to load a
        # DequantizeLinear of a weight in a subgraph. Such weights are kept as bytes.
        is_plain = all(
            use.kind == "product" and self._copy.nodes[use.node].graph is self._copy.model.graph
            for use in layer.uses
        )
        return Stored(
            layer.weight, matrix, self._target, matrix.whole_rows or (has_blocks and is_plain)
        )

    def _write_use(self, use: Use, form: Form, stored: Stored) -> None:
        node = use.node
        if use.kind == "kernel":
            with self._copy.building(node):
                node.replace_input_with(1, stored.kernel(use.view.shape or ()))
            return
        adding = _bias_after(node, form.matrix) if form.matrix.whole_rows else None
        with self._copy.building(node):
            if use.kind == "lookup":
                result = self._multiply(stored.rows_at(operand(node, 1)), form, node)
            else:
                result = self._product(node, adding, form, stored)
        replace_node(node, Graph(), [result])
        if adding is not None:
            replace_node(adding, Graph(), [result])

    def _product(self, node: Node, adding: Node | None, form: Form, stored: Stored) -> Value:
        x, bias, get = operand(node), node.input(2), node.attributes.get
        x = self._multiply(op.Transpose(x) if get("transA") else x, form, node)
        alpha, beta = get("alpha", 1), get("beta", 1)
        if form.matrix.whole_rows:
            vectors = [form.matrix.bias_correction()]
            if adding is not None:
                vectors += [tensor.numpy() for tensor in map(held, adding.inputs) if tensor]
            elif (tensor := held(bias)) and alpha == 1 and tensor.shape == form.matrix.shape[:1]:
                vectors, bias = [*vectors, tensor.numpy() * beta], None
            given = [vector for vector in vectors if vector is not None]
            total = np.stack(given).sum(0, np.float32) if given else None
            result = integer_product(self._round(x, form, node), stored, total, node.outputs[0])
        else:
            result = stored.times(x, node.outputs[0])
        result = result if alpha == 1 else result * alpha
        if bias is None or not beta:
            return result
        return result + (bias if beta == 1 else bias * beta)

    def _multiply(self, x: Value, form: Form, reader: Node) -> Value:
        factors = form.matrix.column_divisors
        if factors is None or not form.needs_multiplying:
            return x
        if (key := (x, reader.graph, id(factors))) not in self._multiplied:
            self._multiplied[key] = x * factors.astype(form.matrix.dtype.numpy())
        return self._multiplied[key]

    def _round(self, x: Value, form: Form, reader: Node) -> RoundedInput:
        if (key := (x, reader.graph, form.input_range)) not in self._rounded:
            self._rounded[key] = round_input(x, form.input_range)
        return self._rounded[key]


def _bias_after(product: Node, matrix: Quantized) -> Node | None:
    """The Add of a vector that alone reads a MatMul. The integer kernel can do that too."""
    result = product.outputs[0]
    if product.op_type != "MatMul" or result.use_count() > 1:
        return None
    for node in result.consumers():
        is_add = (node.domain, node.op_type) == ("", "Add") and node.graph is product.graph
        if is_add and any(x and x.shape == matrix.shape[:1] for x in map(held, node.inputs)):
            return node
    return None
