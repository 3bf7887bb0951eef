"""Python source for a model's names, types and data. Text from the model only ever becomes a
string literal or a name of letters, digits and underscores."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Iterable

import numpy as np

from onnxsmith import ir
from onnxsmith.diagnostics import ScriptError
from onnxsmith.ir import DataType
from onnxsmith.ir.names import Numbering

_WIDTH = 100
_RESERVED = """main weights np sys ir onnxsmith script graph Opset Op Path Optional Sequence
    complex float int object str tuple"""


class Identifiers:
    """Python names, of which no two are alike and none hides something that the script uses."""

    def __init__(self) -> None:
        self._numbering = Numbering([*keyword.kwlist, *_RESERVED.split(), *DataType.__members__])

    def fresh(self, label: str | None, otherwise: str = "value") -> str:
        stem = re.sub(r"[^0-9A-Za-z]+", "_", label or "")[-48:].strip("_") or otherwise
        return self._numbering.fresh(f"v{stem}" if stem[0].isdigit() else stem)


def is_plain_name(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z][0-9A-Za-z_]*", name)) and not keyword.iskeyword(name)


def call(head: str, arguments: Iterable[str], indent: int = 0, tail: str = "") -> str:
    """`head(arguments)tail`, on several lines if one is too short."""
    items = list(arguments)
    line = f"{head}({', '.join(items)}){tail}"
    if indent + len(line) <= _WIDTH:
        return line
    margin = "\n" + " " * indent
    return head + "(" + "".join(f"{margin}    {item}," for item in items) + f"{margin}){tail}"


def plain(data: object, single: bool = False) -> str:
    """Numbers, strings and lists of them. With `single`, floats need only survive as float32."""
    if isinstance(data, list):
        return f"[{', '.join(plain(item, single) for item in data)}]"
    if isinstance(data, complex):
        return f"complex({plain(data.real)}, {plain(data.imag)})"
    if isinstance(data, float):
        if not math.isfinite(data):
            return f'float("{data}")'
        short = float(str(np.float32(data))) if single else data
        return repr(short if not single or np.float32(short) == np.float32(data) else data)
    if not isinstance(data, int | str | bytes | dict | None):
        raise unsupported(f"a {type(data).__name__} where plain data is needed")
    text = repr(data)
    simple = isinstance(data, str) and text[0] == "'" and '"' not in data and "'" not in data
    return f'"{text[1:-1]}"' if simple else text


def elements(held: ir.Tensor) -> str:
    array = held.numpy()
    if array.dtype.kind == "V" or array.dtype.type.__module__ != "numpy":
        array = array.astype(np.int64 if held.dtype.is_integer() else np.float64)
    return plain(array.tolist(), single=held.dtype.bitwidth <= 32)


def array(held: ir.Tensor) -> str:
    dtype = held.dtype.numpy()
    if held.dtype == DataType.STRING:
        name = "object"
    elif dtype.type.__module__ == "numpy":
        name = f"np.{dtype.name}"
    else:
        name = f"ir.DataType.{held.dtype.name}.numpy()"
    return f"np.array({elements(held)}, {name})" if held.size else f"np.empty({held.shape}, {name})"


def annotation(kind: ir.Type | None) -> str | None:
    if isinstance(kind, ir.TensorType):
        if not kind.dtype:
            return None
        if kind.shape is None:
            return f"{kind.dtype.name}[...]"
        return kind.dtype.name + (plain([*map(_size, kind.shape)]) if kind.shape else "")
    if isinstance(kind, ir.SequenceType | ir.OptionalType) and _is_annotation(kind):
        return f"{type(kind).__name__.removesuffix('Type')}[{annotation(kind.elem_type)}]"
    return None if kind is None else type_object(kind)


def _size(size: ir.Dim | None) -> int | str | None:
    if isinstance(size, ir.SymbolicDim):
        return None if size.anonymous else str(size)
    return size


def type_object(kind: ir.Type | None) -> str:
    if isinstance(kind, ir.TensorType) and kind.dtype:
        return f"{annotation(kind)}.ir_type"
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return f"ir.{type(kind).__name__}({type_object(kind.elem_type)})"
    if isinstance(kind, ir.MapType):
        return f"ir.MapType({kind.key_type.name}.dtype, {type_object(kind.value_type)})"
    if kind is None:
        return "None"
    raise unsupported(f"the type {kind}")


def _is_annotation(kind: ir.Type | None) -> bool:
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return _is_annotation(kind.elem_type)
    return isinstance(kind, ir.TensorType) and bool(kind.dtype)


def unsupported(what: str) -> ScriptError:
    return ScriptError("cannot-decompile", f"a script cannot express {what}")
