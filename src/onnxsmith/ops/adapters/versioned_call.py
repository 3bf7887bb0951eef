"""An operator call on its way from one opset's spelling to another's, and the tables of steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from onnxsmith.ir import DataType, RefAttr, Shape, Value
from onnxsmith.ops.inference.rules import constant_of, elements
from onnxsmith.ops.node_builder import NodeBuilder
from onnxsmith.ops.schemas import signature


class Inexpressible(Exception):
    """The call cannot be spelled in the other opset. The message says what stands in the way."""


@dataclass(slots=True)
class VersionedCall:
    """An operator call, whose arguments are in the spelling of opset `version`.

    Without a builder, a step may only change the arguments. With one, it may add nodes too.
    """

    name: str
    inputs: list[Value | None]
    attributes: dict[str, Any]
    outputs: int
    version: int
    builder: NodeBuilder | None = None

    def get(self, name: str) -> Any:
        """An attribute, or its default."""
        if name not in self.attributes:
            known = signature("", self.name, self.version)
            return known.attributes[name].default if known and name in known.attributes else None
        if isinstance(value := self.attributes[name], RefAttr):
            raise Inexpressible(f"its {name} is an attribute of the function around it")
        return value

    def pop(self, name: str) -> Any:
        value = self.get(name)
        self.attributes.pop(name, None)
        return value

    def input(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def operand(self, position: int) -> Value:
        """An input that the operator requires."""
        if (value := self.input(position)) is None:
            raise Inexpressible(f"its input {position} is missing")
        return value

    def operands(self) -> list[Value]:
        """The inputs of an operator that has no optional ones."""
        return [self.operand(position) for position in range(len(self.inputs))]

    def shape(self, position: int = 0) -> Shape:
        if (shape := self.operand(position).shape) is None:
            raise Inexpressible(f"the rank of its input {position} is unknown")
        return shape

    def set_input(self, position: int, data: object) -> None:
        self.inputs += [None] * (position + 1 - len(self.inputs))
        self.inputs[position] = data if data is None or type(data) is Value else self._value(data)
        while self.inputs and self.inputs[-1] is None:
            self.inputs.pop()

    def _value(self, data: object) -> Value:
        return self.building().literal(data)

    def constant(self, position: int) -> list[Any] | None:
        """The elements of an input that must be constant, or None if it is omitted."""
        if (value := self.input(position)) is None:
            return None
        if (held := constant_of(value)) is not None:
            return held.numpy().reshape(-1).tolist()
        items = () if value.shape == (0,) else elements(value)
        if items is None or not all(isinstance(item, int) for item in items):
            raise Inexpressible(f"its input {position} is not a constant")
        return list(items)

    def rank(self, position: int = 0) -> int:
        return len(self.shape(position))

    def dtype(self, position: int = 0) -> DataType:
        if (dtype := self.operand(position).dtype) is None:
            raise Inexpressible(f"the type of its input {position} is unknown")
        return dtype

    def building(self) -> NodeBuilder:
        if self.builder is None:
            raise Inexpressible("it takes several nodes")
        return self.builder


# A step changes the call and returns None, or builds something equal and returns the results.
Step: TypeAlias = Callable[[VersionedCall], Value | Sequence[Value] | None]
Expansion: TypeAlias = Callable[[VersionedCall], Value | Sequence[Value]]

# Each is keyed by an operator and the opset in which its spelling or meaning changed.
UPGRADES: dict[tuple[str, int], list[Step]] = {}
DOWNGRADES: dict[tuple[str, int], list[Step]] = {}
# These take the newest spelling, and always build.
EXPANSIONS: dict[str, Expansion] = {}


def _registrar(table: dict[tuple[str, int], list[Step]]) -> Callable[..., Callable[[Step], Step]]:
    def register(names: str, version: int) -> Callable[[Step], Step]:
        def decorate(step: Step) -> Step:
            for name in names.split():
                table.setdefault((name, version), []).append(step)
            return step

        return decorate

    return register


upgrade = _registrar(UPGRADES)
downgrade = _registrar(DOWNGRADES)


def expansion(names: str) -> Callable[[Expansion], Expansion]:
    def decorate(step: Expansion) -> Expansion:
        EXPANSIONS.update(dict.fromkeys(names.split(), step))
        return step

    return decorate
