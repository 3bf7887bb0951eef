"""Opsets and their operators. Calling an operator hands it to the active back end."""

from __future__ import annotations

import numbers
from typing import Any, ClassVar

import numpy as np

from onnxsmith import ir
from onnxsmith.diagnostics import BuildError
from onnxsmith.ir import AttributeType
from onnxsmith.ir.backend import active_backend
from onnxsmith.ops.schemas import NEWEST_OPSET, OpSignature, signature

OTHER_ATTRIBUTES = "**"  # the keyword under which a pattern passes its `**attributes`


class Op:
    """An operator of an opset. Without a schema, arguments are inputs and keywords attributes."""

    def __init__(self, opset: Opset, name: str) -> None:
        self.opset, self.name = opset, name
        self.op_signature = signature(opset.domain, name, opset.version)

    @property
    def op_schema(self) -> Any:
        return self.op_signature and self.op_signature.schema

    def __call__(self, *args: Any, _outputs: int | None = None, **keywords: Any) -> Any:
        """One value, or a tuple of several. `_outputs` says how many, where that can vary."""
        inputs, attributes = self._bind(args, keywords)
        if (backend := active_backend.get()) is None:
            raise BuildError("no-builder", f"{self.name} was called outside every builder")
        outputs = backend.call(self, inputs, attributes, _outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _bind(
        self, args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        inputs, attributes, known = list(args), {}, self.op_signature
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

    def _bind_input(self, known: OpSignature, inputs: list[Any], name: str, value: Any) -> None:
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

    def __new__(cls, domain: str, version: int) -> Opset:
        made = super().__new__(cls)
        made.domain, made.version = domain, version
        return cls._all.setdefault((domain, version), made)

    def __getitem__(self, name: str) -> Op | None:
        return getattr(self, name) if name in self else None

    def __contains__(self, name: str) -> bool:
        return signature(self.domain, name, self.version) is not None

    def __getattr__(self, name: str) -> Op:
        if name.startswith("_") or (self.domain in ("", "ai.onnx.ml") and name not in self):
            raise AttributeError(f"{self} has no operator {name!r}")
        setattr(self, name, found := Op(self, name))
        return found

    def __repr__(self) -> str:
        return f"Opset({self.domain!r}, {self.version})"


# Lowerings and rules are written in this spelling; the builder adapts it to the model's opset.
op = Opset("", NEWEST_OPSET)


def _attribute(value: Any, kind: AttributeType) -> Any:
    """Normalize plain data. Anything else, such as a pattern variable, is the back end's affair."""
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
