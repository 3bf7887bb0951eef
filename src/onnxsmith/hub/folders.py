"""The exported folder. Its files are made aside, and move in once all of them are verified."""

from __future__ import annotations

import filecmp
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnxsmith import ir
from onnxsmith.diagnostics import HubError, ModelFileError, OnnxsmithError
from onnxsmith.hub.generation import DECODER, ENCODER, MODEL

_GRAPHS = [name + ending for name in (MODEL, ENCODER, DECODER) for ending in ("", ".data")]
_MADE = [*_GRAPHS, "genai_config.json"]
_COMPANIONS = """
    config.json generation_config.json preprocessor_config.json processor_config.json
    tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json normalizer.json
    vocab.json vocab.txt merges.txt bpe.codes chat_template.jinja chat_template.json
    tokenizer.model spiece.model spm.model sentencepiece.bpe.model source.spm target.spm
    sentence_bert_config.json config_sentence_transformers.json
""".split()  # noqa: SIM905
_CHECKPOINTS = ("model*.safetensors", "pytorch_model*.bin")


def check_destination(destination: Path) -> None:
    if destination.suffix == ".onnx" and not destination.is_dir():
        message = f"a Hugging Face model is exported to a folder, and {destination} names a file"
        raise HubError("bad-call", message)
    if destination.exists() and not destination.is_dir():
        raise HubError("bad-call", f"the destination {destination} is not a folder")


@contextmanager
def delivering(source: Path, destination: Path, with_code: bool) -> Iterator[Path]:
    """A folder that holds the source's config and preprocessors, for the graphs to join."""
    stale = _stale(source, destination)
    is_new = not destination.exists()
    try:
        destination.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".tmp", ".onnxsmith-", destination) as name:
            made = Path(name)
            code = source.glob("*.py") if with_code else ()
            for file in () if source.samefile(destination) else (*_companions(source), *code):
                shutil.copyfile(file, made / file.name)
            yield made
            # No old graph may outlive its data, and no new one may arrive before its own.
            for old in stale:
                (destination / old).unlink(missing_ok=True)
            for file in sorted(made.iterdir(), key=lambda file: file.suffix == ".onnx"):
                os.replace(file, destination / file.name)
    except OSError as error:
        message = f"cannot write {destination}: {error.strerror or error}"
        raise ModelFileError("file-access", message) from error
    finally:
        if is_new:
            with suppress(OSError):  # it has files unless the export failed
                destination.rmdir()


def _companions(folder: Path) -> list[Path]:
    return [folder / name for name in _COMPANIONS if (folder / name).is_file()]


def _stale(source: Path, destination: Path) -> list[str]:
    """The files of an earlier export. Another model's files, of the same names, are refused."""
    clashes = [
        old.name
        for old in _companions(destination)
        if not (new := source / old.name).is_file() or not filecmp.cmp(old, new, shallow=False)
    ]
    is_export = any(_is_ours(destination / name) for name in (MODEL, DECODER))
    if clashes and (not is_export or any(any(destination.glob(x)) for x in _CHECKPOINTS)):
        message = f"{destination} holds a {clashes[0]} that is not this model's"
        raise HubError("bad-call", message, fix="export to another folder")
    return _MADE + clashes if is_export else []


def _is_ours(file: Path) -> bool:
    try:
        return ir.load(file).producer_name == "onnxsmith"
    except OnnxsmithError:  # it is missing, or no model
        return False
