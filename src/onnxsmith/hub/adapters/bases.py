"""One folder that has a base's weights, and the tokenizer and modules that its adapter needs."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from onnxsmith import diagnostics
from onnxsmith.diagnostics import HubError
from onnxsmith.hub.adapters.config import Adapter, read_adapter, unmergeable
from onnxsmith.hub.fetching import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    Source,
    fetch,
    has_weights,
    module_folders,
    reading,
)
from onnxsmith.hub.folders import PROCESSOR_FILES, TOKENIZER_FILES
from onnxsmith.hub.tasks import FEATURES

_EMBEDDER_FILES = ("modules.json", "config_sentence_transformers.json")


@contextmanager
def with_base(source: Source, with_code: bool) -> Iterator[tuple[Source, Adapter | None]]:
    """The model to load, and the adapter to merge into it if the source is one."""
    if not (source.model / ADAPTER_CONFIG).is_file():
        if any((source.model / name).is_file() for name in ADAPTER_WEIGHTS):
            raise unmergeable(f"its {ADAPTER_CONFIG} is missing", fix="put that beside its weights")
        yield source, None
        return
    adapter = read_adapter(source.model)
    with diagnostics.stage("fetch the base"):
        base = source if has_weights(source.model) else _fetch_base(adapter, with_code)
    with tempfile.TemporaryDirectory(prefix="onnxsmith-") as folder:
        with reading(source.model):
            joined = _join(source, base, adapter, Path(folder))
        yield joined, adapter


def _fetch_base(adapter: Adapter, with_code: bool) -> Source:
    name = adapter.settings.get("base_model_name_or_path")
    fix = f"set base_model_name_or_path in {ADAPTER_CONFIG} to the base's id or folder"
    if not name or not isinstance(name, str):
        raise HubError("model-not-found", "the adapter names no base", fix=fix)
    try:
        base = fetch(name, adapter.settings.get("revision"), None, with_code)
    except HubError as error:
        [found] = error.diagnostics
        message = f"the adapter's base cannot be had: {found.message}"
        raise HubError(error.code, message, fix=found.fix or fix) from error
    if (base.model / ADAPTER_CONFIG).is_file():
        raise unmergeable(f"its base {name} has an adapter too")
    if not (base.model / "config.json").is_file():
        raise unmergeable(f"its base {name} is no model of transformers")
    return base


def _join(source: Source, base: Source, adapter: Adapter, root: Path) -> Source:
    embedders = [source, base] if adapter.task in (None, FEATURES) else [source]
    embedder = next((x for x in embedders if (x.root / "modules.json").is_file()), None)
    model = root / embedder.model.relative_to(embedder.root) if embedder else root
    model.mkdir(parents=True, exist_ok=True)
    # The export restates the config for the merged model, so that must be no link.
    shutil.copyfile(base.model / "config.json", model / "config.json")
    left_out = [ADAPTER_CONFIG, *_EMBEDDER_FILES]
    _link_files(source.model, model, left_out)
    for names in (TOKENIZER_FILES, PROCESSOR_FILES):  # each is the adapter's or the base's, whole
        if any((model / name).is_file() for name in names if name.endswith("_config.json")):
            left_out += names
    _link_files(base.model, model, left_out)
    if embedder:
        for name in _EMBEDDER_FILES:
            if (embedder.root / name).is_file():
                shutil.copyfile(embedder.root / name, root / name)
        for module in module_folders(embedder.root)[1:]:
            if module.is_dir() and module != embedder.root:
                place = root / module.relative_to(embedder.root)
                shutil.copytree(module, place, copy_function=shutil.copyfile, dirs_exist_ok=True)
    return Source(root, model)


def _link_files(source: Path, folder: Path, left_out: Collection[str]) -> None:
    """Those that the folder does not have yet."""
    for file in source.iterdir():
        if file.is_file() and file.name not in left_out and not (folder / file.name).exists():
            try:
                (folder / file.name).symlink_to(file.resolve())
            except OSError:  # Windows allows links only to some users
                shutil.copyfile(file, folder / file.name)
