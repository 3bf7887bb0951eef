"""ONNX's operator schemas, in a form that is quick to consult."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from onnx import IR_VERSION, defs, helper

from onnxsmith.ir import AttributeType, DataType

NEWEST_OPSET: int = defs.onnx_opset_version()
TENSOR_TYPES = {f"tensor({dtype.name.lower()})": dtype for dtype in DataType}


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
    default: object = None


@dataclass(frozen=True, slots=True, eq=False)
class OpSignature:
    domain: str
    name: str
    since_version: int
    inputs: tuple[Parameter, ...]
    attributes: dict[str, AttributeParameter]
    outputs: tuple[Parameter, ...]
    schema: Any = None

    @property
    def params(self) -> list[Parameter | AttributeParameter]:
        return [*self.inputs, *self.attributes.values()]

    @property
    def params_map(self) -> dict[str, Parameter | AttributeParameter]:
        return {parameter.name: parameter for parameter in self.params}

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
    attributes = {key: _attribute(formal) for key, formal in schema.attributes.items()}
    inputs = tuple(map(_parameter, schema.inputs))
    outputs = tuple(map(_parameter, schema.outputs))
    return OpSignature(domain, name, version, inputs, attributes, outputs, schema)


def ir_version_for(opset_imports: Mapping[str, int]) -> int:
    """The oldest IR version that goes with these opsets, so that the most runtimes load a file."""
    needed = [4]  # the first in which an initializer need not be an input
    for domain, version in opset_imports.items():
        if (column := {"": 2, "ai.onnx.ml": 3}.get(domain)) is None:
            needed.append(8)  # the first with functions
        else:
            rows: list[Any] = helper.VERSION_TABLE
            needed.append(next((row[1] for row in rows if row[column] >= version), IR_VERSION))
    return max(needed)


def _attribute(formal: Any) -> AttributeParameter:  # ONNX's stubs leave out its type's number
    proto = formal.default_value
    default = helper.get_attribute_value(proto) if proto.type else None
    if isinstance(default, bytes):
        default = default.decode()
    elif proto.strings:
        default = [text.decode() for text in proto.strings]
    kind = AttributeType(int(formal.type))
    return AttributeParameter(formal.name, kind, formal.required, default)


def _parameter(formal: defs.OpSchema.FormalParameter) -> Parameter:
    return Parameter(
        formal.name,
        formal.type_str if formal.is_homogeneous else None,
        frozenset(TENSOR_TYPES[name] for name in formal.types if name in TENSOR_TYPES),
        required=formal.option == formal.option.Single,
        variadic=formal.option == formal.option.Variadic,
    )
