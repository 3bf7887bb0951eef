"""Tensor types for annotations: `FLOAT` is a scalar, `FLOAT["n", 3]` a matrix, `FLOAT[...]` any."""

from __future__ import annotations

import collections.abc
import types
import typing
from types import EllipsisType
from typing import Any, ClassVar, TypeGuard

import onnx

from onnxsmith import ir
from onnxsmith.diagnostics import ScriptError
from onnxsmith.ir import DataType, dims

_Size = int | str | None


class _Annotation(type):
    """The types are classes, so that `Optional`, `Sequence`, `|` and `TypeVar` take them."""

    def __getitem__(cls, sizes: _Size | tuple[_Size, ...] | EllipsisType) -> type[TensorType]:
        assert issubclass(cls, TensorType)
        shape = None
        if sizes is not ...:
            shape = sizes if isinstance(sizes, tuple) else (sizes,)
        for size in shape or ():
            if not isinstance(size, str | int | None) or (isinstance(size, int) and size < 0):
                message = f"a size is a number from 0 up, a name or None, and not {size!r}"
                raise ScriptError("bad-signature", message)
        name = cls.dtype.name
        text = "..." if shape is None else ", ".join(map(repr, shape)) or "()"
        return _make(f"{name}[{text}]", cls.dtype, shape, base=TENSOR_TYPES[name])

    def __repr__(cls) -> str:
        return cls.__name__


class TensorType(metaclass=_Annotation):
    dtype: ClassVar[DataType]
    shape: ClassVar[tuple[_Size, ...] | None]
    ir_type: ClassVar[ir.TensorType]

    @classmethod
    def to_type_proto(cls) -> onnx.TypeProto:
        return ir.to_proto(cls.ir_type)

    @classmethod
    def to_string(cls) -> str:
        return f"tensor({cls.dtype.name.lower()})"


def _make(
    name: str, dtype: DataType, shape: tuple[_Size, ...] | None, base: type = TensorType
) -> type[TensorType]:
    if name not in _made:
        sizes = None
        if shape is not None:
            sizes = tuple(dims.symbol(x) if isinstance(x, str) else x for x in shape)
        fields = {"dtype": dtype, "shape": shape, "ir_type": ir.TensorType(dtype, sizes)}
        _made[name] = _Annotation(name, (base,), fields)
    return _made[name]


_made: dict[str, Any] = {}
TENSOR_TYPES = {dtype.name: _make(dtype.name, dtype, ()) for dtype in DataType if dtype}


def is_tensor_type(annotation: object) -> TypeGuard[type[TensorType]]:
    return isinstance(annotation, _Annotation) and annotation is not TensorType


def alternatives(annotation: object) -> list[object]:
    """The members of a union, or what a type variable can stand for."""
    if isinstance(annotation, typing.TypeVar):
        choices = annotation.__constraints__ or (annotation.__bound__ or Any,)
    elif typing.get_origin(annotation) in (typing.Union, types.UnionType):
        choices = typing.get_args(annotation)
    else:
        return [annotation]
    return [each for choice in choices for each in alternatives(choice)]


def item_annotation(annotation: object) -> object:
    """What a sequence holds, or None if the annotation is no sequence."""
    if typing.get_origin(annotation) not in (list, tuple, collections.abc.Sequence):
        return None
    return next(iter(typing.get_args(annotation)), Any)


def ir_type(annotation: object) -> ir.Type | None:
    """The one type that an annotation stands for, or None if it leaves a choice."""
    if isinstance(annotation, onnx.TypeProto):
        return ir.from_proto(annotation)
    if isinstance(annotation, ir.Type):
        return annotation
    if isinstance(annotation, DataType):
        return ir.TensorType(annotation, None)
    choices = alternatives(annotation)
    present = [choice for choice in choices if choice is not type(None)]
    if len(present) != 1:
        return None
    (only,) = present
    found: ir.Type | None = only.ir_type if is_tensor_type(only) else None
    if (item := item_annotation(only)) and (item_type := ir_type(item)):
        found = ir.SequenceType(item_type)
    return ir.OptionalType(found) if found and len(choices) > 1 else found


def conflict(declared: ir.Type | None, found: ir.Type | None) -> bool:
    """Whether no value can have both types."""
    if declared is None or found is None:
        return False
    if isinstance(declared, ir.OptionalType) and not isinstance(found, ir.OptionalType):
        return conflict(declared.elem_type, found)
    if type(declared) is not type(found):
        return True
    if isinstance(declared, ir.SequenceType | ir.OptionalType):
        return conflict(declared.elem_type, found.elem_type)  # type: ignore[union-attr]
    if not isinstance(declared, ir.TensorType) or not isinstance(found, ir.TensorType):
        return False
    if declared.dtype and found.dtype and declared.dtype != found.dtype:
        return True
    if declared.shape is None or found.shape is None:
        return False
    sizes = zip(declared.shape, found.shape)
    return len(declared.shape) != len(found.shape) or any(dims.equal(*x) is False for x in sizes)
