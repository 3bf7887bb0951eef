"""The exported folder. Its files are made aside, and move in once all of them are verified."""

from __future__ import annotations

import filecmp
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnxsmith import ir
from onnxsmith.diagnostics import HubError, ModelFileError, OnnxsmithError
from onnxsmith.hub.fetching import PIPELINE_INDEX, Source, inside, read_json, reading, write_json
from onnxsmith.hub.layout import DECODER_OF_VERSION_1, ENCODER, MODEL, WEB_CONFIG_KEY

# It lists the files that an export wrote, so that the next one can replace those and no others.
RECORD = "onnxsmith.json"
TOKENIZER_FILES = """
    tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json
    vocab.json vocab.txt merges.txt bpe.codes chat_template.jinja
    tokenizer.model spiece.model spm.model sentencepiece.bpe.model source.spm target.spm
""".split()  # noqa: SIM905
PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json", "chat_template.json"]
_CONFIGS = """
    config.json generation_config.json normalizer.json
    sentence_bert_config.json config_sentence_transformers.json
""".split()  # noqa: SIM905
CUSTOMARY_FILES = [*_CONFIGS, *PROCESSOR_FILES, *TOKENIZER_FILES]
_GRAPHS_OF_VERSION_1 = [
    name + ending for name in (MODEL, ENCODER, DECODER_OF_VERSION_1) for ending in ("", ".data")
]
_CHECKPOINTS = """
    model*.safetensors* pytorch_model*.bin* 0_*/config.json
    unet/diffusion_pytorch_model* transformer/diffusion_pytorch_model*
""".split()  # noqa: SIM905


def check_destination(destination: Path) -> None:
    if destination.suffix == ".onnx" and not destination.is_dir():
        message = f"a Hugging Face model is exported to a folder, and {destination} names a file"
        raise HubError("bad-call", message)
    if destination.exists() and not destination.is_dir():
        raise HubError("bad-call", f"the destination {destination} is not a folder")


@contextmanager
def delivering(source: Source, destination: Path) -> Iterator[Path]:
    """An empty folder, whose files move to `destination` if the block ends well.

    They replace those of an earlier export. A config or tokenizer of the user's stays as it is.
    """
    stale = _earlier_export(destination)
    if any(any(destination.glob(pattern)) for pattern in _CHECKPOINTS):
        # It may have been saved over what the export wrote.
        stale = [name for name in stale if _is_made(name) or _original(source, name) is None]
    for name in [*CUSTOMARY_FILES, "modules.json", PIPELINE_INDEX]:
        if name not in stale and (destination / name).is_file():
            _require_same(destination, name, _original(source, name))
    is_new = not destination.exists()
    try:
        destination.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".tmp", ".onnxsmith-", destination) as folder:
            yield Path(folder)
            _move_in(Path(folder), source, destination, stale)
    except OSError as error:
        message = f"cannot write {destination}: {error.strerror or error}"
        raise ModelFileError("file-access", message) from error
    finally:
        if is_new:
            with suppress(OSError):  # it has files unless the export failed
                destination.rmdir()


def _move_in(made: Path, source: Source, destination: Path, stale: list[str]) -> None:
    names = sorted(x.relative_to(made).as_posix() for x in made.rglob("*") if x.is_file())
    kept = [x for x in names if x not in stale and not _is_made(x) and (destination / x).exists()]
    for name in kept:
        _require_same(destination, name, _original(source, name) or made / name)
    own = [name for name in names if name not in kept]
    write_json(made / RECORD, {"version": 2, "files": own})
    # The target web adds to the config, and changes nothing that it holds.
    is_extended = "config.json" in kept and WEB_CONFIG_KEY in read_json(made / "config.json")
    arriving = [RECORD, *own, "config.json"] if is_extended else [RECORD, *own]
    # No old graph may outlive its data, and no new one may arrive before its own.
    for name in sorted(stale, key=lambda name: not name.endswith(".onnx")):
        (destination / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):  # it has other files
                (destination / parent).rmdir()
    for name in sorted(arriving, key=lambda name: name.endswith(".onnx")):
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(made / name, destination / name)


def _earlier_export(destination: Path) -> list[str]:
    if not (destination / RECORD).is_file():
        is_export = any(_is_ours(destination / name) for name in (MODEL, DECODER_OF_VERSION_1))
        return [*_GRAPHS_OF_VERSION_1, "genai_config.json", *CUSTOMARY_FILES] if is_export else []
    with reading(destination):
        names = read_json(destination / RECORD)["files"]
        # A folder may come from anywhere, and its record must not lead to a file elsewhere.
        root = destination.resolve()
        return [x for x in names if inside(root, x).parent.resolve().is_relative_to(root)]


def _is_made(name: str) -> bool:
    """Whether the file is the export's own work, and has no original in the source."""
    return ".onnx" in name or name == "genai_config.json"


def _original(source: Source, name: str) -> Path | None:
    return next((place / name for place in reversed(source) if (place / name).is_file()), None)


def _require_same(destination: Path, name: str, original: Path | None) -> None:
    if original is None or not filecmp.cmp(destination / name, original, shallow=False):
        message = f"{destination} holds a {name} that is not this model's"
        raise HubError("bad-call", message, fix="export to another folder")


def _is_ours(file: Path) -> bool:
    try:
        return ir.load(file).producer_name == "onnxsmith"
    except OnnxsmithError:  # it is missing, or no model
        return False
