"""Which parameters of a function are tensors and which attributes, as its annotations say."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from onnxsmith import ir
from onnxsmith.ir import AttributeType, DataType
from onnxsmith.language import types
from onnxsmith.ops import Opset, OpSignature, schemas

_KINDS = {str: "STRING", float: "FLOAT", int: "INT", bool: "INT"}


@dataclass(frozen=True)
class Parameter:
    name: str
    annotation: object
    default: object
    variadic: bool
    attribute: AttributeType | None
    type: ir.Type | None

    @property
    def required(self) -> bool:
        return self.default is inspect.Parameter.empty and not self.variadic

    @property
    def dtype(self) -> DataType | None:
        held = self.type.elem_type if isinstance(self.type, ir.OptionalType) else self.type
        return getattr(held, "dtype", None)

    @property
    def is_boolean(self) -> bool:
        annotation = types.alternatives(self.annotation)[0]
        return bool in (annotation, types.item_annotation(annotation))


class Signature:
    """`names` resolves annotations that are strings.

    A traced function may be any code, whose annotations name what only a type checker imports.
    """

    def __init__(
        self, function: Callable[..., object], names: Mapping[str, object], is_traced: bool
    ) -> None:
        self.python = inspect.signature(function)
        known = getattr(inspect.unwrap(function), "__globals__", {})

        def resolved(annotation: object) -> object:
            try:
                return eval(annotation, known, names) if isinstance(annotation, str) else annotation
            except NameError:
                if not is_traced:
                    raise
                return inspect.Parameter.empty

        self.parameters: dict[str, Parameter] = {}
        for name, each in self.python.parameters.items():
            annotation = resolved(each.annotation)
            variadic = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            self.parameters[name] = Parameter(
                name,
                annotation,
                each.default,
                variadic,
                _attribute_type(annotation),
                types.ir_type(annotation),
            )
        self.inputs = [x for x in self.parameters.values() if x.attribute is None]
        self.attributes = [x for x in self.parameters.values() if x.attribute is not None]
        returned = resolved(self.python.return_annotation)
        self.outputs: list[object] | None = [returned]
        if returned is inspect.Signature.empty or ... in typing.get_args(returned):
            self.outputs = None
        elif isinstance(returned, tuple):
            self.outputs = list(returned)
        elif typing.get_origin(returned) is tuple:
            self.outputs = list(typing.get_args(returned))
        self.returns_sequence = self.outputs == [returned] and isinstance(
            types.ir_type(returned), ir.SequenceType
        )

    def output_dtype(self, position: int) -> DataType | None:
        declared = (self.outputs or [])[position : position + 1]
        return getattr(types.ir_type(declared[0]), "dtype", None) if declared else None

    def for_operator(self, name: str, opset: Opset) -> OpSignature:
        inputs = tuple(_formal(x.name, x.annotation, x.required, x.variadic) for x in self.inputs)
        outputs = tuple(
            _formal(f"output{position}", annotation, True, self.outputs is None)
            for position, annotation in enumerate(self.outputs or [object])
        )
        attributes = {
            x.name: schemas.AttributeParameter(x.name, x.attribute, x.required)
            for x in self.attributes
            if x.attribute
        }
        return OpSignature(opset.domain, name, opset.version, inputs, attributes, outputs)


def _attribute_type(annotation: object) -> AttributeType | None:
    choices = [x for x in types.alternatives(annotation) if x is not type(None)]
    items = [types.item_annotation(choice) for choice in choices]
    plain = [each for x, item in zip(choices, items) for each in types.alternatives(item or x)]
    if not plain or not all(type(each) is type and each in _KINDS for each in plain):
        return None
    widest = next(kind for each, kind in _KINDS.items() if each in plain)
    return AttributeType[f"{widest}S" if any(items) else widest]


def _formal(name: str, annotation: object, required: bool, variadic: bool) -> schemas.Parameter:
    choices = [x for x in types.alternatives(annotation) if x is not type(None)]
    dtypes = {x.dtype for x in choices if types.is_tensor_type(x)}
    if not dtypes and not any(map(types.item_annotation, choices)):
        dtypes = set(DataType) - {DataType.UNDEFINED}
    variable = annotation.__name__ if isinstance(annotation, typing.TypeVar) else f"T_{name}"
    return schemas.Parameter(name, variable, frozenset(dtypes), required and not variadic, variadic)
