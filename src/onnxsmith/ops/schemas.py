"""ONNX's operator schemas, in a form that is quick to consult."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

from onnx import defs

from onnxsmith.ir import AttributeType, DataType

NEWEST_OPSET: int = defs.onnx_opset_version()
_TENSOR_TYPES = {f"tensor({dtype.name.lower()})": dtype for dtype in DataType}


@dataclass(frozen=True, slots=True)
class Parameter:
    """An input or output. Those with one `type_variable` have one type."""

    name: str
    type_variable: str | None
    dtypes: frozenset[DataType]  # the dense tensors that it may be
    required: bool
    variadic: bool


@dataclass(frozen=True, slots=True)
class AttributeParameter:
    name: str
    type: AttributeType
    required: bool


@dataclass(frozen=True, slots=True, eq=False)
class OpSignature:
    name: str
    since_version: int
    inputs: tuple[Parameter, ...]
    attributes: dict[str, AttributeParameter]
    outputs: tuple[Parameter, ...]
    schema: Any = None

    def input(self, position: int) -> Parameter:
        return self.inputs[min(position, len(self.inputs) - 1)]

    def output(self, position: int) -> Parameter:
        return self.outputs[min(position, len(self.outputs) - 1)]


@cache
def signature(domain: str, name: str, version: int) -> OpSignature | None:
    """The operator as opset `version` defines it. Versions that share a schema share the result."""
    try:
        schema = defs.get_schema(name, version, domain)
    except defs.SchemaError:
        return None
    if schema.since_version != version:
        return signature(domain, name, schema.since_version)
    attributes = {
        key: AttributeParameter(key, AttributeType(int(attribute.type)), attribute.required)
        for key, attribute in schema.attributes.items()
    }
    inputs, outputs = (tuple(map(_parameter, side)) for side in (schema.inputs, schema.outputs))
    return OpSignature(name, version, inputs, attributes, outputs, schema)


def _parameter(formal: Any) -> Parameter:
    return Parameter(
        formal.name,
        formal.type_str if formal.is_homogeneous else None,
        frozenset(_TENSOR_TYPES[name] for name in formal.types if name in _TENSOR_TYPES),
        required=formal.option == formal.option.Single,
        variadic=formal.option == formal.option.Variadic,
    )
