"""Protobuf to IR."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import Message
from onnx import AttributeProto, TensorProto

from onnxsmith._collector import collector_paused
from onnxsmith.diagnostics import GraphError, ModelFileError
from onnxsmith.ir.attributes import FIELDS, AttributeType, EmptyList, RefAttr
from onnxsmith.ir.dtypes import DataType
from onnxsmith.ir.graph import Function, Graph, Model
from onnxsmith.ir.io.mapped import DataFolder, Region
from onnxsmith.ir.io.stored import SparseTensor, StoredTensor, text_of
from onnxsmith.ir.io.typeprotos import AnnotatedProto, read_type, write_type
from onnxsmith.ir.limits import check_nesting
from onnxsmith.ir.node import Annotated, Node, Value
from onnxsmith.ir.tensors import Tensor
from onnxsmith.ir.types import Shape, TensorType, Type


def from_proto(proto: Message, base_dir: str | PathLike[str] | None = None) -> Any:
    """The IR of a model, function, graph, tensor, attribute or type.

    Tensors refer to the proto's instead of copying them. External data is looked for in
    `base_dir`; without one, such tensors are carried along but cannot be read.
    """
    reader = Reader(None if base_dir is None else DataFolder(Path(base_dir)))
    readers: dict[type, Callable[..., object]] = {
        onnx.ModelProto: reader.model,
        onnx.FunctionProto: reader.function,
        onnx.GraphProto: reader.fragment,
        onnx.TensorProto: reader.tensor,
        onnx.SparseTensorProto: reader.sparse_tensor,
        onnx.AttributeProto: reader.attribute,
        onnx.TypeProto: read_type,
    }
    if type(proto) not in readers:
        kinds = ", ".join(kind.__name__ for kind in readers)
        raise TypeError(f"expected one of {kinds}, got {type(proto).__name__}")
    return readers[type(proto)](proto)


class _KnownType(NamedTuple):
    """A type that was read before. `respelling` has our bytes and the file's, if they differ."""

    dtype: DataType | None
    shape: Shape | None
    container: Type | None
    respelling: tuple[bytes, bytes] | None


class _Scope(dict[str, Value | None]):
    """The names that a graph can see. Only a fragment may read one that nothing defines."""

    open = False

    def __missing__(self, name: str) -> Value:
        if not self.open:
            raise GraphError("invalid-model", f"the value {name!r} is used, but nothing defines it")
        self[name] = value = Value(name)
        return value


