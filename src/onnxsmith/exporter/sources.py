"""Finding the model that a command line names."""

from __future__ import annotations

import ast
import importlib
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnxsmith.diagnostics import shorten
from onnxsmith.exporter.inputs.signature import TorchModel, bad_call, parameters_of
from onnxsmith.exporter.tensors import TORCH_TYPES, from_numpy
from onnxsmith.exporter.torch_internals import script_parts, torch

_DTYPES = {onnx.short_name(): dtype for onnx, dtype in TORCH_TYPES.items()}


def load_source(
    source: str, example: Mapping[str, str] | None = None
) -> tuple[TorchModel | torch.export.ExportedProgram, object, dict[str, Any]]:
    """The model, example and export options from a `.pt2`, a TorchScript file or `module:factory`.

    The factory returns the model and its example, a tuple or a dict of keyword arguments, and may
    add a dict of options for `export`. A TorchScript file holds no example, so `example` describes
    each argument. After a colon, its name may go on to a submodule or a method.
    """
    place, _, name = source.rpartition(":")
    file, part = (source, "") if Path(source).is_file() else (place, name)
    if Path(file).is_file() and not file.endswith((".py", ".pt2")):
        script = _load_script(file, part)
        return script, (), {"kwargs": _script_arguments(script, example or {})}
    if example:
        raise bad_call("--example is only for a TorchScript file")
    if not source.endswith(".pt2") and not (place and name.isidentifier()):
        raise bad_call(f"{source!r} is not module:factory, a .pt2 file or a TorchScript file")
    try:
        if source.endswith(".pt2"):
            with open(source, "rb") as stream:
                return torch.export.load(stream), (), {}
        made = _factory(place, name)()
    except Exception as error:
        raise bad_call(
            shorten(f"{source} cannot be loaded: {type(error).__name__}: {error}", 300)
        ) from error
    if not isinstance(made, tuple) or len(made) not in (2, 3):
        raise bad_call(f"{source} must return (model, example) or (model, example, options)")
    model, call, options = made[0], made[1], made[2] if len(made) == 3 else {}
    if isinstance(call, Mapping):
        return model, (), {"kwargs": call, **options}
    return model, call, dict(options)


def _factory(place: str, name: str) -> Callable[[], object]:
    is_file = place.endswith(".py")
    folder = Path(place).parent.resolve() if is_file else Path.cwd()
    sys.path.insert(0, str(folder))  # as python does
    return getattr(importlib.import_module(Path(place).stem if is_file else place), name)


def _load_script(file: str, part: str) -> TorchModel:
    try:
        with warnings.catch_warnings(action="ignore"):  # that TorchScript is deprecated
            script = torch.jit.load(file, map_location="cpu")
    except (RuntimeError, ValueError) as error:
        raise bad_call(
            shorten(f"{file} cannot be loaded as TorchScript: {error}", 300),
            "for a file from torch.save, give a factory that builds the model, as file.py:factory",
        ) from error
    found: object = script
    for name in part.split(".") if part else ():
        found = getattr(found, name, None)
    function = getattr(found, "forward", found)
    if not isinstance(function, torch.ScriptMethod):
        raise bad_call(
            f"{file} has no method or callable submodule {part or 'forward'!r}",
            f"after the file's name and a colon, give one of {', '.join(script_parts(script))}",
        )
    return found if isinstance(found, torch.jit.ScriptModule) else function


def _script_arguments(script: TorchModel, example: Mapping[str, str]) -> dict[str, object]:
    parameters = parameters_of(script).parameters
    needed = {name for name, each in parameters.items() if each.default is each.empty}
    if not needed <= example.keys() <= parameters.keys():
        listed = ", ".join(f"{name}: {each.annotation}" for name, each in parameters.items())
        raise bad_call(
            f"a TorchScript file needs an example of its arguments, which are ({listed})",
            "give each as --example 'NAME=f32[1,3,224,224]', NAME=FILE.npy or NAME=16000",
        )
    generator = torch.Generator().manual_seed(0)
    return {name: _argument(example[name], generator) for name in parameters if name in example}


def _argument(text: str, generator: torch.Generator) -> object:
    """An .npy file, or a Python literal in which `f32[2,3]` stands for a random tensor."""

    def evaluate(node: ast.expr) -> object:
        match node:
            case ast.Subscript(value=ast.Name(id=name), slice=sizes):
                shape = ast.literal_eval(sizes)
                shape = shape if isinstance(shape, tuple) else (shape,)
                if (dtype := _DTYPES[name]).is_floating_point or dtype.is_complex:
                    return torch.randn(shape, generator=generator).to(dtype)
                return torch.randint(2, shape, generator=generator).to(dtype)  # valid as indices
            case ast.List(elts=items):
                return list(map(evaluate, items))
            case ast.Tuple(elts=items):
                return tuple(map(evaluate, items))
            case ast.Dict(keys=keys, values=items):
                return {ast.literal_eval(k): evaluate(x) for k, x in zip(keys, items) if k}
            case ast.Name(id=word):
                return word
        return ast.literal_eval(node)

    try:
        if text.endswith(".npy"):
            return from_numpy(np.load(text))
        return evaluate(ast.parse(text, mode="eval").body)
    except (OSError, SyntaxError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise bad_call(
            shorten(f"the example {text!r} cannot be read: {type(error).__name__}: {error}", 300),
            f"give a literal, an .npy file, or TYPE[SIZES] with one of {', '.join(_DTYPES)}",
        ) from error
