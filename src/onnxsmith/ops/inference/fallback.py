"""ONNX's own inference, for the operators that only copy sizes or have fixed ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache

import onnx
from onnx import helper, shape_inference

from onnxsmith import ir
from onnxsmith.ir import Dim, Node, Value
from onnxsmith.ops.inference.control import assign, map_sizes
from onnxsmith.ops.inference.rules import MAX_ELEMENTS, Unknown, constant_of, elements
from onnxsmith.ops.schemas import OpSignature


def infer_with_onnx(node: Node, known: OpSignature) -> None:
    if node.subgraphs or any(x is not None and x.dtype is x.type is None for x in node.inputs):
        raise Unknown
    names: dict[Dim | None, str] = {}
    types = tuple(b"" if value is None else type_bytes(value, names) for value in node.inputs)
    proto = node_proto(known, [bool(type) for type in types], node.attributes, len(node.outputs))
    sizes = {name: dim for dim, name in names.items()}
    answers = _ask(known, proto, types, tuple(map(_contents, node.inputs)))
    for output, found in zip(node.outputs, answers):
        if found is not None:
            assign(output, map_sizes(found, lambda d: d if type(d) is int else sizes.get(str(d))))


def type_bytes(value: Value, names: dict[Dim | None, str]) -> bytes:
    """The value's type for ONNX, which sees each symbolic size as an opaque name."""

    def rename(dim: Dim | None) -> Dim | None:
        if dim is None or isinstance(dim, int):
            return dim
        return ir.dims.symbol(names.setdefault(dim, f"d{len(names)}"))

    renamed = map_sizes(value.type, rename)
    return b"" if renamed is None else ir.to_proto(renamed).SerializeToString()


def node_proto(
    known: OpSignature, present: Sequence[bool], attributes: Mapping[str, object], outputs: int
) -> bytes:
    inputs = [f"x{position}" if given else "" for position, given in enumerate(present)]
    results = [f"y{position}" for position in range(outputs)]
    proto = helper.make_node(known.name, inputs, results, domain=known.schema.domain)
    for name, value in attributes.items():
        plain = ir.to_proto(value) if isinstance(value, ir.Tensor) else value
        kind = onnx.AttributeProto.AttributeType.Value(known.attributes[name].type.name)
        proto.attribute.append(helper.make_attribute(name, plain, attr_type=kind))
    return proto.SerializeToString()


def _contents(value: Value | None) -> bytes:
    held, items = constant_of(value), elements(value)
    if value is not None and held is None and items and all(type(x) is int for x in items):
        held = ir.tensor(items if value.shape else items[0], value.dtype)
    short = held is not None and held.size <= MAX_ELEMENTS
    return ir.to_proto(ir.tensor(held.numpy())).SerializeToString() if held and short else b""


@lru_cache(1 << 10)
def _ask(
    known: OpSignature, node: bytes, types: Sequence[bytes], contents: Sequence[bytes]
) -> list[ir.Type | None]:
    proto = onnx.NodeProto.FromString(node)
    given = {name: onnx.TypeProto.FromString(x) for name, x in zip(proto.input, types) if x}
    data = {name: onnx.TensorProto.FromString(x) for name, x in zip(proto.input, contents) if x}
    try:
        found = shape_inference.infer_node_outputs(known.schema, proto, given, data)
    except (shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError):
        return []
    return [ir.from_proto(found[name]) if name in found else None for name in proto.output]