class Reader:
    def __init__(self, folder: DataFolder | None = None) -> None:
        self._folder = folder
        self._scope = _Scope({"": None})
        self._types: dict[bytes, _KnownType] = {}
        self._depth = -1
        self._unsorted = False

    def model(self, proto: onnx.ModelProto) -> Model:
        model = Model(
            self.graph(proto.graph),
            opset_imports=_opsets(proto),
            ir_version=proto.ir_version,
            functions=map(self.function, proto.functions),
            producer_name=proto.producer_name,
            producer_version=proto.producer_version,
            domain=proto.domain,
            model_version=proto.model_version,
        )
        if len(model.functions) != len(proto.functions):
            _require_repeats_equal(proto.functions)
        _annotate(model, proto, "training_info", "configuration")
        return model

    def function(self, proto: onnx.FunctionProto) -> Function:
        body = Graph(map(Value, proto.input), name=proto.name)
        self._fill(body, proto, proto.output, proto.value_info)
        defaults = {given.name: self.attribute(given) for given in proto.attribute_proto}
        function = Function(
            _domain(proto.domain),
            proto.name,
            body,
            opset_imports=_opsets(proto),
            attributes=dict.fromkeys(proto.attribute) | defaults,
            overload=proto.overload,
        )
        _annotate(function, proto)
        _note_attribute_docs(function, proto.attribute_proto)
        return function

    def fragment(self, proto: onnx.GraphProto) -> Graph:
        self._scope.open = True
        return self.graph(proto)

    def graph(self, proto: onnx.GraphProto) -> Graph:
        graph = Graph([Value(info.name) for info in proto.input], name=proto.name)
        for value, info in zip(graph.inputs, proto.input):
            self._describe(value, info)
        tensors: dict[str, Tensor] = {held.name: self.tensor(held) for held in proto.initializer}
        for sparse in proto.sparse_initializer:
            tensors[sparse.values.name] = self.sparse_tensor(sparse)
        for value in graph.inputs:
            value.default = tensors.pop(value.name or "", None)
        graph.initializers = [Value(name, t.dtype, t.shape, t) for name, t in tensors.items()]
        outputs = [info.name for info in proto.output]
        self._fill(graph, proto, outputs, [*proto.value_info, *proto.output])
        _annotate(graph, proto, "quantization_annotation")
        return graph

    def _fill(
        self,
        graph: Graph,
        proto: onnx.GraphProto | onnx.FunctionProto,
        outputs: Iterable[str],
        infos: Iterable[onnx.ValueInfoProto],
    ) -> None:
        self._depth += 1
        check_nesting(self._depth)
        scope = self._scope
        with collector_paused():
            protos = proto.node[:]
            made = [[Value(name) for name in node.output[:]] for node in protos]
            local = _by_name([*graph.inputs, *graph.initializers, *(v for vs in made for v in vs)])
            hidden = {name: scope[name] for name in local if name in scope} if self._depth else {}
            scope.update(local)
            graph.extend(map(self._node, protos, made))
            graph.outputs = [self._output(name) for name in outputs]
            inputs = set(graph.inputs)
            for info in infos:
                value = local.get(info.name)
                if value is not None and (value not in inputs or value.type is None):
                    self._describe(value, info)
        for name in local:
            del scope[name]
        scope.update(hidden)
        self._depth -= 1
        if self._depth < 0 and self._unsorted:
            graph.sort()

    def _output(self, name: str) -> Value:
        if (value := self._scope[name]) is None:
            raise GraphError("invalid-model", "a graph has an output without a name")
        return value

    def _node(self, proto: onnx.NodeProto, outputs: list[Value]) -> Node:
        scope, given = self._scope, proto.attribute[:]
        node = Node(
            proto.domain and _domain(proto.domain),
            proto.op_type,
            [scope[name] for name in proto.input[:]],
            {attribute.name: self.attribute(attribute) for attribute in given} if given else None,
            outputs=outputs,
            overload=proto.overload,
            name=proto.name or None,
        )
        for value in outputs:
            if value._uses or value._output_of:
                self._unsorted = True
        if proto.doc_string or proto.metadata_props or proto.device_configurations:
            _annotate(node, proto, "device_configurations")
        if given:
            _note_attribute_docs(node, given)
        return node

    def attribute(self, proto: AttributeProto) -> object:
        kind = proto.type or _implied_type(proto)
        if proto.ref_attr_name:
            return RefAttr(proto.ref_attr_name, AttributeType(kind))
        if not kind:
            raise GraphError("invalid-model", f"the attribute {proto.name!r} has no type")
        field, element = FIELDS[kind]
        held = getattr(proto, field)
        if element == kind:
            return held if kind <= AttributeType.INT else self._element(element, held)
        if not held:
            return EmptyList(AttributeType(kind))
        return (
            held[:] if element <= AttributeType.INT else [self._element(element, x) for x in held]
        )

    def _element(self, kind: AttributeType, held: Any) -> object:
        if kind is AttributeType.STRING:
            return text_of(held)
        if kind is AttributeType.TENSOR:
            return self.tensor(held)
        if kind is AttributeType.GRAPH:
            return self.graph(held)
        if kind is AttributeType.SPARSE_TENSOR:
            return self.sparse_tensor(held)
        return read_type(held) or TensorType(None, None)

    def tensor(self, proto: TensorProto) -> StoredTensor:
        tensor = StoredTensor(proto)
        if not tensor.available:
            entries = {entry.key: entry.value for entry in proto.external_data}
            tensor.region = self.locate(tensor, entries)
            tensor.available = tensor.region is not None
        return tensor

    def locate(self, tensor: StoredTensor, entries: dict[str, str]) -> Region | None:
        file = self._folder.find(entries.get("location", "")) if self._folder else None
        if file is None:
            return None
        name = tensor.proto.name
        numbers = entries.get("offset", "0"), entries.get("length", str(tensor.nbytes))
        if not all(text.isascii() and text.isdigit() and len(text) < 20 for text in numbers):
            message = f"the tensor {name!r} has the offset and length {numbers}"
            raise ModelFileError("bad-external-data", message)
        offset = int(numbers[0])
        length = int(numbers[1]) or tensor.nbytes
        if offset + length > file.size:
            raise ModelFileError(
                "bad-external-data",
                f"{entries['location']} is truncated, or is not this model's data: it has "
                f"{file.size} bytes, and the tensor {name!r} ends at {offset + length}",
                fix="download or copy it again; in a Git repository, run `git lfs pull`",
            )
        return Region(file, offset, length)

    def sparse_tensor(self, proto: onnx.SparseTensorProto) -> SparseTensor:
        return SparseTensor(self.tensor(proto.values), self.tensor(proto.indices), proto.dims[:])

    def _describe(self, value: Value, info: onnx.ValueInfoProto) -> None:
        if info.doc_string or info.metadata_props:
            _annotate(value, info)
        if value._const_value is not None:
            value.notes["described"] = True
            return
        spelled = info.type.SerializeToString()
        if not spelled:
            return
        if (known := self._types.get(spelled)) is None:
            value.type = read_type(info.type)
            ours = write_type(value.type).SerializeToString()
            # Denotations and odd spellings of sizes come back for as long as the type is the same.
            odd = None if ours == spelled else (ours, spelled)
            known = _KnownType(value.dtype, value.shape, value._container, odd)
            self._types[spelled] = known
        value.dtype, value.shape, value._container, odd = known
        if odd:
            value.notes["type_spelling"] = odd


