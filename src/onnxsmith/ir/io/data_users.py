"""Which model files keep their weights in a given file, so that a save does not replace it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from onnxsmith.diagnostics import ModelFileError
from onnxsmith.ir.io.loading import LOADED_DATA_FILES, data_files


def other_user(files: Iterable[Path], destination: Path) -> Path | None:
    """A model that reads one of `files`, and will still be there after a save to `destination`.

    It is looked for among the models that this process has loaded, and beside the destination.
    """
    existing = [file for file in files if os.path.isfile(file)]
    if not existing:
        return None
    beside = [path for path in destination.parent.glob("*.onnx*") if ".data" not in path.suffix]
    replaced = _entry(destination)
    for model in dict.fromkeys([*_loaded_from(existing), *sorted(beside)]):
        survives = replaced not in (_entry(model), Path(os.path.realpath(model)))
        if survives and _overlap(data_files(model), existing):
            return model
    return None


def require_not_loaded_data(path: Path) -> None:
    """Refuse to write to a file that holds the weights of a model which this process has loaded."""
    for model in _loaded_from([path]):
        if _overlap(data_files(model), [path]):
            raise data_in_use(path.name, model)


def data_in_use(name: str, model: Path) -> ModelFileError:
    message = f"cannot write {name}: it holds the weights of {model}"
    return ModelFileError("data-in-use", message, fix="choose another name")


def _loaded_from(files: list[Path]) -> list[Path]:
    real = {Path(os.path.realpath(file)) for file in files}
    return [model for model, data in LOADED_DATA_FILES.copy().items() if data & real]


def _entry(path: Path) -> Path:
    """The name that a rename to `path` replaces: links are followed, but for the last."""
    return Path(os.path.realpath(path.parent), path.name)


def _overlap(first: Iterable[Path], second: list[Path]) -> bool:
    existing = [file for file in second if os.path.isfile(file)]
    return any(os.path.samefile(one, other) for one in first for other in existing)
