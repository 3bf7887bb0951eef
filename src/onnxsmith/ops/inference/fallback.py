"""ONNX's own inference, for the operators that only copy sizes or have fixed ones."""

from __future__ import annotations

import dataclasses
from functools import lru_cache
from typing import Any

import onnx
from onnx import helper, numpy_helper, shape_inference

from onnxsmith import ir
from onnxsmith.ir import Dim, Node, TensorType, Value, dims
from onnxsmith.ops.inference.rules import MAX_ELEMENTS, Unknown, elements
from onnxsmith.ops.schemas import OpSignature


def infer_with_onnx(node: Node, known: OpSignature) -> None:
    if node.subgraphs:
        raise Unknown
    names: dict[Dim | None, str] = {}  # ONNX sees each symbolic size as an opaque name
    inputs = tuple(None if value is None else _describe(value, names) for value in node.inputs)
    attributes = tuple(_attribute(name, value, known) for name, value in node.attributes.items())
    sizes = {name: dim for dim, name in names.items()}
    for output, found in zip(node.outputs, _ask(known, inputs, attributes, len(node.outputs))):
        if isinstance(found, TensorType) and found.shape is not None:
            shape = (d if isinstance(d, int) else sizes.get(str(d)) for d in found.shape)
            filled = tuple(dims.symbol() if dim is None else dim for dim in shape)
            found = dataclasses.replace(found, shape=filled)
        if found is not None:
            output.type = found


def _describe(value: Value, names: dict[Dim | None, str]) -> tuple[bytes, bytes | None]:
    """The value's type and, if it is a short constant, its contents, both serialized."""
    if value.dtype is None:
        if value.type is None or value.shape is not None:
            raise Unknown
        return ir.to_proto(value.type).SerializeToString(), None
    shape = value.shape and [
        dim if isinstance(dim, int) else names.setdefault(dim, f"d{len(names)}")
        for dim in value.shape
    ]
    held, items = value.const_value, elements(value)
    if held is None and items and all(isinstance(x, int) for x in items):
        held = ir.tensor(items if value.shape else items[0], value.dtype)
    data = None
    if held is not None and held.available and held.size <= MAX_ELEMENTS:
        data = numpy_helper.from_array(held.numpy()).SerializeToString()
    return helper.make_tensor_type_proto(value.dtype, shape).SerializeToString(), data


def _attribute(name: str, value: Any, known: OpSignature) -> bytes:
    plain = numpy_helper.from_array(value.numpy()) if isinstance(value, ir.Tensor) else value
    kind: Any = int(known.attributes[name].type)
    return helper.make_attribute(name, plain, attr_type=kind).SerializeToString()


@lru_cache(1 << 10)
def _ask(
    known: OpSignature,
    inputs: tuple[tuple[bytes, bytes | None] | None, ...],
    attributes: tuple[bytes, ...],
    count: int,
) -> list[ir.Type | None]:
    names = [f"x{i}" if described else "" for i, described in enumerate(inputs)]
    present = {name: described for name, described in zip(names, inputs) if described}
    outputs = [f"y{i}" for i in range(count)]
    proto = helper.make_node(known.name, names, outputs, domain=known.schema.domain)
    proto.attribute.extend(map(onnx.AttributeProto.FromString, attributes))
    types = {name: onnx.TypeProto.FromString(type) for name, (type, _) in present.items()}
    data = {name: onnx.TensorProto.FromString(held) for name, (_, held) in present.items() if held}
    try:
        found = shape_inference.infer_node_outputs(known.schema, proto, types, data)
    except (shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError):
        return []
    return [ir.from_proto(found[name]) if name in found else None for name in outputs]
