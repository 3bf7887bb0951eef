"""Inference for a whole model, from the shapes of its inputs alone."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from onnxsmith.ir import DataType, Dim, Function, Graph, Model, Node, TensorType, Type, Value
from onnxsmith.ops.inference.control import assign, either, item_type, map_sizes, visible
from onnxsmith.ops.inference.node import infer_node
from onnxsmith.ops.inference.rules import Dims, elements

# Names that tools write for "unknown". Two axes that bear one need not be equal.
_PLACEHOLDER = re.compile(
    r"[\W_]*|-\d+|any|n/a|none|null|undefined|unk|unknown|variable|dyn|dynamic_?(dim(ension)?)?",
    re.IGNORECASE,
)
_MAX_CALL_DEPTH = 32
_MAX_CALLED_NODES = 1_000_000  # nested calls can stand for exponentially many
_MAX_LOOP_DEPTH = 4  # each level of loops may infer its body several times

_Argument: TypeAlias = tuple[Type | None, Dims | None]  # a function's input, and its elements


def infer_shapes(model: Model) -> Model:
    """Replace the type of every node's output with what follows from the model's inputs.

    Stored annotations are often stale, so nothing else is trusted, not even the declared shapes
    of the model's outputs. An element type that cannot be inferred stays as declared.
    """
    for value in model.graph.inputs:
        # A sequence's items may differ in size, and a default cannot follow another input's.
        loose = value.default is not None or value.shape is None
        assign(value, map_sizes(value.type, _static_size if loose else trusted_size))
        value.symbolic = None
    declared = [
        (value, map_sizes(value.type, None))
        for function in model.functions.values()
        for value in _values(function.graph)
    ]
    _Walker(model.functions).graph(model.graph, model.opset_imports)
    # What is left in a function's body must hold for every call of it.
    for value, type in declared:
        value.type, value.symbolic = type, None
    for function in model.functions.values():
        _Walker({}).graph(function.graph, function.opset_imports)
    return model


def _values(graph: Graph) -> list[Value]:
    inputs = [value for inner in graph.all_graphs() for value in inner.inputs]
    return inputs + [value for node in graph.all_nodes() for value in node.outputs]


def trusted_size(dim: Dim | None) -> Dim | None:
    return None if dim is None or _PLACEHOLDER.fullmatch(str(dim)) else dim


def _static_size(dim: Dim | None) -> Dim | None:
    return trusted_size(dim) if isinstance(dim, int) else None


class _Walker:
    def __init__(self, functions: Mapping[tuple[str, str, str], Function]) -> None:
        self.functions = functions
        self.results: dict[tuple[Function, tuple[_Argument, ...]], list[Type | None]] = {}
        self.calls: list[Function] = []
        self.loop_depth = self.called_nodes = 0

    def graph(self, graph: Graph, opsets: Mapping[str, int]) -> None:
        for node in graph.nodes():
            declared = []
            for output in node.outputs:
                # In a function, the last call's types say nothing about this call's.
                declared.append(None if self.calls else output.dtype or output.type)
                output.type = output.symbolic = None
            if node.subgraphs:
                self.subgraphs(node, opsets)
            if self.functions and (function := self.functions.get(node.op_identifier())):
                self.call(node, function)
            else:
                infer_node(node, opsets)
            for output, old in zip(node.outputs, declared):
                if output.dtype is None and old is not None:
                    _restore(output, old)

    def subgraphs(self, node: Node, opsets: Mapping[str, int]) -> None:
        types = [None if value is None else value.type for value in node.inputs]
        body = node.subgraphs[0]
        kind = "" if node.domain else node.op_type
        if kind == "Loop" and len(body.inputs) == max(len(types), 2) < len(body.outputs) + 2:
            # The runtime passes the count and the condition with the ranks that the body declares.
            for value, dtype in zip(body.inputs, (DataType.INT64, DataType.BOOL)):
                value.type = TensorType(dtype, None if value.rank is None else (1,) * value.rank)
            self.loop(body, body.inputs[2:], types[2:], body.outputs[1:], opsets)
        elif kind == "Scan" and len(body.inputs) == len(types) and _is_plain_scan(node, opsets):
            carried = len(types) - node.attributes["num_scan_inputs"]
            axes = node.attributes.get("scan_input_axes") or [0] * len(types)
            for value, whole, axis in zip(body.inputs[carried:], types[carried:], axes):
                self.bind(value, without_axis(whole, axis))
            self.loop(body, body.inputs[:carried], types[:carried], body.outputs, opsets)
        elif kind == "SequenceMap":
            for value, given in zip(body.inputs, node.inputs):
                self.bind(value, None if given is None else item_type(given) or given.type)
            self.graph(body, opsets)
        else:
            for graph in node.subgraphs:
                for value in graph.inputs:
                    self.bind(value, None)
                self.graph(graph, opsets)

    def bind(self, value: Value, new: Type | None) -> None:
        assign(value, new or (None if self.calls else map_sizes(value.type, None)))
        value.symbolic = None

    def loop(
        self,
        body: Graph,
        carried: Sequence[Value],
        types: list[Type | None],
        results: Sequence[Value],
        opsets: Mapping[str, int],
    ) -> None:
        """Widen the carried values' types until a pass through the body keeps them."""
        self.loop_depth += 1
        if self.loop_depth > _MAX_LOOP_DEPTH:
            types = [map_sizes(type, None) for type in types]
        while True:
            for value, type in zip(carried, types):
                self.bind(value, type)
            self.graph(body, opsets)
            wider = [either(type, result.type) for type, result in zip(types, results)]
            if wider == types[: len(wider)]:
                break
            types = wider
        self.loop_depth -= 1

    def call(self, node: Node, function: Function) -> None:
        if function in self.calls or len(self.calls) >= _MAX_CALL_DEPTH:
            return
        arguments: list[_Argument] = [
            (None, None) if x is None else (x.type, elements(x)) for x in node.inputs
        ]
        key = function, tuple(arguments)
        if key not in self.results:
            self.called_nodes += len(function.graph)
            if self.called_nodes > _MAX_CALLED_NODES:
                return
            self.body(function, arguments)
            outputs = function.graph.outputs
            self.results[key] = [visible(value.type, lambda: node.inputs) for value in outputs]
        for output, type in zip(node.outputs, self.results[key]):
            assign(output, type)

    def body(self, function: Function, arguments: Sequence[_Argument]) -> None:
        self.calls.append(function)
        for position, value in enumerate(function.graph.inputs):
            type, items = arguments[position] if position < len(arguments) else (None, None)
            self.bind(value, type)
            value.symbolic = items
        self.graph(function.graph, function.opset_imports)
        self.calls.pop()


def _is_plain_scan(node: Node, opsets: Mapping[str, int]) -> bool:
    count, axes = (node.attributes.get(name) for name in ("num_scan_inputs", "scan_input_axes"))
    return opsets.get("", 0) > 8 and isinstance(count, int) and isinstance(axes, list | None)


def _restore(output: Value, declared: DataType | Type) -> None:
    if isinstance(declared, DataType):
        if output.shape is not None or output.type is None:
            output.dtype = declared
    elif output.type is None:
        output.type = map_sizes(declared, None)


def without_axis(whole: Type | None, axis: object) -> Type | None:
    if not isinstance(whole, TensorType) or not whole.shape or not isinstance(axis, int):
        return map_sizes(whole, None)
    axis %= len(whole.shape)
    return TensorType(whole.dtype, whole.shape[:axis] + whole.shape[axis + 1 :])
