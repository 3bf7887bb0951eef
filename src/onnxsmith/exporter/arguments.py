"""Checking the arguments of `export`, among them those that only torch.onnx has a use for."""

from __future__ import annotations

import io
import itertools
import os
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from onnxsmith.diagnostics import ExportError, Location
from onnxsmith.exporter.capture.python.frames import module_of
from onnxsmith.exporter.capture.signals import Abort
from onnxsmith.exporter.inputs.signature import bad_call
from onnxsmith.exporter.operators.registry import LoweringFunction, OperatorKey, Results
from onnxsmith.exporter.torch_internals import OpOverload, OpOverloadPacket, operator_of

LOWEST_OPSET, DEFAULT_OPSET, HIGHEST_OPSET = 11, 20, 28
NEWEST_RANDOM_OPSET = 21  # in later ones, ONNX Runtime has no kernels for random operators

# The user's own lowerings, by operator.
Translations = dict[OperatorKey, LoweringFunction]

# For each option of torch.onnx.export, whether a value of it changes nothing here.
_HARMLESS: dict[str, Callable[[object], bool]] = {
    **dict.fromkeys(["dynamo", "do_constant_folding", "autograd_inlining"], lambda value: True),
    **dict.fromkeys(["profile", "dump_exported_program", "fallback"], lambda value: not value),
    "operator_export_type": lambda value: getattr(value, "name", None) == "ONNX",
}


def check_torch_options(options: Mapping[str, object]) -> None:
    for name, value in options.items():
        if name not in _HARMLESS:
            raise bad_call(f"export has no option {name!r}")
        if not _HARMLESS[name](value):
            raise bad_call(
                f"{name}={value!r} is an option of torch.onnx that onnxsmith lacks", "leave it out"
            )


def checked_training(mode: object) -> bool | None:
    """What to give `Module.train`, or None to leave the modes as they are."""
    modes = {"EVAL": False, "TRAINING": True, "PRESERVE": None}
    if (name := "EVAL" if mode is None else getattr(mode, "name", "")) not in modes:
        raise bad_call(f"training must be a torch.onnx.TrainingMode, not {mode!r}")
    return modes[name]


def check_opset(version: int) -> None:
    if not isinstance(version, int) or not LOWEST_OPSET <= version <= HIGHEST_OPSET:
        raise bad_call(
            f"opset_version must be from {LOWEST_OPSET} to {HIGHEST_OPSET}, not {version!r}"
        )


def checked_opsets(opsets: Mapping[str, int] | None) -> dict[str, int]:
    if not isinstance(opsets := opsets or {}, Mapping):
        raise bad_call(f"custom_opsets must be a dict of versions by domain, not {opsets!r}")
    for domain, version in opsets.items():
        if domain in ("", "ai.onnx"):
            raise bad_call("custom_opsets names ONNX's own domain", "use opset_version")
        if not isinstance(domain, str) or type(version) is not int or version < 1:
            message = f"custom_opsets has {domain!r}: {version!r} for a domain and its version"
            raise bad_call(message)
    return dict(opsets)


def checked_translations(table: Mapping[Any, object] | None) -> Translations:
    translations: Translations = {}
    for operator, translation in (table or {}).items():
        if getattr(operator, "__module__", None) in ("_operator", "math"):
            continue  # torch.onnx translates arithmetic on sizes, which is algebra here
        operator = operator_of(operator)
        if not isinstance(operator, OpOverload | OpOverloadPacket | str):
            fix = "use a key such as torch.ops.aten.add.Tensor"
            raise bad_call(
                f"custom_translation_table has the key {operator!r}, which is no operator", fix
            )
        from onnxsmith import language  # only now, as few exports need it

        if hasattr(translation, "to_function_proto"):
            translation = partial(language.call_function, translation)
        elif callable(translation):
            traced = language.traced(translation)  # so that == compares tensors
            translation = partial(_translate, operator, traced)
        else:
            raise bad_call(f"the translation of {operator} must be a function, not {translation!r}")
        translations[operator] = translation
    return translations


def _translate(
    operator: OperatorKey, translation: LoweringFunction, /, *args: object, **kwargs: object
) -> Results:
    """Call a user's translation. One that was written for torch.onnx gets an error of its own."""
    try:
        return translation(*args, **kwargs)
    except Exception as error:
        frames = list(traceback.walk_tb(error.__traceback__))
        for (caller, line), (called, _) in itertools.pairwise(frames):
            if module_of(called).partition(".")[0] == "onnxscript":
                refusal = ExportError(
                    "onnxscript-opset",
                    f"the translation of {operator} calls an operator of onnxscript",
                    location=Location(caller.f_code.co_filename, line),
                    fix="import the opset from onnxsmith: from onnxsmith import opset18 as op",
                )
                raise Abort(refusal) from None
        raise


def check_names(**lists: object) -> None:
    for option, names in lists.items():
        if names is not None and not isinstance(names, list | tuple):
            raise bad_call(f"{option} must be a list of strings, not {names!r}")


def check_destination(f: object) -> None:
    """Say now what saving would only find out after the work is done."""
    if isinstance(f, str | os.PathLike):
        if (path := Path(f)).is_dir() or not path.parent.is_dir():
            problem = "is a folder" if path.is_dir() else "is in a folder that does not exist"
            raise bad_call(f"the destination {path} {problem}")
    elif f is not None and (not hasattr(f, "write") or isinstance(f, io.TextIOBase)):
        raise bad_call(f"f must be a path or a file opened in binary mode, not {f!r:.60}")
