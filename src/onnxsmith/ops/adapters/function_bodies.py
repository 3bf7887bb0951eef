"""Expanding an operator by the function body in its schema."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache

import onnx

from onnxsmith import ir
from onnxsmith.ir import Function, Graph, RefAttr, Value
from onnxsmith.ir.attributes import constant_attribute
from onnxsmith.ops.adapters.versioned_call import Inexpressible, VersionedCall
from onnxsmith.ops.inference.fallback import node_proto, type_bytes
from onnxsmith.ops.kernels import kernels
from onnxsmith.ops.node_builder import NodeBuilder
from onnxsmith.ops.opsets import Opset
from onnxsmith.ops.schemas import OpSignature, signature


def has_body(known: OpSignature) -> bool:
    return known.schema.has_function or known.schema.has_context_dependent_function


@cache
def body_is_outdated(known: OpSignature, version: int) -> bool:
    """Whether the runtime, for want of a kernel, needs a body that opset `version` has outgrown."""
    if not known.schema.has_function or kernels(known.name, known.since_version):
        return False
    body = _body(known, b"", ())
    for node in body.graph.all_nodes():
        part = signature("", node.op_type, body.opset_imports[""])
        current = signature("", node.op_type, max(version, body.opset_imports[""]))
        if part is not current or (part is not None and body_is_outdated(part, version)):
            return True
    return False


def expand_body(call: VersionedCall, known: OpSignature) -> list[Value]:
    node = b""
    types: tuple[bytes, ...] = ()
    if not known.schema.has_function:  # the body depends on the attributes and types
        attributes = {name: call.get(name) for name in call.attributes}
        if any(isinstance(value, Graph) for value in attributes.values()):
            raise Inexpressible("it holds a graph")
        present = [x is not None for x in call.inputs]
        node = node_proto(known, present, attributes, call.outputs)
        types = tuple(b"" if x is None else type_bytes(x, {}) for x in call.inputs)
    function = _body(known, node, types)
    arguments = {name: formal.default for name, formal in known.attributes.items()}
    replay = _Replay(Opset("", function.opset_imports[""]), arguments | call.attributes)
    replay.values |= {x: call.input(position) for position, x in enumerate(function.graph.inputs)}
    return replay.graph(function.graph, call.building(), call.outputs)


@lru_cache(256)
def _body(known: OpSignature, node: bytes, types: Sequence[bytes]) -> Function:
    schema = known.schema
    try:
        if schema.has_function:
            data = schema.get_function_with_opset_version(max(schema.function_opset_versions))
        else:
            version = max(schema.context_dependent_function_opset_versions)
            data = schema.get_context_dependent_function_with_opset_version(
                version, node, list(types)
            )
    except (RuntimeError, ValueError):
        data = b""
    if not data:
        raise Inexpressible("ONNX defines no expansion for these types and attributes")
    proto = onnx.FunctionProto.FromString(data)
    made = {name for body_node in proto.node for name in body_node.output}
    proto.output[:] = [name if name in made else proto.input[0] for name in proto.output]
    return ir.from_proto(proto)


class _Replay:
    """Calls a body's operators one by one, so that the builder adapts each."""

    def __init__(self, opset: Opset, arguments: dict[str, object]) -> None:
        self.opset = opset
        self.arguments = arguments
        self.values: dict[Value | None, Value | None] = {None: None}

    def graph(self, graph: Graph, builder: NodeBuilder, count: int | None = None) -> list[Value]:
        for node in graph:
            given = {name: self.attribute(x, builder) for name, x in node.attributes.items()}
            attributes = {name: x for name, x in given.items() if x is not None}
            held = constant_attribute(attributes) if node.op_type == "Constant" else None
            if held is not None:
                self.values[node.outputs[0]] = ir.constant(held)
                continue
            inputs = [self.values.get(x, x) for x in node.inputs]
            while inputs and inputs[-1] is None:
                inputs.pop()
            operator = getattr(self.opset, node.op_type)
            made = builder.call(operator, [*inputs], attributes, len(node.outputs))
            self.values.update(zip(node.outputs, made))
        return [self.output(x) for x in graph.outputs[:count]]

    def output(self, own: Value) -> Value:
        if (made := self.values.get(own, own)) is None:
            raise Inexpressible("its expansion returns an input that is omitted")
        return made

    def attribute(self, value: object, builder: NodeBuilder) -> object:
        if isinstance(value, RefAttr):
            return self.arguments[value.name]
        if not isinstance(value, Graph):
            return value
        inputs = [Value(x.name, x.dtype, x.shape) for x in value.inputs]
        self.values.update(zip(value.inputs, inputs))
        with builder.subgraph(inputs, value.name) as inner:
            try:
                results = self.graph(value, inner)
            except Inexpressible:
                inner.graph.discard()
                raise
        for result in results:
            inner.graph.add_output(result)
        return inner.graph
