"""What edits take, and what they give."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, TypeAlias, runtime_checkable

import onnx

from onnxsmith import diagnostics, ir, ops
from onnxsmith.diagnostics import GraphError, Verification, format_value
from onnxsmith.ir import Model
from onnxsmith.ir.names import name_values
from onnxsmith.optimizer.constants import declare_constants, lift_constants
from onnxsmith.verifier.comparison import AnyPath

_OVERRIDABLE_SINCE = 4  # before this IR version, every weight is listed as an input
_USUAL_OPSET = 17


@runtime_checkable
class _HasModel(Protocol):
    """A `Program`, or the result of an edit."""

    @property
    def model(self) -> Model: ...


@runtime_checkable
class _MakesModel(Protocol):
    """A script or a `ModelBuilder`."""

    def to_model(self) -> Model: ...


Source: TypeAlias = Model | onnx.ModelProto | AnyPath | _HasModel | _MakesModel


@dataclass(frozen=True)
class Edited:
    """A new model, and how it compared with its sources, unless that was turned off."""

    model: Model
    verification: Verification | None


def load_source(source: Source) -> Model:
    """A private copy, whose values have the names that they have in a file."""
    if isinstance(source, str | os.PathLike):
        model = ir.load(source)
    elif isinstance(source, onnx.ModelProto):
        model = ir.from_proto(source)
    elif isinstance(source, Model):
        model = ir.clone(source)
    elif isinstance(source, _MakesModel):
        model = ir.clone(source.to_model())
    elif isinstance(source, _HasModel) and isinstance(source.model, Model):
        model = ir.clone(source.model)
    else:
        raise TypeError(
            f"expected a model, its path, a script or an export: {format_value(source)}"
        )
    if model.ir_version < _OVERRIDABLE_SINCE:
        lift_constants(model)
        declare_constants(model.graph)
    if "" not in model.opset_imports:
        model.opset_imports[""] = _USUAL_OPSET
        model.ir_version = max(model.ir_version, ops.ir_version_for(model.opset_imports))
    name_values(model.graph)
    return model


def deliver(edited: Edited, destination: AnyPath | None, external_data: bool | None) -> Edited:
    if destination is not None:
        with diagnostics.stage("save"):
            ir.save(edited.model, destination, external_data=external_data)
    return edited


def refusal(message: str, fix: str | None = None) -> GraphError:
    return GraphError("cannot-edit", message, fix=fix)


def unknown(name: str, kind: str, known: Iterable[str | None]) -> GraphError:
    names = [each for each in known if each]
    if len(names) <= 10:
        return refusal(f"there is no {kind} {name!r}; there are: {', '.join(names) or 'none'}")
    close = difflib.get_close_matches(name, names, 1)
    guess = f"; did you mean {close[0]!r}?" if close else ""
    return refusal(f"there is no {kind} {name!r}{guess}", "`onnxsmith inspect --values` lists them")
