"""Convolutions on 8-bit activations, as QuantizeLinear and DequantizeLinear pairs.

A runtime computes in integers only where a convolution's input and output are both rounded, at
ranges known beforehand. The sums and poolings between two convolutions are rounded too, so that
the values stay integers from one to the next.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from onnxsmith import ir
from onnxsmith.ir import DataType, Graph, LazyTensor, Model, Node, Value
from onnxsmith.ir.tensors import Array
from onnxsmith.ops import GraphBuilder, op
from onnxsmith.optimizer.rules.graph_queries import derived_name, held, made_by
from onnxsmith.quantize.copies import Copy
from onnxsmith.quantize.equalizing import Equalization
from onnxsmith.quantize.feedback import Feedback
from onnxsmith.quantize.grids import Grid, Range, row_grid
from onnxsmith.quantize.layers import Layer, operand, origin_of
from onnxsmith.quantize.observing import Statistics
from onnxsmith.quantize.shelf import Shelf

# ONNX Runtime has integer kernels for these.
_BETWEEN = frozenset(
    {"Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "MaxPool", "Mul", "Sigmoid"}
)
# It would round the weights of these itself, unchecked, if they read a rounded value directly.
_LAYERS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
_LARGEST_BIAS = 2.0**30


class _Rounded(NamedTuple):
    kernel: Array
    steps: Array
    bias: Array


def is_convolution(layer: Layer, graph: Graph) -> bool:
    """Whether the layer is a convolution that can run on integers."""
    node = layer.node
    if node.op_type != "Conv" or len(layer.uses) > 1 or node.graph is not graph:
        return False
    has_plain_bias = node.input(2) is None or held(node.input(2)) is not None
    is_fed = operand(node).const_value is None
    return (
        layer.dtype == DataType.FLOAT
        and node.inputs[1] is layer.weight
        and has_plain_bias
        and is_fed
    )


class Convolutions:
    """The convolutions of one graph. They must `learn` of each value in `watched`."""

    def __init__(self, graph: Graph, layers: Sequence[Layer]) -> None:
        self._graph, self._nodes = graph, [layer.node for layer in layers]
        integer = _integer_nodes(graph, self._nodes)
        self.watched = {value for node in integer for value in _rounded_around(node)}
        self.statistics: dict[Value, Statistics] = {}
        self.equalization = Equalization([], {})
        self._samples: dict[Value, Callable[[], Array]] = {}
        self._rounded: dict[Node, Callable[[], _Rounded]] = {}

    def learn(self, value: Value, seen: Statistics, shelf: Shelf) -> None:
        self.statistics[value], samples = seen, seen.take_samples()
        if any(node.op_type == "Conv" for node in value.consumers()):
            self._samples[value] = shelf.put(samples)

    def prepare(self, shelf: Shelf) -> None:
        self.equalization = Equalization(self._nodes, self.statistics)
        self._rounded = {node: shelf.put(self._round(node)) for node in self._nodes}

    def factors_of(self, node: Node) -> Array | None:
        """What a convolution's input is multiplied by, in a shape that broadcasts against it."""
        factors = self.equalization.factors.get(operand(node))
        spatial = (operand(node, 1).rank or 2) - 2
        return None if factors is None else factors.reshape(-1, *[1] * spatial)

    def write(self, copy: Copy, floats: Collection[Node]) -> None:
        """Change `copy`. The convolutions in `floats` go on computing in float."""
        integer = _integer_nodes(self._graph, [x for x in self._nodes if x not in floats])
        self.equalization.write_exits(copy)
        for node in self._nodes:
            if node in floats:
                self.equalization.write_floats(node, copy)
            else:
                self._write_weights(node, copy)
        made = {_result(node) for node in integer}
        readers = {copy.nodes[node] for node in integer}
        for value in dict.fromkeys(x for node in integer for x in _rounded_around(node)):
            chosen = None if value in made else readers
            restored = _round_value(copy.model, copy.values[value], self._range(value), chosen)
            _fence(copy, restored, readers)

    def _range(self, value: Value) -> Range:
        # A runtime pools integers only if the grid stays the same.
        while (pooling := made_by(value, "MaxPool")) and pooling.inputs[0] in self.statistics:
            value = pooling.inputs[0]
        seen, factors = self.statistics[value], self.equalization.factors.get(value, 1)
        return Range.covering(seen.low * factors, seen.high * factors)

    def _round(self, node: Node) -> _Rounded:
        x = operand(node)
        kernel, bias = self.equalization.weights(node)
        input_step = self._range(x).scale
        channels_last = np.moveaxis(kernel, 1, -1)  # the order in which the runtime pairs them
        rows = channels_last.reshape(len(kernel), -1)
        grid = row_grid(rows, np.abs(bias) / (input_step * _LARGEST_BIAS))
        integers = self._integers(node, rows, grid).reshape(channels_last.shape)
        integers = np.moveaxis(integers, -1, 1)
        steps = grid.steps[:, 0]
        # The bias makes up for the mean of the rounding error.
        flat = len(kernel), kernel.shape[1], -1
        errors = kernel.reshape(flat).sum(2) - integers.reshape(flat).sum(2) * steps[:, None]
        means = self.statistics[x].mean * self.equalization.factors.get(x, 1)
        groups = means.reshape(-1, kernel.shape[1])
        bias = bias + (errors * groups.repeat(len(kernel) // len(groups), 0)).sum(1)
        return _Rounded(integers, steps, np.rint(bias / (input_step * steps)).astype(np.int32))

    def _integers(self, node: Node, rows: Array, grid: Grid) -> Array:
        """The channels make up for each other's errors, at each place of the kernel by itself."""
        if node.attributes.get("group", 1) > 1:
            return grid.nearest(rows[:, None])
        samples = self._samples[operand(node)]()
        width, factors = samples.shape[1], self.equalization.factors.get(operand(node))
        feedback = Feedback(samples, np.ones(1, np.float32) if factors is None else factors)
        steps = grid.steps.repeat(rows.shape[1] // width, 0)
        by_place = Grid(steps, grid.low.reshape(-1, width), grid.high.reshape(-1, width))
        return feedback.round(rows.reshape(-1, width), by_place, width)

    def _write_weights(self, original: Node, copy: Copy) -> None:
        node, read = copy.nodes[original], self._rounded[original]
        weight, (integers, steps, bias) = operand(node, 1), read()
        kernel = LazyTensor(lambda: read().kernel, [], DataType.INT8, integers.shape)
        input_step = self._range(operand(original)).scale
        with copy.building(node):
            codes = ir.constant(kernel, name=derived_name(weight, "int8"))
            restored = op.DequantizeLinear(codes, steps, np.zeros(len(steps), np.int8), axis=0)
            shift = op.DequantizeLinear(bias, steps * input_step, np.zeros_like(bias), axis=0)
        node.set_inputs([node.inputs[0], restored, shift])


def _integer_nodes(graph: Graph, convolutions: Collection[Node]) -> list[Node]:
    """The convolutions, and the nodes that lead from one of them to another."""
    layers = set(convolutions)
    rounded = {x for node in layers for x in _rounded_around(node)}
    reached = []
    for node in graph:
        if node in layers or (_may_join(node) and rounded.issuperset(node.inputs)):
            reached.append(node)
            rounded.add(_result(node))
    wanted: set[Value] = set()
    found = []
    for node in reversed(reached):
        if node in layers or _result(node) in wanted:
            found.append(node)
            wanted.update(_rounded_around(node)[:-1])
    return found[::-1]


def _may_join(node: Node) -> bool:
    return not node.domain and node.op_type in _BETWEEN and len(node.outputs) == 1


def _rounded_around(node: Node) -> list[Value]:
    """The activations that a node reads, and last the one that it makes."""
    inputs = node.inputs[:1] if node.op_type == "Conv" else node.inputs
    return [*(x for x in inputs if x is not None), _result(node)]


def _result(node: Node) -> Value:
    """A node's output, after the Relu or Clip that rounding does for free."""
    result = node.outputs[0]
    if node.op_type in ("Conv", "Add") and result.use_count() == 1 and result.consumers():
        (reader,) = result.consumers()
        is_clamp = reader.op_type in ("Relu", "Clip") and not reader.domain
        if is_clamp and reader.graph is node.graph and reader.inputs[0] is result:
            return reader.outputs[0]
    return result


def _round_value(
    model: Model, value: Value, grid: Range, readers: Collection[Node] | None
) -> Value:
    """Have `readers`, or else all that read `value`, read it rounded."""
    uses, source = value.uses(), value.producer()
    with GraphBuilder(Graph(), model.opset_imports, origin=origin_of(source)) as builder:
        integers = op.QuantizeLinear(value, *grid)
        restored = op.DequantizeLinear(integers, *grid)
    added = [builder.graph.take(node) for node in builder.graph.nodes()]
    if source is None:
        model.graph.insert_before(model.graph.nodes()[0], *added)
    else:
        model.graph.insert_after(source, *added)
    if readers is None:
        value.replace_all_uses_with(restored)
        added[0].replace_input_with(0, value)
        value.name = None
    for node, position in uses:
        if node.op_type == "Shape" and readers is None:
            node.replace_input_with(position, integers)
        elif readers is not None and node in readers:
            node.replace_input_with(position, restored)
    return restored


def _fence(copy: Copy, restored: Value, integer_nodes: Collection[Node]) -> None:
    for node, position in restored.uses():
        if node.op_type in _LAYERS and node not in integer_nodes:
            with copy.building(node):
                node.replace_input_with(position, op.Sum(restored))
