"""Opsets and their operators. Calling an operator hands it to the active back end."""

from __future__ import annotations

import numbers
import sys
from typing import Any, ClassVar

import numpy as np
import onnx

from onnxsmith import ir
from onnxsmith.diagnostics import BuildError
from onnxsmith.ir import AttributeType
from onnxsmith.ir.backend import active_backend
from onnxsmith.ops import direct_calls
from onnxsmith.ops.frames import unpacked_count
from onnxsmith.ops.schemas import NEWEST_OPSET, OpSignature, signature

OTHER_ATTRIBUTES = "**"  # the keyword under which a pattern passes its `**attributes`
_MESSAGES = (onnx.TensorProto, onnx.SparseTensorProto, onnx.GraphProto, onnx.TypeProto)


class Op:
    """An operator of an opset. Without a schema, arguments are inputs and keywords attributes."""

    def __init__(self, opset: Opset, name: str) -> None:
        self.opset = opset
        self.domain = opset.domain
        self.name = name
        self.op_signature = known = signature(opset.domain, name, opset.version)
        self.takes_graphs = known is None or any(
            attribute.type == AttributeType.GRAPH for attribute in known.attributes.values()
        )
        self._open_ended = known is None or not all(output.required for output in known.outputs)
        if known is not None:
            self.__doc__ = known.schema.doc

    @property
    def op_schema(self) -> onnx.defs.OpSchema | None:
        return None if self.op_signature is None else self.op_signature.schema

    def __call__(self, /, *args: object, _outputs: int | None = None, **keywords: object) -> Any:
        """One value, or a tuple of several.

        Where their number can vary, it is `_outputs`, or that of the names they are unpacked into.
        """
        inputs, attributes = self._bind(args, keywords)
        unpacked = unpacked_count(sys._getframe(1)) if self._open_ended and not _outputs else None
        if (backend := active_backend.get()) is None:
            outputs = direct_calls.handler(self, inputs, attributes, _outputs or unpacked)
        else:
            outputs = backend.call(self, inputs, attributes, _outputs or unpacked)
        return outputs[0] if len(outputs) == 1 and not unpacked else tuple(outputs)

    def _bind(
        self, args: tuple[object, ...], keywords: dict[str, object]
    ) -> tuple[list[object], dict[str, object]]:
        known = self.op_signature
        inputs = list(args)
        attributes = {}
        for name, value in keywords.items():
            if name == OTHER_ATTRIBUTES:
                attributes[name] = value
            elif known is not None and name not in known.attributes:
                self._bind_input(known, inputs, name, value)
            elif value is not None:
                kind = known.attributes[name].type if known else AttributeType.UNDEFINED
                attributes[name] = _attribute(value, kind)
        while inputs and inputs[-1] is None:
            inputs.pop()
        return inputs, attributes

    def _bind_input(
        self, known: OpSignature, inputs: list[object], name: str, value: object
    ) -> None:
        names = [parameter.name for parameter in known.inputs]
        if name not in names:
            choices = ", ".join(sorted(known.attributes)) or "none"
            message = f"{self.name} has no attribute {name!r}; its attributes are: {choices}"
            raise BuildError("bad-operator-call", message)
        position = names.index(name)
        inputs += [None] * (position + 1 - len(inputs))
        if inputs[position] is not None:
            raise BuildError("bad-operator-call", f"{self.name} got its input {name!r} twice")
        inputs[position] = value

    def __repr__(self) -> str:
        return f"{self.opset}.{self.name}"


class Opset:
    """The operators of a domain at a version. There is one object for each such pair."""

    _all: ClassVar[dict[tuple[str, int], Opset]] = {}
    domain: str
    version: int
    functions: dict[str, Any]  # the scripts defined in this opset

    def __new__(cls, domain: str, version: int) -> Opset:
        made = super().__new__(cls)
        made.domain = "" if domain == "ai.onnx" else domain
        made.version = version
        made.functions = {}
        return cls._all.setdefault((made.domain, version), made)

    def add_function(self, function: Any) -> None:
        self.functions[function.name] = function
        if isinstance(vars(self).get(function.name), Op):
            delattr(self, function.name)

    def __getitem__(self, name: str) -> Any:
        """The operator or function of that name, or None."""
        return self.functions.get(name) or (getattr(self, name) if name in self else None)

    def __contains__(self, name: str) -> bool:
        return name in self.functions or signature(self.domain, name, self.version) is not None

    def __getattr__(self, name: str) -> Op:
        if name.startswith("_") or (self.domain in ("", "ai.onnx.ml") and name not in self):
            raise AttributeError(f"{self} has no operator {name!r}", name=name, obj=self)
        if name in self.functions:
            return self.functions[name]
        found = Op(self, name)
        setattr(self, name, found)
        return found

    def __dir__(self) -> list[str]:
        names = {schema.name for schema in onnx.defs.get_all_schemas()}
        return [*super().__dir__(), *self.functions, *filter(self.__contains__, names)]

    def __reduce__(self) -> tuple[type[Opset], tuple[str, int]]:
        return Opset, (self.domain, self.version)

    def __repr__(self) -> str:
        return f"Opset({self.domain!r}, {self.version})"


# Lowerings and rules are written in this spelling; the builder adapts it to the model's opset.
op = Opset("", NEWEST_OPSET)


def _attribute(value: object, kind: AttributeType) -> object:
    """Normalize plain data. Anything else, such as a pattern variable, is left to the back end."""
    if type(value) is int and kind is AttributeType.INT:
        return value
    if isinstance(value, _MESSAGES):
        return ir.from_proto(value)
    if isinstance(value, type) and hasattr(value, "ir_type"):  # as in `to=FLOAT`
        return value.ir_type if kind == AttributeType.TYPE_PROTO else int(value.ir_type.dtype)
    if kind == AttributeType.TENSOR or (isinstance(value, np.ndarray) and not kind):
        plain = isinstance(value, np.ndarray | np.generic | list | tuple | numbers.Real)
        return ir.tensor(value) if plain else value
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        item = AttributeType.FLOAT if kind == AttributeType.FLOATS else AttributeType.UNDEFINED
        items = [_attribute(x, item) for x in value]
        return items or ir.EmptyList(kind or AttributeType.INTS)
    if isinstance(value, int):
        return float(value) if kind == AttributeType.FLOAT else int(value)
    return ir.dims.static(value) if isinstance(value, ir.SymbolicDim) else value
