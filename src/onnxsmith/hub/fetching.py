"""Finding a model's files: in a folder, in the local cache, or on the hub."""

from __future__ import annotations

import glob
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import disable_progress_bars

from onnxsmith import diagnostics
from onnxsmith.diagnostics import HubError, Level, OnnxsmithError
from onnxsmith.hub.download_progress import byte_counter
from onnxsmith.verifier import reason

_SMALL = """
    *.json *.txt *.model *.spm *.tiktoken *.jinja *.codes *.tokenizer *.vocab *.bpe
""".split()  # noqa: SIM905
_OTHER_FORMATS = ["onnx/*", "openvino/*", "coreml/*", "original/*", "runs/*", "checkpoint-*/*"]
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# A pipeline has models of two libraries, and some repositories hold them in 16 bits only.
_PIPELINE_WEIGHTS = """
    diffusion_pytorch_model.safetensors model.safetensors
    diffusion_pytorch_model.bin pytorch_model.bin
    diffusion_pytorch_model.fp16.safetensors model.fp16.safetensors
""".split()  # noqa: SIM905
PIPELINE_INDEX, ADAPTER_CONFIG = "model_index.json", "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


class Source(NamedTuple):
    """`model` has the transformers model. In old embedders it is a folder within `root`."""

    root: Path
    model: Path


class Component(NamedTuple):
    library: str
    class_name: str


def fetch(
    model: str | os.PathLike[str], revision: str | None, subfolder: str | None, with_code: bool
) -> Source:
    """The model's folders. Of a repository, only what the export reads is fetched."""
    within = inside(Path(), subfolder or "")
    if os.path.isdir(model):
        root = Path(model, within)
    elif isinstance(model, str) and not os.path.exists(model):
        root = _Repository(model, revision, within).fetch(with_code)
    else:
        raise HubError("model-not-found", f"{model} is not a folder")
    signs = "config.json", "modules.json", PIPELINE_INDEX, ADAPTER_CONFIG
    if not any((root / name).is_file() for name in signs):
        place = Path(model, within) if subfolder else model
        raise HubError("model-not-found", f"{place} has no config.json, so it is no saved model")
    return Source(root, module_folders(root)[0])


def module_folders(root: Path) -> list[Path]:
    """That of the transformers model, and then those of an embedder's further modules."""
    with reading(root):
        return [inside(root, x["path"]) for x in read_json(root / "modules.json")] or [root]


def components_of(root: Path) -> dict[str, Component]:
    """Those that a diffusers pipeline has. Each is saved in the folder of its name."""
    with reading(root):
        return {
            inside(root, name).name: Component(*entry)
            for name, entry in read_json(root / PIPELINE_INDEX).items()
            if isinstance(entry, list) and len(entry) == 2 and not name.startswith("_")
            if all(isinstance(x, str) for x in entry)
        }


class _Repository:
    def __init__(self, name: str, revision: str | None, within: Path) -> None:
        self._name, self._revision, self._within = name, revision, within
        self._incomplete: errors.IncompleteSnapshotError | None = None

    def fetch(self, with_code: bool) -> Path:
        """The settings come first, as they name the files with the weights."""
        patterns = [*_SMALL, "*.py"] if with_code else _SMALL
        snapshot = self._download(self._inside(patterns), self._inside(_OTHER_FORMATS))
        root = snapshot / self._within
        if self._incomplete:
            message = f"the hub cannot be reached, and the cache has only a part of {self._name}"
            diagnostics.report("cache-incomplete", message, level=Level.WARNING)
        components = [root / name for name in components_of(root)]
        places = components or module_folders(root)
        lacking = folders = [x for x in places if (x / "config.json").is_file()]
        for customary in _PIPELINE_WEIGHTS if components else _WEIGHTS:
            wanted = {folder: _named_weights(folder, customary) for folder in lacking}
            # The config is there already. The client would warn if no pattern matched a file.
            files = [x for folder, own in wanted.items() for x in (*own, folder / "config.json")]
            if files:
                self._download_files(files, snapshot)
            lacking = [x for x in lacking if not all(map(Path.is_file, wanted[x]))]
        is_usable = bool(folders) and folders[0] not in lacking
        if (places[0] / ADAPTER_CONFIG).is_file():
            is_usable = any(
                self._fetch_adapter(places[0], name, snapshot) for name in ADAPTER_WEIGHTS
            )
        if self._incomplete and not is_usable:
            raise _explained(self._name, self._revision, self._incomplete)
        return root

    def _fetch_adapter(self, folder: Path, name: str, snapshot: Path) -> bool:
        self._download_files([folder / name, folder / ADAPTER_CONFIG], snapshot)
        return (folder / name).is_file()

    def _download_files(self, files: list[Path], snapshot: Path) -> None:
        self._download([glob.escape(x.relative_to(snapshot).as_posix()) for x in files], [])

    def _inside(self, patterns: list[str]) -> list[str]:
        return [Path(glob.escape(str(self._within)), pattern).as_posix() for pattern in patterns]

    def _download(self, patterns: list[str], ignored: list[str]) -> Path:
        try:
            with warnings.catch_warnings(action="ignore"), disable_progress_bars():
                folder = huggingface_hub.snapshot_download(
                    self._name,
                    revision=self._revision,
                    allow_patterns=patterns,
                    ignore_patterns=ignored,
                    tqdm_class=byte_counter(),
                )
        except errors.IncompleteSnapshotError as error:  # transformers fetches fewer files
            self._incomplete, folder = error, error.snapshot_path
        except errors.HFValidationError:
            message = f"{self._name} is neither a folder nor a model id"
            raise HubError("model-not-found", message) from None
        except Exception as error:  # the HTTP client's errors share no base with the hub's
            raise _explained(self._name, self._revision, error) from error
        self._revision = Path(folder).name  # the commit, so that all files are of one version
        return Path(folder)


def _named_weights(folder: Path, customary: str) -> list[Path]:
    """The files that hold a folder's weights, if they are in the format of `customary`."""
    with reading(folder):
        name = read_json(folder / "config.json").get("transformers_weights") or customary
        index = name.removesuffix(".index.json") + ".index.json"
        index = index.replace(".fp16.safetensors.index", ".safetensors.index.fp16")
        shards = read_json(inside(folder, index)).get("weight_map", {})
        return [inside(folder, file) for file in sorted(set(shards.values())) or [name]]


def has_weights(folder: Path) -> bool:
    """Whether the folder holds a whole model of transformers."""
    files = (_named_weights(folder, customary) for customary in _WEIGHTS)
    return (folder / "config.json").is_file() and any(x[0].is_file() for x in files)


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


def write_json(path: Path, settings: object) -> None:
    path.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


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
