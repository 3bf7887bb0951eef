"""A script as a whole model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx

from onnxsmith import ir
from onnxsmith.diagnostics import ScriptError
from onnxsmith.language import types
from onnxsmith.language.builder import DEFAULT_OPSET, ModelBuilder
from onnxsmith.language.calls import run_inline
from onnxsmith.language.definition import ScriptDefinition
from onnxsmith.language.errors import locate
from onnxsmith.language.references import mentioned
from onnxsmith.ops import Op, Opset

_Item = TypeVar("_Item")


def build_model(
    function: ScriptDefinition,
    *,
    io_types: object = None,
    input_types: Sequence[object] | None = None,
    output_types: Sequence[object] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    value_infos: Mapping[str, object] | None = None,
    opset_version: int | None = None,
    opset_imports: Sequence[onnx.OperatorSetIdProto] = (),
    **fields: Any,
) -> ir.Model:
    signature = function.signature
    if required := [x.name for x in signature.attributes if x.required]:
        message = f"{function.name} cannot be a model: its attribute {required[0]!r} has no default"
        raise ScriptError("bad-signature", message, location=function.location)
    for kind in filter(None, (io_types, *_listed(input_types), *_listed(output_types))):
        if types.ir_type(kind) is None:
            message = f"{kind!r:.60} is not an ONNX type, such as FLOAT[...]"
            raise ScriptError("bad-signature", message, location=function.location)
    imports = {each.domain: each.version for each in opset_imports}
    version = opset_version or imports.pop("", None) or opset_of(function)
    inputs = [x for x in signature.inputs if not x.variadic]
    try:
        with ModelBuilder(version, function.name) as builder:
            builder.builder.opset_imports.update(imports | {"": version})
            given = {}
            declared = _given_or(
                input_types, [io_types or x.annotation for x in inputs], "input_types"
            )
            names = _given_or(input_names, [x.name for x in inputs], "input_names")
            for parameter, kind, name in zip(inputs, declared, names):
                default = parameter.default
                is_tensor = isinstance(default, np.ndarray | np.generic | ir.Value)
                given[parameter.name] = builder.input(
                    name, kind, default=default if is_tensor else None
                )
            result = run_inline(function, builder, function.bind_by_name(given))
            tensors, own_names = function.named_outputs(result, taken=names)
            annotated = _given_or(signature.outputs, [None] * len(tensors), "the return annotation")
            declared = _given_or(output_types, [io_types or x for x in annotated], "output_types")
            for each in zip(tensors, _given_or(output_names, own_names, "output_names"), declared):
                builder.output(*each)
        builder.graph.doc_string = function.__doc__ or ""
        values = {value.name: value for node in builder.graph for value in node.outputs}
        for name, kind in (value_infos or {}).items():
            if name in values:
                values[name].type = types.ir_type(kind)
        return builder.to_model(**fields)
    except ScriptError as error:
        locate(error, function.location)
        raise


def _listed(kinds: object) -> Sequence[object]:
    if not isinstance(kinds, Sequence | None):
        message = f"input_types and output_types take a list of types, not {kinds!r:.60}"
        raise ScriptError("bad-signature", message, fix="use io_types to give all one type")
    return kinds or ()


def _given_or(given: Sequence[_Item] | None, otherwise: Sequence[_Item], what: str) -> list[_Item]:
    if given is not None and len(given) != len(otherwise):
        message = f"{what} has {len(given)} entries, and {len(otherwise)} are needed"
        raise ScriptError("bad-signature", message)
    return list(otherwise if given is None else given)


def opset_of(function: ScriptDefinition) -> int:
    """The newest standard opset that the function, or one that it calls, mentions."""
    if function.default_opset is not None:
        return function.default_opset.version
    versions = [0]
    for found in mentioned(function):
        opset = found.default_opset if isinstance(found, ScriptDefinition) else found
        opset = opset.opset if isinstance(opset, Op) else opset
        if isinstance(opset, Opset) and not opset.domain:
            versions.append(opset.version)
    return max(versions) or DEFAULT_OPSET
