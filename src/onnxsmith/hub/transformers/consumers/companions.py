"""The files beside the graphs: configs, the tokenizer, the processor and an embedder's modules."""

from __future__ import annotations

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import transformers

from onnxsmith import diagnostics
from onnxsmith.diagnostics import HubError, Level
from onnxsmith.hub.fetching import Source, inside, read_json, reading, write_json
from onnxsmith.hub.folders import CUSTOMARY_FILES
from onnxsmith.hub.tasks import FEATURES
from onnxsmith.hub.transformers.checkpoints.loading import Checkpoint
from onnxsmith.hub.transformers.checkpoints.timm_models import add_labels, is_timms
from onnxsmith.hub.transformers.inputs.examples import tokenizer_of
from onnxsmith.hub.transformers.inputs.preprocessors import has_preprocessor, load_preprocessor

_OF_THE_LOADING = ("is_local", "local_files_only")


def write_companions(
    source: Source, checkpoint: Checkpoint, inputs: Collection[str], folder: Path
) -> None:
    """`inputs` are those of the first graph.

    The source's own files go first, since older readers need some that transformers no longer
    writes, such as `vocab.txt`. What transformers saves then completes them.
    """
    for place in dict.fromkeys(source):
        files = [place / name for name in CUSTOMARY_FILES]
        files += place.glob("sentence_*_config.json")
        if checkpoint.trust_remote_code:
            files += place.glob("*.py")
        for file in filter(Path.is_file, files):
            shutil.copyfile(file, folder / file.name)
    _copy_modules(source, folder)
    if is_timms(read_json(folder / "config.json")) and checkpoint.task != FEATURES:
        add_labels(checkpoint.model.config, folder)
    if has_preprocessor(checkpoint):
        with _loading("processor", checkpoint):
            _save_processor(load_preprocessor(transformers.AutoProcessor, checkpoint), folder)
    with _loading("tokenizer", checkpoint):
        if (tokenizer := tokenizer_of(checkpoint)) is not None:
            save_tokenizer(tokenizer, source.model, inputs, folder)


def save_tokenizer(
    tokenizer: transformers.PreTrainedTokenizerBase,
    source: Path,
    inputs: Collection[str],
    folder: Path,
) -> None:
    """For a graph with those `inputs`. The tokenizer was loaded from `source`."""
    tokenizer.save_pretrained(folder)
    _copy_vocabulary(tokenizer, source, folder)
    name = "tokenizer_config.json"
    settings = read_json(source / name) | read_json(folder / name)
    write_json(folder / name, _portable(settings, tokenizer, inputs))


def _copy_modules(source: Source, folder: Path) -> None:
    """sentence-transformers runs these itself after the graph. Without them it takes the mean."""
    modules = read_json(source.root / "modules.json")
    for module in modules:
        place = inside(source.root, module["path"])
        if place == source.model:
            module["path"] = ""
        elif place.is_dir() and place != source.root:
            shutil.copytree(
                place, folder / module["path"], copy_function=shutil.copyfile, dirs_exist_ok=True
            )
    if modules:
        write_json(folder / "modules.json", modules)


def _save_processor(processor: transformers.ProcessorMixin, folder: Path) -> None:
    processor.save_pretrained(folder)
    # A processor now keeps its parts in its own config, where transformers.js does not look.
    for name in ("image_processor", "feature_extractor"):
        part = getattr(processor, name, None)
        if part is not None and not (folder / "preprocessor_config.json").is_file():
            part.save_pretrained(folder)
            file, named = folder / "preprocessor_config.json", type(processor).__name__
            write_json(file, read_json(file) | {"processor_class": named})


def _copy_vocabulary(
    tokenizer: transformers.PreTrainedTokenizerBase, source: Path, folder: Path
) -> None:
    for name in tokenizer.vocab_files_names.values():
        if (source / name).is_file() and not (folder / name).exists():
            shutil.copyfile(source / name, folder / name)


def _portable(
    settings: dict[str, object],
    tokenizer: transformers.PreTrainedTokenizerBase,
    inputs: Collection[str],
) -> dict[str, object]:
    """The same settings, as transformers 4 and transformers.js can read them too."""
    settings = {name: x for name, x in settings.items() if name not in _OF_THE_LOADING}
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(templates := tokenizer.chat_template, dict):
        settings["chat_template"] = [{"name": x, "template": y} for x, y in templates.items()]
    elif templates:
        settings["chat_template"] = templates
    # A session refuses an input that it does not know, such as DistilBERT's token types.
    settings["model_input_names"] = [
        name for name in tokenizer.model_input_names if name != "token_type_ids" or name in inputs
    ]
    return settings


@contextmanager
def _loading(what: str, checkpoint: Checkpoint) -> Iterator[None]:
    """A graph is of use without it, so a package that only it needs stops no export."""
    try:
        with reading(checkpoint.folder):
            yield
    except HubError as error:
        if isinstance(cause := error.__cause__, OSError) and cause.errno:
            raise cause from None  # such as a full disk
        message = f"the {what} is only copied, and may lack files: {error.diagnostics[0].message}"
        diagnostics.report("preprocessor-unsaved", message, level=Level.WARNING)