def _by_name(values: list[Value]) -> dict[str, Value]:
    named = [value for value in values if value.name]
    found = {value.name or "": value for value in named}
    if len(found) != len(named):
        twice = next(value.name for value in named if found[value.name or ""] is not value)
        raise GraphError("invalid-model", f"the value {twice!r} is defined twice")
    return found


def _require_repeats_equal(functions: Iterable[onnx.FunctionProto]) -> None:
    first: dict[tuple[str, str, str], onnx.FunctionProto] = {}
    for proto in functions:
        if first.setdefault((_domain(proto.domain), proto.name, proto.overload), proto) != proto:
            raise GraphError("invalid-model", f"the function {proto.name!r} is defined twice")


def _implied_type(proto: AttributeProto) -> int:
    """The first IR version wrote no attribute types."""
    present = {field.name for field, _ in proto.ListFields()}
    return next((kind for kind, (field, _) in FIELDS.items() if field in present), 0)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in proto.opset_import}


def _annotate(target: Annotated, proto: AnnotatedProto, *carried: str) -> None:
    if proto.doc_string:
        target.doc_string = proto.doc_string
    if proto.metadata_props:
        target.metadata_props.update((entry.key, entry.value) for entry in proto.metadata_props)
    if fields := {name: held[:] for name in carried if (held := getattr(proto, name))}:
        target.notes["carried"] = type(proto)(**fields).SerializeToString()


def _note_attribute_docs(target: Annotated, attributes: Iterable[AttributeProto]) -> None:
    for attribute in attributes:
        if attribute.doc_string:
            target.notes.setdefault("attribute_docs", {})[attribute.name] = attribute.doc_string
