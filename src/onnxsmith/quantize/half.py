"""Float16 where it is safe: in the layers that have weights, and in what follows them directly.

Whatever also reads a float32 value stays float32, as does any operator not listed here. So
masks, positions, normalizations and the residual stream keep their range.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from onnxsmith import ir
from onnxsmith.ir import DataType, Graph, Model, Node, Value
from onnxsmith.ir.deferred import elementwise
from onnxsmith.optimizer.rules.graph_queries import VIEWS, held
from onnxsmith.optimizer.runtime_fusions.common import DOMAIN
from onnxsmith.quantize.copies import Copy, Tap
from onnxsmith.quantize.layers import Layer, operand

_FULL, _HALF = DataType.FLOAT, DataType.FLOAT16
_LAYERS = frozenset({"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "LSTM", "GRU", "RNN"})
_FOLLOWERS = VIEWS | frozenset(
    """Add Attention AveragePool BiasGelu Clip Concat Elu Expand FastGelu Gelu HardSigmoid HardSwish
    LeakyRelu MatMul MaxPool Mul Neg Relu Sigmoid Slice Softmax Split Sub Tanh
    Transpose""".split()  # noqa: SIM905
)
_SMALLEST_TABLE = 1024
_LIMITS = np.finfo(np.float16)


class HalfPlan:
    """As `IntegerPlan`, for float16. The layers in `kept` always stay float32."""

    def __init__(self, model: Model, layers: Sequence[Layer], kept: Sequence[Layer]) -> None:
        self._model, self.layers, self._kept = model, list(layers), kept

    def build(self, widened: Collection[Layer] = (), floats: Collection[Layer] = ()) -> Copy:
        copy = Copy(self._model)
        views = [use.view for layer in (*self._kept, *widened, *floats) for use in layer.uses]
        readers = [node for view in views for node in (view.producer(), *view.consumers())]
        conversion = _Conversion({copy.nodes[node] for node in readers if node in copy.nodes})
        for graph in list(copy.model.graph.all_graphs()):
            conversion.run(graph)
        for layer in self.layers:
            if layer.uses[0].kind != "lookup":
                copy.taps[layer] = Tap(operand(copy.nodes[layer.node]))
        return copy


class _Conversion:
    def __init__(self, kept: Collection[Node]) -> None:
        self.kept = kept
        self.constants: dict[Value, Value | None] = {}

    def run(self, graph: Graph) -> None:
        """Each changed result is cast back at once. The casts that nothing needs are then dead."""
        halves: dict[Value, Value] = {}
        cast: dict[Value, Value] = {}
        for node in graph.nodes():
            floats = [x for x in node.inputs if x is not None and x.dtype == _FULL]
            if node in self.kept or not self.suits(node, floats, halves):
                continue
            for position, value in enumerate(node.inputs):
                if value is not None and value.dtype == _FULL:
                    if value.const_value is None and value not in halves and value not in cast:
                        cast[value] = Value(None, _HALF, value.shape)
                        graph.insert_before(node, _cast(node, value, cast[value]))
                    half = halves.get(value, cast.get(value))
                    node.replace_input_with(
                        position, self.constant(value) if half is None else half
                    )
            for result in (x for x in node.outputs if x.dtype == _FULL and x.name != ""):
                full = Value(result.name, _FULL, result.shape)
                graph.insert_after(node, _cast(node, result, full))
                result.replace_all_uses_with(full)
                result.dtype, result.name = _HALF, None
                if not _is_lookup(node):  # an embedding starts the residual stream
                    halves[full] = result

    def suits(self, node: Node, floats: list[Value], halves: dict[Value, Value]) -> bool:
        if not floats or any(x is not None and x.dtype is None for x in node.inputs):
            return False
        if node.domain not in ("", DOMAIN) or node.outputs[0].dtype != _FULL:
            return False
        constants = [x for x in floats if x.const_value is not None]
        computed = [x for x in floats if x.const_value is None]
        if node.op_type in _LAYERS and (constants or any(map(_is_view_of_weight, computed))):
            wanted = True
        elif node.op_type == "GroupQueryAttention":  # CUDA has it for 16 bits alone
            wanted = any(x in halves for x in computed)
        elif computed:
            wanted = node.op_type in _FOLLOWERS and all(x in halves for x in computed)
        else:
            wanted = _is_lookup(node) or node.op_type == "Transpose"
        return wanted and all(self.constant(x) is not None for x in constants)

    def constant(self, value: Value) -> Value | None:
        """The constant as float16, unless it would overflow or vanish."""
        if (tensor := held(value)) is None:
            return None
        if value not in self.constants:
            sizes = (np.abs(block) for block in tensor.blocks())
            peak = max((size.max(initial=0) for size in sizes), default=0)
            fits = peak == 0 or _LIMITS.smallest_normal <= peak <= _LIMITS.max
            half = elementwise(np.asarray, [tensor], _HALF)
            self.constants[value] = ir.constant(half, name=value.name) if fits else None
        return self.constants[value]


def _cast(beside: Node, source: Value, result: Value) -> Node:
    assert result.dtype is not None
    to = {"to": int(result.dtype)}
    return Node("", "Cast", [source], to, outputs=[result], origin=beside.origin)


def _is_lookup(node: Node) -> bool:
    table = held(node.inputs[0]) if node.op_type == "Gather" else None
    return table is not None and len(table.shape) == 2 and table.size >= _SMALLEST_TABLE


def _is_view_of_weight(value: Value) -> bool:
    """A tied weight is transposed or cast in the graph, so that it is stored once."""
    while (node := value.producer()) and node.op_type in ("Cast", "Transpose"):
        if (source := node.inputs[0]) is None:
            break
        value = source
    return value.const_value is not None
