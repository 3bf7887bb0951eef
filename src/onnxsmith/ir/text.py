"""ONNX's text syntax, both ways."""

from __future__ import annotations

import onnx.parser
import onnx.printer

from onnxsmith.diagnostics import GraphError
from onnxsmith.ir.deserialize import from_proto
from onnxsmith.ir.graph import Function, Graph, Model
from onnxsmith.ir.serialize import to_proto


def parse(text: str) -> Model:
    """A model from ONNX's text syntax."""
    return from_proto(parse_proto(text))


def parse_proto(text: str) -> onnx.ModelProto:
    try:
        return onnx.parser.parse_model(text)
    except onnx.parser.ParseError as error:
        raise GraphError("invalid-model", f"the text is not a model: {error}") from None


def to_text(source: Model | Function | Graph) -> str:
    """ONNX's text syntax, with every weight."""
    return onnx.printer.to_text(to_proto(source))
