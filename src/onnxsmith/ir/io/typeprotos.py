"""Types to and from `TypeProto`."""

from __future__ import annotations

from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorShapeProto,
    TypeProto,
    ValueInfoProto,
)

from onnxsmith.ir import dims
from onnxsmith.ir.io.stored import element_type
from onnxsmith.ir.types import (
    MapType,
    OpaqueType,
    OptionalType,
    SequenceType,
    SparseTensorType,
    TensorType,
    Type,
)

# The messages that have a doc string and metadata.
AnnotatedProto = ModelProto | GraphProto | FunctionProto | NodeProto | ValueInfoProto
# Converters write these for any unknown size, so two of them need not be equal.
_NOT_NAMES = frozenset({"", "?", "*", "-1", "None"})


def read_type(proto: TypeProto) -> Type | None:
    kind = proto.WhichOneof("value")
    if kind is None:
        return None
    inner = getattr(proto, kind)
    if kind == "sequence_type":
        return SequenceType(read_type(inner.elem_type))
    if kind == "optional_type":
        return OptionalType(read_type(inner.elem_type))
    if kind == "map_type":
        return MapType(element_type(inner.key_type), read_type(inner.value_type))
    if kind == "opaque_type":
        return OpaqueType(inner.domain, inner.name)
    shape = tuple(map(_read_dim, inner.shape.dim)) if inner.HasField("shape") else None
    dtype = element_type(inner.elem_type) or None
    return TensorType(dtype, shape) if kind == "tensor_type" else SparseTensorType(dtype, shape)


def write_type(source: Type | None) -> TypeProto:
    if isinstance(source, TensorType | SparseTensorType):
        proto = TypeProto()
        inner = proto.tensor_type if isinstance(source, TensorType) else proto.sparse_tensor_type
        inner.elem_type = source.dtype or 0
        if source.shape is not None:
            inner.shape.SetInParent()
            for dim in source.shape:
                written = inner.shape.dim.add()
                if isinstance(dim, dims.SymbolicDim):
                    if not dim.anonymous:
                        written.dim_param = str(dim)
                elif dim is not None:
                    written.dim_value = dim
        return proto
    if isinstance(source, SequenceType):
        return TypeProto(sequence_type={"elem_type": _inner(source.elem_type)})
    if isinstance(source, OptionalType):
        return TypeProto(optional_type={"elem_type": _inner(source.elem_type)})
    if isinstance(source, MapType):
        return TypeProto(
            map_type={"key_type": source.key_type, "value_type": _inner(source.value_type)}
        )
    if isinstance(source, OpaqueType):
        return TypeProto(opaque_type={"domain": source.domain, "name": source.name})
    return TypeProto()


def _inner(source: Type | None) -> TypeProto | None:
    return None if source is None else write_type(source)


def _read_dim(dim: TensorShapeProto.Dimension) -> dims.Dim | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param in _NOT_NAMES else dims.symbol(dim.dim_param)
