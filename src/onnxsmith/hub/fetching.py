"""Finding a model's files: in a folder, in the local cache, or on the hub."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import disable_progress_bars

from onnxsmith.diagnostics import HubError, OnnxsmithError
from onnxsmith.verifier import reason

_SMALL = ["*.json", "*.txt", "*.model", "*.spm", "*.tiktoken", "*.jinja", "*.codes"]
_SAFETENSORS = ["model.safetensors*", "model-*.safetensors", "[0-9]*_*/model.safetensors"]
_PICKLES = ["pytorch_model.bin", "pytorch_model-*.bin", "[0-9]*_*/pytorch_model.bin"]
_OTHER_FORMATS = ["onnx/*", "openvino/*", "coreml/*", "original/*", "runs/*", "checkpoint-*/*"]


def fetch(model: str | os.PathLike[str], revision: str | None, with_code: bool) -> Path:
    """The folder that holds the model. Of a repository, only what the export reads is fetched."""
    if os.path.isdir(model):
        folder = Path(model)
    elif isinstance(model, str) and not os.path.exists(model):
        patterns = [*_SMALL, *_SAFETENSORS, *["*.py"] * with_code]
        folder = _download(model, revision, patterns)
        if (folder / "config.json").is_file() and not weight_files(folder):
            folder = _download(model, revision, _PICKLES)
    else:
        raise HubError("model-not-found", f"{model} is not a folder")
    if not any((folder / name).is_file() for name in ("config.json", "modules.json")):
        raise HubError("model-not-found", f"{model} has no config.json, so it is no saved model")
    return folder


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files of a checkpoint, if it has that format."""
    if (single := folder / "model.safetensors").is_file():
        return [single]
    shards = read_json(folder / "model.safetensors.index.json").get("weight_map", {})
    return [inside(folder, name) for name in sorted(set(shards.values()))]


def inside(folder: Path, name: str) -> Path:
    """A path that one of the model's files names. It must not lead out of the model's folder."""
    if Path(name).anchor or ".." in Path(name).parts:
        raise HubError("model-unreadable", f"the model names {name!r}, outside its folder")
    return folder / name


def read_json(path: Path) -> Any:
    """The contents of an optional file of settings."""
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except (OSError, ValueError) as error:
        raise HubError("model-unreadable", f"cannot read {path}: {error}") from None


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Turn whatever transformers raises about these files into one clear error."""
    try:
        yield
    except OnnxsmithError:
        raise
    except ImportError as error:
        message = " ".join(str(error).split())[:300]
        raise HubError("hub-needs-package", f"the model needs a package: {message}") from error
    except Exception as error:
        raise HubError("model-unreadable", f"cannot load {folder}: {reason(error)}") from error


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        with warnings.catch_warnings(action="ignore"), disable_progress_bars():
            folder = huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns=_OTHER_FORMATS
            )
        return Path(folder)
    except errors.HFValidationError:
        raise HubError("model-not-found", f"{name} is neither a folder nor a model id") from None
    except Exception as error:  # the HTTP client's errors share no base with the hub's
        raise _explained(name, revision, error) from error


def _explained(name: str, revision: str | None, error: BaseException) -> HubError:
    # With nothing in the cache, the hub's answer is the cause of another error.
    answer = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
    status = answer.response.status_code if isinstance(answer, errors.HfHubHTTPError) else None
    login = "run `hf auth login`"
    if isinstance(answer, errors.GatedRepoError):
        fix = f"accept its terms on the hub, and {login}"
        return HubError("model-not-found", f"the model {name} is gated", fix=fix)
    if isinstance(answer, errors.RevisionNotFoundError):
        return HubError("model-not-found", f"the model {name} has no revision {revision!r}")
    if status in (401, 403, 404):
        message = f"{name} is not a folder, and the hub offers no such model (HTTP {status})"
        return HubError(
            "model-not-found", message, fix=f"check the name; if it is private, {login}"
        )
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return HubError("file-access", f"cannot download {name}: {error.strerror}")
    return HubError(
        "hub-unreachable",
        f"{name} is not a folder and not in the cache, and the hub cannot be reached: "
        + reason(error.__cause__ or error),
        fix="check the network and HF_HUB_OFFLINE, or name a folder that holds the model",
    )
