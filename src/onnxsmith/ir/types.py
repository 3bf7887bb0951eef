"""The types that a value can have."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from onnxsmith.ir.dims import Dim
from onnxsmith.ir.dtypes import DataType

# None is an unknown size; shape inference replaces it with a symbol of its own.
Shape: TypeAlias = tuple[Dim | None, ...]


@dataclass(frozen=True, slots=True)
class TensorType:
    """The shape has no default: assigning a type without one would silently drop a value's."""

    dtype: DataType | None
    shape: Shape | None

    def __str__(self) -> str:
        name = (self.dtype or DataType.UNDEFINED).short_name()
        if self.shape is None:
            return f"{name}[...]"
        sizes = ("?" if d is None or getattr(d, "anonymous", False) else str(d) for d in self.shape)
        return f"{name}[{', '.join(sizes)}]"


@dataclass(frozen=True, slots=True)
class SparseTensorType:
    dtype: DataType | None = None
    shape: Shape | None = None

    def __str__(self) -> str:
        return f"sparse({TensorType(self.dtype, self.shape)})"


@dataclass(frozen=True, slots=True)
class SequenceType:
    elem_type: Type | None

    def __str__(self) -> str:
        return f"seq({self.elem_type or '?'})"


@dataclass(frozen=True, slots=True)
class OptionalType:
    elem_type: Type | None

    def __str__(self) -> str:
        return f"optional({self.elem_type or '?'})"


@dataclass(frozen=True, slots=True)
class MapType:
    key_type: DataType
    value_type: Type | None

    def __str__(self) -> str:
        return f"map({self.key_type.short_name()}, {self.value_type or '?'})"


@dataclass(frozen=True, slots=True)
class OpaqueType:
    domain: str
    name: str

    def __str__(self) -> str:
        return f"opaque({self.domain}, {self.name})"


Type: TypeAlias = TensorType | SparseTensorType | SequenceType | OptionalType | MapType | OpaqueType
