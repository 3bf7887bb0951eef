"""Models as text: ONNX's own syntax, protobuf's text format, and JSON."""

from __future__ import annotations

import re
import secrets
from pathlib import Path

import numpy as np
import onnx
from google.protobuf import json_format, text_format

from onnxsmith.diagnostics import GraphError
from onnxsmith.ir.graph import Function, Graph, Model
from onnxsmith.ir.io.deserialize import from_proto
from onnxsmith.ir.io.serialize import Writer, to_proto
from onnxsmith.ir.io.stored import SparseTensor, StoredTensor, stored_bytes
from onnxsmith.ir.passes import as_model
from onnxsmith.ir.tensors import Tensor

_MAX_BRACKETS = 100
_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|#.*|=>|([(<{])|([)>}])')
_MARK = secrets.token_hex(8)
_PASSED_AS_STRING = re.compile(
    rf'\bstring((?:\[[\d,]*\])? *(?:\w+|"(?:[^"\\]|\\.)*")? *=? *)\{{"{_MARK} (\w+) ([^"]*)"\}}'
)
_PARSE_ERRORS = (onnx.parser.ParseError, text_format.ParseError, json_format.ParseError)


def parse(text: str) -> Model:
    """A model from ONNX's text syntax."""
    return from_proto(parse_proto(text, "onnxtxt"))


def to_text(source: Model | Function | Graph | onnx.ModelProto) -> str:
    """ONNX's text syntax, with every weight. It has no sparse tensors, and drops most metadata."""
    if isinstance(source, onnx.ModelProto):
        source = as_model(source)
    text = onnx.printer.to_text(_TextWriter().write(source))
    return _PASSED_AS_STRING.sub(r"\2\1{\3}", text) if _MARK in text else text


class _TextWriter(Writer):
    """ONNX's printer leaves out complex and sub-byte elements, so they pass through as a string."""

    def copies(self, source: StoredTensor) -> bool:
        return not source.available

    def payload(self, source: Tensor, proto: onnx.TensorProto, weight: bool) -> None:
        dtype = source.dtype
        if dtype.numpy().kind == "c":
            entries = source.numpy().ravel().view(f"f{dtype.bitwidth // 16}")
        elif dtype.bitwidth == 6:
            entries = source.numpy().ravel().view("u1")
        elif dtype.bitwidth < 8:
            entries = np.concatenate([np.empty(0, "u1"), *stored_bytes(source)])
        else:
            return super().payload(source, proto, weight)
        proto.data_type = onnx.TensorProto.STRING
        spelled = f"{_MARK} {dtype.name.lower()} {','.join(map(str, entries))}"
        proto.string_data.append(spelled.encode())

    def sparse_tensor(
        self, source: SparseTensor, proto: onnx.SparseTensorProto
    ) -> onnx.SparseTensorProto:
        raise GraphError(
            "invalid-model",
            "ONNX's text syntax has no sparse tensors",
            fix="print the model, or save it as .textproto",
        )


def text_format_of(path: Path) -> str | None:
    """The name of the text format that a file's suffix stands for, if any."""
    name = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
    return None if name == "protobuf" else name


def parse_proto(text: str, form: str) -> onnx.ModelProto:
    depth = 0
    for match in _BRACKETS.finditer(text):  # the parsers recurse
        depth += {1: 1, 2: -1, None: 0}[match.lastindex]
        if depth > _MAX_BRACKETS:
            raise GraphError("limit-exceeded", f"brackets are nested over {_MAX_BRACKETS} deep")
    try:
        if form == "onnxtxt":
            return onnx.parser.parse_model(text)
        return onnx.serialization.registry.get(form).deserialize_proto(text, onnx.ModelProto())
    except (*_PARSE_ERRORS, ValueError, IndexError, RuntimeError) as error:
        reason = error.args[0] if error.args else ""
        reason = reason.decode(errors="replace") if isinstance(reason, bytes) else str(error)
        raise GraphError("invalid-model", f"the text is not a model: {reason[:600]}") from None


def format_model(model: Model, form: str) -> bytes:
    if form == "onnxtxt":
        return to_text(model).encode()
    return onnx.serialization.registry.get(form).serialize_proto(to_proto(model))
