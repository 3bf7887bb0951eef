"""Running a model file without reading its weights into memory."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from onnx import GraphProto, ModelProto, TensorProto, helper

from onnxsmith import ops
from onnxsmith.ir.io import wire
from onnxsmith.ir.io.mapped import MappedFile
from onnxsmith.ops.kernels import RUNTIME_DOMAIN

_MAPPED_FROM = 1 << 20


def mapped_session(path: Path, optimize: bool = False, provider: str | None = None) -> ops.Session:
    """A session of the file at `path`, whose folder must be writable.

    ONNX Runtime copies embedded weights twice, but maps external ones. So it is given a copy of
    the file in which each large matrix is external data, at its place in the file itself.
    With `optimize` it is a default session, which holds its own copy of the matrices.
    """
    if provider:  # it copies the weights to its device in any case
        return ops.Session(path, optimize=True, provider=provider)
    data = MappedFile(path).view()

    def refer(start: int, end: int, fields: list[wire.Field]) -> list[memoryview]:
        for field in fields:
            if field.number == wire.RAW_DATA and field.end - field.start >= _MAPPED_FROM:
                rest = b"".join([data[start : field.tag], data[field.end : end]])
                tensor = TensorProto.FromString(rest)
                tensor.data_location = TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value=path.name)
                tensor.external_data.add(key="offset", value=str(field.start))
                tensor.external_data.add(key="length", value=str(field.end - field.start))
                if len(tensor.dims) > 1:
                    return [memoryview(tensor.SerializeToString())]
        return [data[start:end]]

    model = ModelProto.FromString(b"".join(wire.edit_tensors(data, refer)))
    matrices, cast = (set(), set()) if optimize else _matrices(model.graph)
    _read_in_place(model, matrices | cast)
    outline = path.with_name(f"{secrets.token_hex(8)}.onnx")
    try:
        outline.write_bytes(model.SerializeToString())
        # In its own order, the runtime casts every weight before it uses any.
        return ops.Session(outline, optimize=optimize, in_order=bool(cast))
    finally:
        outline.unlink(missing_ok=True)


def _matrices(graph: GraphProto) -> tuple[set[str], set[str]]:
    """The names of the float32 matrices that are mapped, and of those cast from a mapped one."""
    mapped = {x.name: x for x in graph.initializer if x.external_data and len(x.dims) == 2}
    cast = {
        node.output[0]
        for node in graph.node
        if node.op_type == "Cast" and not node.domain and node.input[0] in mapped
        if helper.get_node_attr_value(node, "to") == TensorProto.FLOAT
    }
    return {name for name, x in mapped.items() if x.data_type == TensorProto.FLOAT}, cast


def _read_in_place(model: ModelProto, matrices: set[str]) -> None:
    """Let a product read a mapped matrix as transposed, where a node would copy it in each run.

    For a head that is tied to its embedding, that copy takes as long as the rest of the model.
    """
    graph = model.graph
    transposes = {
        node.output[0]: node
        for node in graph.node
        if node.op_type == "Transpose" and not node.domain and node.input[0] in matrices
        if all(list(perm.ints) == [1, 0] for perm in node.attribute)
    }
    if not transposes:
        return
    readings = Counter(_names_read(graph))
    for node in list(graph.node):
        name = node.input[1] if node.op_type == "MatMul" and not node.domain else ""
        if name in transposes and readings[name] == 1:
            node.op_type, node.domain = "FusedMatMul", RUNTIME_DOMAIN
            node.input[1] = transposes[name].input[0]
            node.attribute.append(helper.make_attribute("transB", 1))
            graph.node.remove(transposes[name])
    if all(opset.domain != RUNTIME_DOMAIN for opset in model.opset_import):
        model.opset_import.add(domain=RUNTIME_DOMAIN, version=1)


def _names_read(graph: GraphProto) -> Iterator[str]:
    yield from (output.name for output in graph.output)
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from _names_read(attribute.g)
