"""Finding the model that a command line names."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from onnxsmith.diagnostics import shorten
from onnxsmith.exporter.inputs.signature import TorchModel, bad_call
from onnxsmith.exporter.torch_internals import torch


def load_source(
    source: str,
) -> tuple[TorchModel | torch.export.ExportedProgram, object, dict[str, Any]]:
    """The model, example and export options from a `.pt2` file or from `module:factory`.

    The factory returns the model and its example, a tuple or a dict of keyword arguments, and may
    add a dict of options for `export`.
    """
    place, _, name = source.rpartition(":")
    if not source.endswith(".pt2") and not (place and name.isidentifier()):
        raise bad_call(f"{source!r} is neither module:factory nor a .pt2 file")
    try:
        if source.endswith(".pt2"):
            with open(source, "rb") as file:
                return torch.export.load(file), (), {}
        made = _factory(place, name)()
    except Exception as error:
        raise bad_call(
            shorten(f"{source} cannot be loaded: {type(error).__name__}: {error}", 300)
        ) from error
    if not isinstance(made, tuple) or len(made) not in (2, 3):
        raise bad_call(f"{source} must return (model, example) or (model, example, options)")
    model, example, options = made[0], made[1], made[2] if len(made) == 3 else {}
    if isinstance(example, Mapping):
        return model, (), {"kwargs": example, **options}
    return model, example, dict(options)


def _factory(place: str, name: str) -> Callable[[], object]:
    is_file = place.endswith(".py")
    folder = Path(place).parent.resolve() if is_file else Path.cwd()
    sys.path.insert(0, str(folder))  # as python does
    return getattr(importlib.import_module(Path(place).stem if is_file else place), name)
