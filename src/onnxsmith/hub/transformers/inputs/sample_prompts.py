"""Sample prompts with pictures or sounds, and the axes that their processor varies."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import transformers
from PIL import Image

from onnxsmith.diagnostics import HubError
from onnxsmith.hub.fetching import reading
from onnxsmith.hub.generation.media import (
    AUDIO,
    IMAGE,
    Prompt,
    placeholder_of,
    processed,
    sampling_rate,
)
from onnxsmith.hub.parts import BATCH, SEQUENCE, Example, Tensors
from onnxsmith.hub.transformers.checkpoints.loading import Checkpoint
from onnxsmith.hub.transformers.inputs.examples import parameters_of
from onnxsmith.hub.transformers.inputs.preprocessors import (
    has_preprocessor,
    load_preprocessor,
    noise,
)
from onnxsmith.verifier.embedding import OPTIONAL

# A picture's height and width, or a sound's length in tenths of a second.
Size = tuple[int, ...]
Batch = list[list[Size]]
# The first batch is traced, or the third if small pictures lack an input. The second is checked,
# and the others only show which axes vary.
_BATCHES: dict[str, list[Batch]] = {
    IMAGE: [
        [[(64, 96)]],
        [[(150, 60)], [(56, 56), (84, 170)]],
        [[(600, 1000)]],
        [[(700, 1100), (40, 70), (200, 200)], [(1200, 300)], [(90, 900)]],
        [[(500, 400)], [(480, 640)]],
        # Some processors stack only pictures with as many tiles, so each shape also comes alone.
        [[(48, 48)]],
        [[(240, 120)]],
        [[(100, 310)]],
    ],
    AUDIO: [[[(12,)]], [[(21,)], [(9,), (16,)]], [[(330,), (5,), (40,)], [(70,)], [(25,)]]],
}
_TEXTS = ("What is this?", "Say what you notice in these, and why.", "Describe it.")
# Tiles are more pictures to a graph, and one picture may have a dozen.
_TILING = ("do_image_splitting", "crop_to_patches")


class Samples(NamedTuple):
    traced: Tensors
    checked: Tensors
    axes: dict[str, dict[int, str]]

    def example(self, names: Iterable[str]) -> Example:
        example = Example()
        for name in names:
            example.add(name, self.traced[name], self.axes[name])
        return example


def samples_of(processor: transformers.ProcessorMixin, kind: str, token: int | None) -> Samples:
    """`token` is the model's placeholder for that kind of input."""
    pictures = getattr(processor, "image_processor", None) if kind == IMAGE else None
    untiled = {name: False for name in _TILING if getattr(pictures, name, False)}

    def process(batch: Batch, options: dict[str, bool]) -> Tensors:
        prompts = _prompts(processor, kind, batch)
        inputs = processed(processor, prompts, **options)
        if token is not None and token not in inputs["input_ids"]:  # it writes its own prompts
            return processed(processor, [x._replace(text="") for x in prompts], **options)
        return inputs

    def takes_several() -> bool:
        """Some processors refuse a second item for a text, and some give it no tokens."""
        row = _BATCHES[kind][1][1]
        with suppress(ValueError, TypeError, RuntimeError):
            one, two = (process([x], untiled)["input_ids"] for x in (row[:1], row))
            return one.shape != two.shape
        return False

    def inputs_of(batch: Batch, options: dict[str, bool]) -> Tensors:
        """Some processors take only one text."""
        batch = [row[:most] for row in batch]
        with suppress(ValueError, TypeError, RuntimeError):
            return process(batch, options)
        return process(batch[-1:], options)

    most = None if takes_several() else 1
    batches = [inputs_of(x, untiled if i < 2 else {}) for i, x in enumerate(_BATCHES[kind])]
    traced = max(batches[0], batches[2], key=len)
    if traced is not batches[0]:  # then tiles are not just more pictures
        batches[:2] = [inputs_of(batch, {}) for batch in _BATCHES[kind][:2]]
    for name, tensor in (item for batch in batches for item in batch.items()):
        if name not in traced or tensor.ndim != traced[name].ndim:
            raise HubError("model-unsupported", f"the processor gives {name} in several forms")
    return Samples(traced, batches[1], _varying_axes(batches, traced))


def prompt_example(checkpoint: Checkpoint) -> Example | None:
    """For a model that puts pictures in its text, whose tokenizer alone makes no valid input."""
    token, taken = placeholder_of(checkpoint.model.config, IMAGE), parameters_of(checkpoint.model)
    if token is None or "pixel_values" not in taken or not has_preprocessor(checkpoint):
        return None
    with reading(checkpoint.folder):
        processor = load_preprocessor(transformers.AutoProcessor, checkpoint)
        samples = samples_of(processor, IMAGE, token)
    two_rows = samples._replace(traced=samples.checked)
    return two_rows.example(name for name in taken if name in samples.checked)


def _prompts(processor: transformers.ProcessorMixin, kind: str, batch: Batch) -> list[Prompt]:
    def picture(size: Size) -> Image.Image:
        return Image.fromarray(np.random.default_rng(size).integers(0, 256, (*size, 3), np.uint8))

    if kind == IMAGE:
        return [Prompt(text, images=[*map(picture, row)]) for text, row in zip(_TEXTS, batch)]
    rate = sampling_rate(processor)
    sounds = [[noise(size[0] * rate // 10).numpy() / 10 for size in row] for row in batch]
    return [Prompt(text, sounds=row) for text, row in zip(_TEXTS, sounds)]


def _varying_axes(batches: Sequence[Tensors], names: Iterable[str]) -> dict[str, dict[int, str]]:
    """Axes that have equal sizes in every batch get one name."""

    def sizes_of(name: str) -> list[Size]:
        return list(zip(*(batch[name].shape for batch in batches if name in batch)))

    labels = dict(zip(sizes_of("input_ids"), (BATCH, SEQUENCE)))
    axes = {
        name: {
            axis: labels.setdefault(sizes, f"{name}_{axis}")
            for axis, sizes in enumerate(sizes_of(name))
            if len(set(sizes)) > 1
        }
        for name in names
    }
    for name in (name for name in axes if not all(name in batch for batch in batches)):
        axes[name][0] = f"{OPTIONAL}{name}_0"
    return axes
