"""A copy of a float model to quantize, so that one plan can be tried in several ways."""

from __future__ import annotations

from typing import NamedTuple

from onnxsmith import ir
from onnxsmith.ir import Model, Node, Value
from onnxsmith.ir.tensors import Array
from onnxsmith.ops import GraphBuilder
from onnxsmith.quantize.layers import Layer, origin_of


class Tap(NamedTuple):
    """A layer's input in a quantized model, which stands for the float one times `factors`."""

    value: Value
    factors: Array | None = None


class Copy:
    """`nodes` and `values` lead from those of the original to those of `model`."""

    def __init__(self, original: Model) -> None:
        self.model = ir.clone(original)
        self.nodes = dict(zip(original.graph.all_nodes(), self.model.graph.all_nodes()))
        self.values: dict[Value, Value] = dict(zip(original.graph.inputs, self.model.graph.inputs))
        for old, new in self.nodes.items():
            self.values.update(zip(old.outputs, new.outputs))
        self.taps: dict[Layer, Tap] = {}

    def building(self, before: Node) -> GraphBuilder:
        """A builder that adds its nodes ahead of one of the copy's."""
        assert before.graph is not None
        opsets = self.model.opset_imports
        return GraphBuilder(before.graph, opsets, before=before, origin=origin_of(before))
