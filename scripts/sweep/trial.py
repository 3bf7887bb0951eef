"""What a task is, and the trial of one architecture: build it, export it, check the export."""

from __future__ import annotations

import re
import shutil
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from onnxsmith.diagnostics import OnnxsmithError
from onnxsmith.hub import export_pretrained

from .checking import Mismatch
from .results import Result, Status
from .shrinking import tiny_configs

# It takes the exported folder, and raises `Mismatch` unless that gives what PyTorch gave.
Check = Callable[[Path], None]
_LONGEST_CAUSE = 200


@dataclass(frozen=True)
class Task:
    """`prepare` saves a model of a config in a folder, and runs it in PyTorch. The first of an
    architecture's `configs` for which that works is exported, for the task `name`."""

    name: str | None
    architectures: Collection[str]
    prepare: Callable[[PreTrainedConfig, Path], Check]
    configs: Callable[[str], Iterable[PreTrainedConfig]] = tiny_configs
    needs: str | None = None  # a package without which the task is skipped


def try_architecture(task: Task, name: str, folder: Path) -> Iterator[Result]:
    source, exported = folder / "source", folder / "exported"
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    failure = Status.NOT_RUN
    try:
        yield Result(failure, "building")
        check = _prepare_first(task, name, source)
        failure = Status.BROKEN
        yield Result(failure, "exporting")
        try:
            export_pretrained(source, exported, task=task.name)
        except OnnxsmithError:
            failure = Status.REFUSED
            raise
        yield Result(failure, "checking")
        check(exported)
    except Exception as error:
        traceback.print_exc()
        is_wrong = isinstance(error, Mismatch)
        yield Result(Status.WRONG if is_wrong else failure, _cause(error))
    else:
        yield Result(Status.PASS)


def _prepare_first(task: Task, name: str, source: Path) -> Check:
    first_error: Exception | None = None
    for config in task.configs(name):
        shutil.rmtree(source, ignore_errors=True)
        torch.manual_seed(0)
        try:
            return task.prepare(config, source)
        except Exception as error:
            traceback.print_exc()
            first_error = first_error or error.with_traceback(None)  # which would hold the model
    raise first_error or ValueError("it has no config")


def _cause(error: Exception) -> str:
    """One line, without the paths of this machine."""
    if isinstance(error, OnnxsmithError):
        text = f"{error.code}: {error.diagnostics[0].message}"
    else:
        text = f"{type(error).__name__}: {error}"
    return " ".join(re.sub(r"(?<![\w)])(/[\w.-]+)+/", "", text).split())[:_LONGEST_CAUSE]
