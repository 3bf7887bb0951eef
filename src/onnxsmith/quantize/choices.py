"""Which layers of a model get integer activations, and whether their ranges are fixed."""

from __future__ import annotations

from collections.abc import Sequence

from onnxsmith import diagnostics
from onnxsmith.ir import DataType, Model, Value
from onnxsmith.options import Options
from onnxsmith.quantize.convolutions import is_convolution
from onnxsmith.quantize.layers import Layer
from onnxsmith.targets import IntegerWeights

# A product with fewer results, such as a classifier's last, takes no time and decides the most.
_FEWEST_RESULTS = 16
# Convolutions with less of the weights, such as a transformer's stem, would gain next to nothing.
_LEAST_SHARE = 0.05
_CACHE_NAMES = ("past", "cache")
_APPENDING = frozenset({"Attention", "Concat", "GroupQueryAttention", "TensorScatter"})


class Choices:
    def __init__(self, model: Model, options: Options, has_data: bool, generates: bool) -> None:
        self._graph, self._has_data = model.graph, has_data
        self._is_standard = options.target.integer_weights is IntegerWeights.DEQUANTIZE_LINEAR
        asked = options.activations
        # A decoder's outliers need a scale for each block of each token, which MatMulNBits has.
        # An encoder before it is seldom run, and its errors reach every token.
        suits = not has_cache(model) and (has_data or not generates)
        suits = suits and options.favors_integer_activations
        self.rounds_inputs = options.precision == "int8" and (asked != "float" if asked else suits)
        # MatMulNBits rounds its input in blocks, and 8-bit weights have room for the outliers.
        self.smooths_blocks = options.precision == "int8" and not (
            has_cache(model) or self.rounds_inputs
        )
        self._may_be_static = self.rounds_inputs and asked != "dynamic"
        # In ONNX Runtime, finding the range takes no time to speak of, and nothing is clipped.
        self.has_static_products = has_data and (
            asked == "static" or (self._is_standard and not asked)
        )

    def rounds_input_of(self, layer: Layer) -> bool:
        if not self.rounds_inputs or layer.dtype != DataType.FLOAT:
            return False
        if len(layer.products) < len(layer.uses) or layer.rows.shape[0] < _FEWEST_RESULTS:
            return False
        return not self._is_standard or all(node.graph is self._graph for node in layer.products)

    def convolutions(self, layers: Sequence[Layer]) -> list[Layer]:
        """Those that run on integers. Without fixed ranges, they would be slower than in float."""
        found = [layer for layer in layers if is_convolution(layer, self._graph)]
        computing = sum(layer.rows.size for layer in layers if layer.uses[0].kind != "lookup")
        if not self._may_be_static or sum(x.rows.size for x in found) <= _LEAST_SHARE * computing:
            return []
        if not self._has_data:
            diagnostics.report(
                "not-calibrated",
                "the convolutions get 8-bit weights, but compute in float and so are no faster",
                fix="give typical inputs as calibration (--calibration)",
            )
        return found if self._has_data else []


def has_cache(model: Model) -> bool:
    """Whether the model is run a step at a time, with a state that its caller passes back."""
    return any(map(_is_cache, model.graph.inputs))


def _is_cache(value: Value) -> bool:
    if (value.rank or 0) < 3:
        return False
    appending = [node for node in value.consumers() if node.op_type in _APPENDING]
    is_returned = any(x.is_graph_output() for node in appending for x in node.outputs)
    return is_returned or any(word in (value.name or "") for word in _CACHE_NAMES)
