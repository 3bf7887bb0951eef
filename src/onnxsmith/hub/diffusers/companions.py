"""The files beside a pipeline's graphs: its index, configs, scheduler and tokenizers."""

from __future__ import annotations

import shutil
from collections.abc import Collection
from pathlib import Path

import diffusers
import transformers

from onnxsmith import diagnostics
from onnxsmith.diagnostics import Level
from onnxsmith.hub.diffusers.loading import SAFETY_CHECKER
from onnxsmith.hub.diffusers.methods import Method
from onnxsmith.hub.fetching import PIPELINE_INDEX, components_of, read_json, write_json
from onnxsmith.hub.transformers.consumers.companions import save_tokenizer


def write_companions(
    source: Path, pipeline: diffusers.DiffusionPipeline, exported: Collection[Method], folder: Path
) -> None:
    index = read_json(source / PIPELINE_INDEX)
    for method in exported:
        (folder / method.folder).mkdir()
        config = source / method.component / "config.json"
        shutil.copyfile(config, folder / method.folder / config.name)
    for name in components_of(source):
        if any(method.component == name for method in exported):
            continue
        if (source / name).is_dir():
            shutil.copytree(source / name, folder / name, copy_function=shutil.copyfile)
        component = getattr(pipeline, name, None)
        if isinstance(component, transformers.PreTrainedTokenizerBase):
            save_tokenizer(component, source / name, component.model_input_names, folder / name)
            index[name][1] = _tokenizer_class(component, index[name][1], folder / name)
        elif (folder / name / "config.json").is_file():
            _warn_of_copy(name)
    write_json(folder / PIPELINE_INDEX, index)


def _tokenizer_class(
    tokenizer: transformers.PreTrainedTokenizerBase, named: str, folder: Path
) -> str:
    """In transformers 4, only a class that ends in Fast reads `tokenizer.json`. 5 has both."""
    files = tokenizer.vocab_files_names.values()
    if named == "TokenizersBackend":
        return "PreTrainedTokenizerFast"
    if named.endswith("Fast") or all((folder / name).is_file() for name in files):
        return named
    return f"{named}Fast" if hasattr(transformers, f"{named}Fast") else named


def _warn_of_copy(name: str) -> None:
    message = f"the pipeline's {name} is not exported, but copied as a PyTorch model"
    if name == SAFETY_CHECKER:
        message += ", and no picture is checked unless you run it"
    fix = f"load it from the folder {name}, and give it to optimum's from_pretrained as {name}="
    diagnostics.report(
        "model-unsupported",
        message,
        level=Level.WARNING,
        fix=fix if name in (SAFETY_CHECKER, "image_encoder") else None,
    )
