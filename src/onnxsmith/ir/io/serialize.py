"""IR to protobuf."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from types import UnionType
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto

from onnxsmith._collector import collector_paused
from onnxsmith.diagnostics import GraphError
from onnxsmith.ir.attributes import FIELDS, AttributeType, EmptyList, RefAttr
from onnxsmith.ir.dtypes import DataType
from onnxsmith.ir.graph import Function, Graph, Model
from onnxsmith.ir.io.stored import SparseTensor, StoredTensor, bytes_of, stored_bytes
from onnxsmith.ir.io.typeprotos import AnnotatedProto, write_type
from onnxsmith.ir.limits import check_nesting
from onnxsmith.ir.names import Names, Numbering, defined_values
from onnxsmith.ir.node import Annotated, Node, Value
from onnxsmith.ir.tensors import Tensor, tensor
from onnxsmith.ir.types import Shape, Type

# Before this IR version, every initializer had to be an input too.
_CONSTANT_INITIALIZERS = 4


def to_proto(source: Model | Function | Graph | Tensor | Type) -> Any:
    """The protobuf message for a model, function, graph, tensor or type, with all its weights."""
    return Writer().write(source)


def attribute_type(value: object) -> AttributeType:
    if (kind := _PLAIN_TYPES.get(type(value))) is not None:
        return kind
    if isinstance(value, RefAttr | EmptyList) and (isinstance(value, RefAttr) or not value):
        return value.type
    if isinstance(value, list | tuple):
        kinds = {attribute_type(item) for item in {type(x): x for x in value}.values()}
        if kinds == {AttributeType.INT, AttributeType.FLOAT}:
            return AttributeType.FLOATS
        if len(kinds) <= 1 and (kind := _LISTS.get(kinds.pop() if kinds else AttributeType.INT)):
            return kind
    for classes, kind in _OTHER_TYPES:
        if isinstance(value, classes):
            return kind
    raise GraphError("invalid-model", f"an attribute cannot hold {value!r}")


_PLAIN_TYPES = {int: AttributeType.INT, float: AttributeType.FLOAT, str: AttributeType.STRING}
_OTHER_TYPES: list[tuple[type | UnionType, AttributeType]] = [
    (SparseTensor, AttributeType.SPARSE_TENSOR),
    (Tensor | np.ndarray, AttributeType.TENSOR),
    (Graph, AttributeType.GRAPH),
    (numbers.Integral | np.bool_, AttributeType.INT),
    (numbers.Real, AttributeType.FLOAT),
    (str | bytes, AttributeType.STRING),
    (Type, AttributeType.TYPE_PROTO),
]
_LISTS = {one: AttributeType(kind) for kind, (_, one) in FIELDS.items() if kind != one}


class _Names(Names):
    """Hands each value that no visible graph defines to `adopt`, on its first use."""

    def __init__(self, adopt: Callable[[Value], str]) -> None:
        super().__init__()
        self._adopt = adopt

    def __missing__(self, value: Value) -> str:
        return self._adopt(value)


class Writer:
    def __init__(self) -> None:
        self._names = _Names(self._adopt)
        self._root: onnx.GraphProto | None = None
        self._hoisted: dict[Tensor, str] = {}
        self._types: dict[tuple[DataType | None, Shape | None, Type | None], onnx.TypeProto] = {}
        self._depth = -1
        self._has_constants = False

    def write(self, source: Model | Function | Graph | Tensor | Type) -> Any:
        if isinstance(source, Model):
            return self.model(source)
        if isinstance(source, Function):
            return self.function(source, onnx.FunctionProto())
        if isinstance(source, Graph):
            return self.fragment(source)
        if isinstance(source, SparseTensor):
            return self.sparse_tensor(source, onnx.SparseTensorProto())
        if isinstance(source, Tensor):
            return self.tensor(source, TensorProto())
        if isinstance(source, Type):
            return write_type(source)
        raise TypeError(f"cannot make an ONNX message of {type(source).__name__}")

    def model(self, model: Model) -> onnx.ModelProto:
        proto = onnx.ModelProto(
            producer_name=model.producer_name or None,
            producer_version=model.producer_version or None,
            domain=model.domain or None,
            model_version=model.model_version or None,
        )
        self._begin(proto.graph)
        self._graph(model.graph, proto.graph)
        for function in model.functions.values():
            self.function(function, proto.functions.add())
        proto.ir_version = max(
            model.ir_version, _CONSTANT_INITIALIZERS if self._has_constants else 0
        )
        _write_opsets(model.opset_imports, proto)
        _annotate(model, proto)
        return proto

    def fragment(self, graph: Graph) -> onnx.GraphProto:
        proto = onnx.GraphProto()
        self._begin(proto)
        for value in graph.captured():
            if not _is_constant(value):
                self._names.add(value)
        self._graph(graph, proto)
        return proto

    def function(self, function: Function, proto: onnx.FunctionProto) -> onnx.FunctionProto:
        proto.name = function.name
        proto.domain = function.domain
        if function.overload:
            proto.overload = function.overload
        _write_opsets(function.opset_imports, proto)
        _annotate(function, proto)
        for name, default in function.attributes.items():
            if default is None:
                proto.attribute.append(name)
            else:
                self._begin(None)
                self._attribute(function, name, default, proto.attribute_proto.add())
        self._begin(None)
        self._depth += 1
        graph, names = function.graph, self._names
        nodes = graph.nodes()
        constants = [v for v in (*graph.initializers, *graph.captured()) if _is_constant(v)]
        with collector_paused(), names.scope(graph, defined_values(graph, constants, nodes)):
            proto.input.extend(names[value] for value in graph.inputs)
            for value in constants:
                self._constant_node(value, proto)
            self._nodes(nodes, proto)
            proto.output.extend(names[value] for value in graph.outputs)
            made = (value for node in nodes for value in node.outputs)
            self._value_infos([*graph.inputs, *made], proto)
        self._depth -= 1
        return proto

    def _begin(self, root: onnx.GraphProto | None) -> None:
        self._names = _Names(self._adopt)
        self._root = root
        self._hoisted = {}

    def _graph(self, graph: Graph, proto: onnx.GraphProto) -> None:
        self._depth += 1
        check_nesting(self._depth)
        if self._root is None and not self._depth:  # the default of a function's attribute
            self._root = proto
        names, nodes = self._names, graph.nodes()
        proto.name = graph.name or ("body" if self._depth else "main")
        constants = [v for v in dict.fromkeys(graph.initializers) if _is_constant(v)]
        if self._depth:
            constants = [v for v in constants if v not in names and _only_used_in(graph, v)]
        else:
            constants = list(dict.fromkeys([*constants, *filter(_is_constant, graph.outputs)]))
        defined = defined_values(graph, constants, nodes)
        with collector_paused(), names.scope(graph, defined):
            for value in graph.inputs:
                self._value_info(value, proto.input.add(name=names[value]))
                if value.default is not None:
                    self._initializer(value.default, names[value], proto)
            for value in constants:
                self._constant(value, proto)
            self._nodes(nodes, proto)
            local = set(defined) if self._depth else None
            for value in graph.outputs:
                name = names[value]
                if local is not None and value not in local:  # ONNX has no outer value as output
                    source, name = name, names.fresh(name)
                    proto.node.add(op_type="Identity", input=[source], output=[name])
                self._value_info(value, proto.output.add(name=name))
            described = [value for value in constants if value._notes]
            described += [value for node in nodes for value in node.outputs]
            self._value_infos([v for v in described if graph not in v._output_of], proto)
        _annotate(graph, proto)
        self._depth -= 1

    def _adopt(self, value: Value) -> str:
        held = value.const_value
        if held is None or value._producer is not None or self._root is None:
            reader = next((f" by {node.op_type}" for node, _ in value._uses), "")
            raise GraphError("invalid-model", f"{value} is used{reader}, but nothing defines it")
        if held not in self._hoisted:
            self._hoisted[held] = self._names.add(value)
            self._constant(value, self._root)
        self._names[value] = name = self._hoisted[held]
        return name

    def _constant(self, value: Value, proto: onnx.GraphProto) -> None:
        assert value.const_value is not None
        self._has_constants = True
        if proto is self._root and not self._depth:
            self._hoisted.setdefault(value.const_value, self._names[value])
        self._initializer(value.const_value, self._names[value], proto)

    def _initializer(self, held: Tensor, name: str, proto: onnx.GraphProto) -> None:
        if isinstance(held, SparseTensor):
            self.sparse_tensor(held, proto.sparse_initializer.add()).values.name = name
        else:
            self.tensor(held, proto.initializer.add(), weight=True).name = name

    def _constant_node(self, value: Value, proto: onnx.FunctionProto) -> None:
        name = "sparse_value" if isinstance(value.const_value, SparseTensor) else "value"
        node = proto.node.add(op_type="Constant", output=[self._names[value]])
        self._attribute(value, name, value.const_value, node.attribute.add(), weight=True)

    def _nodes(self, nodes: list[Node], proto: onnx.GraphProto | onnx.FunctionProto) -> None:
        names, add = self._names, proto.node.add
        free = {node.name for node in nodes if node.name}
        numbering = Numbering(free)
        for node in nodes:
            written = add(
                op_type=node.op_type,
                input=[names[value] for value in node.inputs],
                output=[names[value] for value in node.outputs],
            )
            if node.name in free:
                free.remove(node.name)
                written.name = node.name
            elif stem := node.name or (node.origin and _name_from_origin(node)):
                written.name = numbering.fresh(stem)
            if node.domain:
                written.domain = node.domain
            if node.overload:
                written.overload = node.overload
            for name, value in node.attributes.items():
                if value is not None:
                    weight = node.op_type == "Constant"
                    self._attribute(node, name, value, written.attribute.add(), weight)
            if node._notes:
                _annotate(node, written)

    def _attribute(
        self, owner: Annotated, name: str, value: Any, proto: AttributeProto, weight: bool = False
    ) -> None:
        proto.name = name
        proto.type = kind = attribute_type(value)  # type: ignore[assignment]
        if owner._notes and (doc := owner._notes.get("attribute_docs", {}).get(name)):
            proto.doc_string = doc
        if isinstance(value, RefAttr):
            proto.ref_attr_name = value.name
            return
        field, element = FIELDS[kind]
        plain = _PLAIN_FORMS.get(element)
        if element is kind:
            if plain:
                setattr(proto, field, plain(value))
            else:
                self._message(element, value, getattr(proto, field), weight)
        elif plain:
            getattr(proto, field).extend(map(plain, value))
        else:
            for item in value:
                self._message(element, item, getattr(proto, field).add(), weight)

    def _message(self, kind: AttributeType, value: Any, proto: Any, weight: bool) -> None:
        if kind is AttributeType.TENSOR:
            self.tensor(tensor(value), proto, weight)
        elif kind is AttributeType.GRAPH:
            self._graph(value, proto)
        elif kind is AttributeType.SPARSE_TENSOR:
            self.sparse_tensor(value, proto)
        else:
            proto.CopyFrom(write_type(value))

    def tensor(self, source: Tensor, proto: TensorProto, weight: bool = False) -> TensorProto:
        """`weight` is true where runtimes accept external data: initializers and Constant."""
        if isinstance(source, StoredTensor) and self.copies(source):
            proto.CopyFrom(source.proto)
            return proto
        proto.data_type = source.dtype
        proto.dims.extend(source.shape)
        if isinstance(source, StoredTensor):
            stored = source.proto
            labels = TensorProto(
                name=stored.name or None,
                doc_string=stored.doc_string or None,
                metadata_props=stored.metadata_props,
            )
            proto.MergeFrom(labels)
        if source.dtype is DataType.STRING:
            proto.string_data.extend(map(bytes_of, source.numpy().flat))
        else:
            self.payload(source, proto, weight)
        return proto

    def copies(self, source: StoredTensor) -> bool:
        """Whether a tensor is written just as it was read."""
        return source.region is None

    def payload(self, source: Tensor, proto: TensorProto, weight: bool) -> None:
        proto.raw_data = b"".join(block.data for block in stored_bytes(source))

    def sparse_tensor(
        self, source: SparseTensor, proto: onnx.SparseTensorProto
    ) -> onnx.SparseTensorProto:
        self.tensor(source.values, proto.values)
        self.tensor(source.indices, proto.indices)
        proto.dims.extend(source.shape)
        return proto

    def _value_infos(
        self, values: list[Value], proto: onnx.GraphProto | onnx.FunctionProto
    ) -> None:
        names, add = self._names, proto.value_info.add
        for value in values:
            if (value.dtype or value._container or value._notes) and names[value]:
                self._value_info(value, add(name=names[value]))

    def _value_info(self, value: Value, proto: onnx.ValueInfoProto) -> None:
        key = value.dtype, value.shape, value._container
        if (known := self._types.get(key)) is None:
            known = self._types[key] = write_type(value.type)
        if value.dtype or value._container:  # runtimes reject a shape without an element type
            proto.type.CopyFrom(known)
        if value._notes:
            _annotate(value, proto)
            ours, spelled = value._notes.get("type_spelling", (None, None))
            if ours == known.SerializeToString():
                proto.type.ParseFromString(spelled)


_PLAIN_FORMS: dict[AttributeType, Callable[..., int | float | bytes]] = {
    AttributeType.INT: int,
    AttributeType.FLOAT: float,
    AttributeType.STRING: bytes_of,
}


def _is_constant(value: Value) -> bool:
    return value._const_value is not None and value._producer is None


def _only_used_in(graph: Graph, value: Value) -> bool:
    for inner in {*(node.graph for node, _ in value._uses), *value._output_of}:
        while inner is not graph:
            if inner is None or inner.owner is None:
                return False
            inner = inner.owner.graph
    return True


def _name_from_origin(node: Node) -> str | None:
    return node.origin and node.origin.module_path and f"{node.origin.module_path}/{node.op_type}"


def _write_opsets(
    opset_imports: dict[str, int], proto: onnx.ModelProto | onnx.FunctionProto
) -> None:
    for domain, version in opset_imports.items():
        proto.opset_import.add(domain=domain, version=version)


def _annotate(source: Annotated, proto: AnnotatedProto) -> None:
    notes = source._notes or {}
    if notes.get("doc_string"):
        proto.doc_string = notes["doc_string"]
    for key, value in notes.get("metadata_props", {}).items():
        proto.metadata_props.add(key=key, value=value)
    if "carried" in notes:
        proto.MergeFromString(notes["carried"])
