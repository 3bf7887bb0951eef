"""Texts, pictures and sounds become calls, through the preprocessor in a model's folder."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, TypeVar, cast

import numpy as np

from onnxsmith.diagnostics import HubError
from onnxsmith.ir import Model
from onnxsmith.ir.tensors import Array
from onnxsmith.targets.precisions import needs_preprocessor
from onnxsmith.verifier.decoding import PAST_PREFIX

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from onnxsmith.verifier.equivalence import Inputs

# A path or a word, texts, or calls.
Calibration: TypeAlias = str | os.PathLike[str] | Iterable[str] | Iterable[Mapping[str, object]]
Call: TypeAlias = dict[str, Array]
Item = TypeVar("Item")

_PICTURES = frozenset({".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
_SOUNDS = frozenset({".aiff", ".flac", ".mp3", ".ogg", ".opus", ".wav"})
# More would take longer, and change next to nothing.
_MOST_TEXTS, _MOST_PASSAGES, _MOST_FILES, _MOST_SECONDS = 256, 64, 128, 30
_LONGEST_TEXT, PASSAGE_TOKENS = 512, 128
_ROWS_IN_A_CALL = 4
_CONFIGS = (
    "tokenizer.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
)


def reusable(source: Calibration | None) -> Inputs | None:
    """The same, in a form that can be read more than once."""
    if isinstance(source, Iterable) and not isinstance(source, str | Mapping):
        return cast("Inputs", list(source))
    return source


def read_raw(source: object) -> list[str] | list[Path]:
    """The texts of a list or a file, a line each, or the pictures or sounds under a folder.

    There are none if `source` is not data for a preprocessor.
    """
    if isinstance(source, list) and all(isinstance(item, str) for item in source):
        return source
    if not isinstance(source, str | os.PathLike) or not needs_preprocessor(source):
        return []
    path = Path(source)
    if path.is_dir():
        files = sorted(x for x in path.rglob("*") if x.is_file() and not x.name.startswith("."))
        kinds = [[x for x in files if x.suffix.lower() in kind] for kind in (_PICTURES, _SOUNDS)]
        if not (found := max(kinds, key=len)):
            raise _bad(f"the folder {path} holds no pictures and no sounds")
        return found
    try:
        lines = [line for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    except (OSError, UnicodeDecodeError) as error:
        raise _bad(f"cannot read {path} as text: {error}") from None
    if not lines:
        raise _bad(f"{path} holds no text")
    return lines


@dataclass
class Preprocessor:
    """That in `folder`, for a model whose `inputs` have these names.

    A model that `continues_text` gets passages of equal length, and any other a text in each row.
    """

    folder: Path
    inputs: Collection[str]
    continues_text: bool = False
    most_tokens: int = _LONGEST_TEXT
    trust_remote_code: bool = False

    def calls(self, items: Sequence[str] | Sequence[Path]) -> list[Call]:
        texts, files = (
            [x for x in items if isinstance(x, str)],
            [x for x in items if isinstance(x, Path)],
        )
        if texts:
            made = self._passages(texts) if self.continues_text else self._texts(texts)
        elif files[0].suffix.lower() in _PICTURES:
            made = self._pictures(_spread(files, _MOST_FILES))
        else:
            made = self._sounds(_spread(files, _MOST_FILES))
        return [
            {name: np.asarray(call[name]) for name in self.inputs if name in call} for call in made
        ]

    def tokenizer(self) -> PreTrainedTokenizerBase:
        from transformers import AutoTokenizer

        self._require("text", "input_ids")
        with self._loading("tokenizer"):
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                self.folder, trust_remote_code=self.trust_remote_code
            )
        return tokenizer

    def _texts(self, texts: Sequence[str]) -> list[Mapping[str, Array]]:
        """A tab parts the two texts of a pair."""
        tokenizer, texts = self.tokenizer(), _spread(texts, _MOST_TEXTS)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.convert_ids_to_tokens(0)
        are_pairs = all(text.count("\t") == 1 for text in texts)
        return [
            tokenizer(
                *(map(list, zip(*(text.split("\t") for text in batch))) if are_pairs else [batch]),
                padding=True,
                truncation=True,
                max_length=min(tokenizer.model_max_length, self.most_tokens, _LONGEST_TEXT),
                return_token_type_ids="token_type_ids" in self.inputs,
                return_tensors="np",
            )
            for batch in _batches(texts)
        ]

    def _passages(self, texts: Sequence[str]) -> list[Mapping[str, Array]]:
        tokenizer = self.tokenizer()
        first = first_tokens(tokenizer)
        tokens = tokenizer("\n".join(texts), add_special_tokens=False, verbose=False).input_ids
        length = min(min(self.most_tokens, PASSAGE_TOKENS) - len(first), len(tokens))
        starts = _spread(range(0, len(tokens) - length + 1, length), _MOST_PASSAGES)
        rows = [[*first, *tokens[start : start + length]] for start in starts]
        return [{"input_ids": np.array(batch)} for batch in _batches(rows)]

    def _pictures(self, files: Sequence[Path]) -> list[Mapping[str, Array]]:
        from transformers import AutoImageProcessor
        from transformers.image_utils import load_image

        self._require("pictures", "pixel_values")
        with self._loading("image processor"):
            processor = AutoImageProcessor.from_pretrained(
                self.folder, trust_remote_code=self.trust_remote_code
            )
        calls = []
        for file in files:
            with _reading(f"cannot read the picture {file}"):
                calls.append(processor(images=load_image(str(file.resolve())), return_tensors="pt"))
        return calls

    def _sounds(self, files: Sequence[Path]) -> list[Mapping[str, Array]]:
        from transformers import AutoFeatureExtractor

        self._require("sounds", "input_values", "input_features")
        with self._loading("feature extractor"):
            extractor = AutoFeatureExtractor.from_pretrained(
                self.folder, trust_remote_code=self.trust_remote_code
            )
        rate, calls = extractor.sampling_rate, []
        for file in files:
            with _reading(f"cannot read the sound {file}"):
                wave = read_sound(file, rate, _MOST_SECONDS)
                calls.append(extractor(wave, sampling_rate=rate, return_tensors="np"))
        return calls

    def _require(self, kind: str, *names: str) -> None:
        if not any(name in self.inputs for name in names):
            raise _bad(f"the data is {kind}, and the model takes {', '.join(self.inputs)}")

    def _loading(self, what: str) -> AbstractContextManager[None]:
        return _reading(f"cannot load the model's {what} from {self.folder}")


def calls_for_file(model: Model, file: Path, source: str) -> list[Call]:
    """For a model that is ONNX already. Its preprocessor is beside it, or one folder up."""
    items = read_raw(source)
    folders = file.absolute().parents[:2]
    folder = next((x for x in folders if any((x / name).is_file() for name in _CONFIGS)), None)
    if folder is None:
        raise _bad(f"there is no tokenizer or preprocessor beside {file}", "give an .npz file")
    inputs = [value.name or "" for value in model.graph.inputs]
    continues_text = any(name.startswith(PAST_PREFIX) for name in inputs)
    return Preprocessor(folder, inputs, continues_text).calls(items)


def first_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The token that the tokenizer starts every text with, if it has one."""
    return [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]


def read_sound(file: str | os.PathLike[str], rate: int, most_seconds: int | None = None) -> Array:
    """One channel, with `rate` samples a second."""
    import soundfile

    with soundfile.SoundFile(file) as sound:
        frames = most_seconds * sound.samplerate if most_seconds else -1
        wave = sound.read(frames, always_2d=True).mean(1)
        count = round(len(wave) * rate / sound.samplerate)
    return np.asarray(np.fft.irfft(np.fft.rfft(wave), count) * count / len(wave), np.float32)


def _spread(items: Sequence[Item], most: int) -> Sequence[Item]:
    return items[:: -(-len(items) // most)]


def _batches(items: Sequence[Item]) -> list[list[Item]]:
    """Few items make smaller batches, so that some can be held back."""
    size = min(_ROWS_IN_A_CALL, max(len(items) // 4, 1))
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


@contextmanager
def _reading(problem: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        raise _bad(f"{problem}: {error}") from None


def _bad(message: str, fix: str | None = None) -> HubError:
    return HubError("bad-calibration", message, fix=fix)
