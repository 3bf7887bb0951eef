"""Attribute values.

They are plain Python values: an int, float, str (bytes if it is not UTF-8), `Tensor`, `Graph` or
type, or a list of one of those. The classes here cover what plain values cannot say.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass

from onnxsmith.ir.dtypes import DataType
from onnxsmith.ir.tensors import Tensor, tensor

_CONSTANT_TYPES = {"float": DataType.FLOAT, "int": DataType.INT64, "string": DataType.STRING}


class AttributeType(enum.IntEnum):
    UNDEFINED = 0
    FLOAT = 1
    INT = 2
    STRING = 3
    TENSOR = 4
    GRAPH = 5
    FLOATS = 6
    INTS = 7
    STRINGS = 8
    TENSORS = 9
    GRAPHS = 10
    SPARSE_TENSOR = 11
    SPARSE_TENSORS = 12
    TYPE_PROTO = 13
    TYPE_PROTOS = 14

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True)
class RefAttr:
    """Inside a function: the value that the caller gives the function's attribute `name`."""

    name: str
    type: AttributeType


class EmptyList(list[object]):
    """An empty list that knows its type. A plain empty list is taken for INTS."""

    def __init__(self, type: AttributeType) -> None:
        self.type = type


def constant_attribute(attributes: Mapping[str, object]) -> Tensor | None:
    """What a Constant node with these attributes holds, unless its function's caller says."""
    for name, data in attributes.items():
        if not isinstance(data, RefAttr):
            return tensor(data, attribute_dtype(name))
    return None


def attribute_dtype(name: str) -> DataType | None:
    return _CONSTANT_TYPES.get(name.removeprefix("value_").rstrip("s"))


# For each type, the field of `AttributeProto` that holds it and the type of one element.
FIELDS: dict[int, tuple[str, AttributeType]] = {
    AttributeType[name + suffix]: (field, AttributeType[name])
    for name, one, many in [
        ("FLOAT", "f", "floats"),
        ("INT", "i", "ints"),
        ("STRING", "s", "strings"),
        ("TENSOR", "t", "tensors"),
        ("GRAPH", "g", "graphs"),
        ("SPARSE_TENSOR", "sparse_tensor", "sparse_tensors"),
        ("TYPE_PROTO", "tp", "type_protos"),
    ]
    for suffix, field in [("", one), ("S", many)]
}
