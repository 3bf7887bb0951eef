"""Prompts with pictures and sounds, and what the graphs need besides the processor's result."""

from __future__ import annotations

import copy
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.image_utils import load_image

from onnxsmith.diagnostics import HubError
from onnxsmith.hub.calibration import read_sound
from onnxsmith.hub.parts import Tensors
from onnxsmith.ir.tensors import Array
from onnxsmith.verifier.embedding import PLACEHOLDERS

IMAGE, AUDIO = "image", "audio"
Medium: TypeAlias = str | os.PathLike[str] | Image.Image | Array
# Words in the names of a processor's main results.
_OF_MEDIA = ("pixel", "patches", "features", "values", "video", "audio")


class Prompt(NamedTuple):
    text: str
    images: Sequence[Image.Image] = ()
    sounds: Sequence[Array] = ()


def kinds_of(processor: transformers.ProcessorMixin) -> list[str]:
    """Which of pictures and sounds it takes."""
    has = {IMAGE: hasattr(processor, "image_processor"), AUDIO: bool(sampling_rate(processor))}
    return [kind for kind, is_taken in has.items() if is_taken]


def sampling_rate(processor: transformers.ProcessorMixin) -> int:
    parts = (getattr(processor, name, None) for name in ("feature_extractor", "audio_processor"))
    return max(getattr(part, "sampling_rate", 0) for part in parts)


def read_prompt(
    processor: transformers.ProcessorMixin,
    text: str,
    images: Sequence[Medium],
    sounds: Sequence[Medium],
) -> Prompt:
    def picture(given: Medium) -> Image.Image:
        if isinstance(given, np.ndarray):
            given = Image.fromarray(given)
        return load_image(given if isinstance(given, Image.Image) else Image.open(given))

    def sound(given: Medium) -> Array:
        if isinstance(given, str | os.PathLike):
            return read_sound(given, sampling_rate(processor))
        wave = np.asarray(given)
        if wave.ndim != 1 or wave.dtype.kind != "f":
            raise ValueError(f"a sound is one channel of floats, not {wave.dtype}{[*wave.shape]}")
        return wave.astype(np.float32)

    try:
        return Prompt(text, [*map(picture, images)], [*map(sound, sounds)])
    except (OSError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise HubError("bad-call", f"cannot read a picture or sound: {error}") from error


def processed(
    processor: transformers.ProcessorMixin, prompts: Sequence[Prompt], **picture_options: bool
) -> Tensors:
    """The model's inputs, padded on the left.

    A text that does not itself say where its pictures and sounds go is a user's message about them.
    """
    tokenizer = processor.tokenizer
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"text_kwargs": {"padding": True, "padding_side": "left"}}
    options |= {"images_kwargs": {**picture_options}} if picture_options else {}
    markers = [str(getattr(processor, f"{kind}_token", None) or "") for kind in (IMAGE, AUDIO)]
    has_media = any(prompt.images or prompt.sounds for prompt in prompts)
    is_marked = any(marker and marker in prompt.text for prompt in prompts for marker in markers)
    is_left_to_it = not processor.chat_template and not any(markers)
    if is_marked or is_left_to_it or not has_media:
        return _as_written(processor, prompts, options)
    if processor.chat_template:
        batch = processor.apply_chat_template(
            [_conversation(prompt) for prompt in prompts],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=options,
        )
        return _tensors(batch)
    with suppress(ValueError):  # some processors put the markers in front themselves
        inputs = _as_written(processor, prompts, options)
        text = tokenizer.decode(inputs["input_ids"][0])
        if any(marker and marker in text for marker in markers):
            return inputs
    marked = [
        x._replace(text=markers[0] * len(x.images) + markers[1] * len(x.sounds) + x.text)
        for x in prompts
    ]
    return _as_written(processor, marked, options)


def _as_written(
    processor: transformers.ProcessorMixin, prompts: Sequence[Prompt], options: Mapping[str, object]
) -> Tensors:
    texts = [prompt.text for prompt in prompts]
    call = partial(processor, text=texts if any(texts) else None, **options, return_tensors="pt")
    if sounds := [sound for prompt in prompts for sound in prompt.sounds]:
        call = partial(call, audio=sounds)
    if not any(prompt.images for prompt in prompts):
        return _tensors(call())
    if all(len(prompt.images) == 1 for prompt in prompts):
        with suppress(ValueError):  # some take only this form, and others only the nested one
            return _tensors(call(images=[prompt.images[0] for prompt in prompts]))
    return _tensors(call(images=[list(prompt.images) for prompt in prompts]))


def _conversation(prompt: Prompt) -> list[dict[str, object]]:
    content: list[dict[str, object]] = [{"type": IMAGE, IMAGE: x} for x in prompt.images]
    content += [{"type": AUDIO, AUDIO: x} for x in prompt.sounds]
    return [{"role": "user", "content": [*content, {"type": "text", "text": prompt.text}]}]


def _tensors(batch: Mapping[str, object]) -> Tensors:
    """Some processors leave counts as lists, add labels, or give narrower floats."""
    tensors = {
        name: torch.as_tensor(x)
        for name, x in batch.items()
        if name != "labels" and isinstance(x, torch.Tensor | list)
    }
    return {name: x.float() if x.is_floating_point() else x for name, x in tensors.items()}


def placeholder_of(config: transformers.PreTrainedConfig, kind: str) -> int | None:
    """The token whose places the features of a picture or a sound take."""
    ids = (getattr(config, f"{kind}_token_{ending}", None) for ending in ("id", "index"))
    return next((x for x in ids if isinstance(x, int)), None)


def positions_of(model: transformers.PreTrainedModel, inputs: Tensors) -> torch.Tensor:
    """Those that `generate` starts with. A picture's tokens may have a row and a column each."""
    others = {name: x for name, x in inputs.items() if name != "input_ids"}
    return model._prepare_position_ids_for_generation(inputs["input_ids"], others)


def completed(
    config: transformers.PreTrainedConfig, inputs: Mapping[str, Array], needs_positions: bool
) -> dict[str, Array]:
    """`inputs` with the placeholders marked, and with positions that a mask does not tell."""
    found = dict(inputs)
    if needs_positions and "position_ids" not in inputs:
        with torch.device("meta"):  # positions come from no weight
            model = transformers.AutoModelForImageTextToText.from_config(
                copy.deepcopy(config), trust_remote_code=False
            )
        tensors = {name: torch.tensor(x) for name, x in inputs.items()}
        found["position_ids"] = positions_of(model, tensors).numpy()
    for kind in (IMAGE, AUDIO):
        if (token := placeholder_of(config, kind)) is not None:
            found[kind + PLACEHOLDERS] = inputs["input_ids"] == token
    return found


def require_read(inputs: Collection[str], taken: Collection[str]) -> None:
    """An answer that has ignored a picture looks like any other."""
    for name in inputs:
        is_medium = any(word in name for word in _OF_MEDIA) and "mask" not in name
        if is_medium and name not in taken and not name.startswith("num_"):
            raise HubError("bad-call", f"the exported model does not take {name}")
