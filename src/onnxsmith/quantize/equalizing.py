"""Evening out the channels between convolutions, as `smoothing` does for matrix products.

Relu, pooling and sums pass on a positive factor for each channel. So the convolutions that write
such a region of the graph can apply the factors, and those that read it take them out, for free.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxsmith import ir
from onnxsmith.ir import DataType, LazyTensor, Node, Value
from onnxsmith.ir.tensors import Array
from onnxsmith.optimizer.rules.graph_queries import derived_name, held, made_by
from onnxsmith.quantize.copies import Copy
from onnxsmith.quantize.layers import operand
from onnxsmith.quantize.observing import Statistics

_PASSING = frozenset({"Add", "AveragePool", "GlobalAveragePool", "LeakyRelu", "MaxPool", "Relu"})
_STRENGTH = 0.4
_SMALLEST_SHARE = 1 / 8  # of the largest channel, for one that is all but unused


@dataclass
class _Region:
    values: list[Value]
    readers: list[Node] = field(default_factory=list)
    # Other nodes that read a pooled value, where taking the factors out costs next to nothing.
    exits: list[tuple[Node, int]] = field(default_factory=list)
    is_closed: bool = True


class Equalization:
    """`factors` has what each channel of a value is multiplied by, for the values that change."""

    def __init__(self, convolutions: Sequence[Node], seen: Mapping[Value, Statistics]) -> None:
        self.factors: dict[Value, Array] = {}
        self._exits: list[tuple[Node, int]] = []
        layers, visited = set(convolutions), set[Value]()
        for node in convolutions:
            if node.outputs[0] in visited:
                continue
            region = _region_from(node.outputs[0], layers)
            visited.update(region.values)
            watched = [seen[x] for x in region.values if x in seen]
            # A sum may broadcast one channel to many.
            if region.is_closed and len({x.low.shape for x in watched}) == 1:
                self.factors |= dict.fromkeys(region.values, _factors(watched, region.readers))
                self._exits += region.exits

    def weights(self, node: Node) -> tuple[Array, Array]:
        """The kernel and the bias of a convolution, with the factors in them."""
        kernel, given = _kernel(node), held(node.input(2))
        bias = given.numpy() if given else np.zeros(len(kernel), np.float32)
        scales = np.ones(kernel.shape[:2], np.float32)
        if (factors := self.factors.get(operand(node))) is not None:
            groups = factors.reshape(-1, kernel.shape[1])
            scales /= groups.repeat(len(kernel) // len(groups), 0)
        if (factors := self.factors.get(node.outputs[0])) is not None:
            scales, bias = scales * factors[:, None], bias * factors
        return kernel * scales.reshape(scales.shape + (1,) * (kernel.ndim - 2)), bias

    def write_floats(self, original: Node, copy: Copy) -> None:
        """Give the factors to a convolution that stays in float."""
        node = copy.nodes[original]
        kernel, bias = self.weights(original)
        lazy = LazyTensor(lambda: self.weights(original)[0], [], DataType.FLOAT, kernel.shape)
        weight = ir.constant(lazy, name=derived_name(operand(node, 1), "balanced"))
        node.set_inputs([node.inputs[0], weight, ir.constant(bias)])

    def write_exits(self, copy: Copy) -> None:
        for original, position in self._exits:
            node, value = copy.nodes[original], operand(original, position)
            inverses = 1 / self.factors[value].reshape((-1,) + (1,) * ((value.rank or 2) - 2))
            with copy.building(node):
                node.replace_input_with(position, operand(node, position) * inverses)


def _region_from(start: Value, convolutions: set[Node]) -> _Region:
    region, found = _Region([start]), {start}
    for value in region.values:
        source = value.producer()
        passing = [source] if source is not None and _passes(source) else []
        if value.is_graph_output() or not (passing or source in convolutions):
            region.is_closed = False
        for node, position in value.uses():
            if node in convolutions:
                region.readers.append(node)
            elif made_by(value, "GlobalAveragePool") and value.rank and not _passes(node):
                region.exits.append((node, position))
            elif _passes(node):
                passing.append(node)
            elif (node.domain, node.op_type) != ("", "Shape"):
                region.is_closed = False
        for joined in (x for node in passing for x in (*node.inputs, *node.outputs)):
            if joined is not None and joined not in found:
                found.add(joined)
                region.values.append(joined)
    return region


def _passes(node: Node) -> bool:
    if node.domain or node.op_type not in _PASSING or len(node.outputs) > 1:
        return False
    return all(x is not None and x.rank == node.outputs[0].rank for x in node.inputs)


def _factors(watched: Sequence[Statistics], readers: Sequence[Node]) -> Array:
    """Large channels shrink, and more so if the weights that read them are small."""
    peaks = np.max([_shares(np.maximum(x.high, -x.low)) for x in watched], 0)
    columns = [_shares(_column_sizes(node)) for node in readers if _kernel_width(node) > 1]
    weights = np.max(columns, 0) if columns else np.ones_like(peaks)
    return np.asarray(weights ** (1 - _STRENGTH) / peaks**_STRENGTH, np.float32)


def _shares(sizes: Array) -> Array:
    return np.maximum(sizes / (sizes.max() or 1), _SMALLEST_SHARE)


def _column_sizes(node: Node) -> Array:
    """The size of the weights on each input channel. Each row has its own step, so counts alike."""
    kernel = _kernel(node)
    sizes = np.square(kernel).reshape(*kernel.shape[:2], -1).sum(2)
    sizes /= np.maximum(sizes.sum(1, keepdims=True), 1e-30)
    groups = sizes.reshape(node.attributes.get("group", 1), -1, kernel.shape[1])
    return np.sqrt(groups.sum(1)).ravel()


def _kernel_width(node: Node) -> int:
    """A depthwise kernel has a step for each input channel, and takes any factor for free."""
    return _kernel(node).shape[1]


def _kernel(node: Node) -> Array:
    tensor = held(node.inputs[1])
    assert tensor is not None
    return tensor.numpy()
