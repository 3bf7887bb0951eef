"""The graph IR: models, graphs, nodes, values, types, dims and tensors, and their files."""

from onnxsmith.ir import dims
from onnxsmith.ir.attributes import AttributeType, EmptyList, RefAttr
from onnxsmith.ir.dims import Dim, SymbolicDim
from onnxsmith.ir.dtypes import DataType
from onnxsmith.ir.graph import Function, Graph, Model
from onnxsmith.ir.node import Node, Origin, Value, constant
from onnxsmith.ir.tensors import ArrayTensor, LazyTensor, Tensor, tensor
from onnxsmith.ir.types import (
    MapType,
    OpaqueType,
    OptionalType,
    SequenceType,
    Shape,
    SparseTensorType,
    TensorType,
    Type,
)

__all__ = [
    "ArrayTensor",
    "AttributeType",
    "DataType",
    "Dim",
    "EmptyList",
    "Function",
    "Graph",
    "LazyTensor",
    "MapType",
    "Model",
    "Node",
    "OpaqueType",
    "OptionalType",
    "Origin",
    "RefAttr",
    "SequenceType",
    "Shape",
    "SparseTensorType",
    "SymbolicDim",
    "Tensor",
    "TensorType",
    "Type",
    "Value",
    "constant",
    "dims",
    "tensor",
]
