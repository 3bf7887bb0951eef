"""The graph IR: models, graphs, nodes, values, types, dims and tensors, and their files."""

from onnxsmith.ir import dims
from onnxsmith.ir.attributes import AttributeType, EmptyList, RefAttr
from onnxsmith.ir.cloning import Cloner, clone
from onnxsmith.ir.deserialize import from_proto
from onnxsmith.ir.dims import Dim, SymbolicDim
from onnxsmith.ir.dtypes import DataType
from onnxsmith.ir.extraction import extract
from onnxsmith.ir.graph import Function, Graph, Model
from onnxsmith.ir.inlining import InlinePass, inline, instantiate
from onnxsmith.ir.loading import load
from onnxsmith.ir.node import Node, Origin, Value, constant
from onnxsmith.ir.passes import Pass, PassResult, takes_model
from onnxsmith.ir.saving import save, staged
from onnxsmith.ir.serialize import attribute_type, to_proto
from onnxsmith.ir.stored import SparseTensor, StoredTensor
from onnxsmith.ir.summary import summarize
from onnxsmith.ir.tensors import ArrayTensor, LazyTensor, Tensor, tensor
from onnxsmith.ir.text import parse, to_text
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
    "Cloner",
    "DataType",
    "Dim",
    "EmptyList",
    "Function",
    "Graph",
    "InlinePass",
    "LazyTensor",
    "MapType",
    "Model",
    "Node",
    "OpaqueType",
    "OptionalType",
    "Origin",
    "Pass",
    "PassResult",
    "RefAttr",
    "SequenceType",
    "Shape",
    "SparseTensor",
    "SparseTensorType",
    "StoredTensor",
    "SymbolicDim",
    "Tensor",
    "TensorType",
    "Type",
    "Value",
    "attribute_type",
    "clone",
    "constant",
    "dims",
    "extract",
    "from_proto",
    "inline",
    "instantiate",
    "load",
    "parse",
    "save",
    "staged",
    "summarize",
    "takes_model",
    "tensor",
    "to_proto",
    "to_text",
]
