"""Example inputs and their axes.

Each of the model's preprocessors is run on two batches that differ in every size. The axes in
which its results differ are the dynamic ones.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch
import transformers

from onnxsmith.diagnostics import HubError
from onnxsmith.hub.fetching import reading
from onnxsmith.hub.parts import BATCH, SEQUENCE, Example, Tensors, warn_of_limit
from onnxsmith.hub.transformers.checkpoints.loading import Checkpoint
from onnxsmith.hub.transformers.inputs.pictures import image
from onnxsmith.hub.transformers.inputs.preprocessors import (
    load_preprocessor,
)
from onnxsmith.hub.transformers.inputs.sounds import audio

_TEXTS = (
    ["A small boat drifted past the old mill.", "It rained all day."],
    ["Yes.", "No.", "Nobody knew why the lights of the harbour had gone out so early that night."],
)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.*", "*.model", "*.spm")


def parameters_of(model: transformers.PreTrainedModel) -> list[str]:
    return list(inspect.signature(model.forward).parameters)


def example_for(checkpoint: Checkpoint) -> Example:
    """Inputs for each kind of data that the model takes, in the order of its parameters."""
    model, example = checkpoint.model, Example()
    taken = parameters_of(model)
    makers = [maker for maker, names in _MAKERS.items() if any(name in taken for name in names)]
    if (own := _MAKER_OF_TASK.get(checkpoint.task)) in makers and len(makers) > 1:
        others = [name for x in makers if x is not own for name in _MAKERS[x] if name in taken]
        warn_of_limit(f"for the task {checkpoint.task}, it takes no {' or '.join(others)}")
        makers = [own]
    # A model that embeds texts and pictures apart compares each with each, and a detector that is
    # built on one takes several texts for each picture.
    embedder = model.base_model if checkpoint.task == "zero-shot-object-detection" else model
    apart = len(makers) > 1 and hasattr(embedder, "get_text_features")
    for maker in makers:
        with reading(checkpoint.folder):
            first, second = maker(checkpoint)
        if not first:
            raise _no_example(model)
        batch = f"{maker.__name__.strip('_')}_{BATCH}" if apart else BATCH
        labels: dict[tuple[int, int], str] = {(2, 3): batch}
        for name in (name for name in first if name in taken and name not in example.inputs):
            axes = {
                axis: labels.setdefault(sizes, _label(name, axis, first[name].ndim))
                for axis, sizes in enumerate(zip(first[name].shape, second[name].shape))
                if sizes[0] != sizes[1]
            }
            if name == "pixel_mask":  # models resize it, and transformers.js sends 64 by 64
                axes |= {axis: f"{name}_{_label(name, axis, 3)}" for axis in axes if axis}
            example.add(name, first[name], axes)
    if not example.inputs:
        raise _no_example(model)
    example.inputs = {name: example.inputs[name] for name in taken if name in example.inputs}
    _add_dynamic_axes(example, checkpoint.dynamic_axes)
    return example


def _add_dynamic_axes(example: Example, wanted: Mapping[str, Mapping[int, str]]) -> None:
    for name, axes in wanted.items():
        if name not in example.inputs:
            message = f"there is no input {name!r}; the inputs are: {', '.join(example.inputs)}"
            raise HubError("bad-call", message)
        if not isinstance(axes, Mapping):
            raise HubError("bad-call", f"the axes of {name} must be like {{2: 'height'}}: {axes!r}")
        rank = example.inputs[name].ndim
        for axis, label in axes.items():
            if not -rank <= axis < rank:
                raise HubError("bad-call", f"{name} has {rank} axes, so it has no axis {axis}")
            # Consumers and the other graphs know the names of those that are dynamic already.
            example.axes[name].setdefault(axis % rank, label)


def random_tokens(model: transformers.PreTrainedModel, *shape: int) -> torch.Tensor:
    """Ordinary tokens: the special ones are mostly the first or the last few."""
    size = model.config.get_text_config(decoder=True).vocab_size
    return torch.from_numpy(np.random.default_rng(0).integers(size // 8, size // 2, shape))


def most_tokens(model: transformers.PreTrainedModel) -> int:
    """How many tokens the model's decoder can take."""
    config = model.config.get_text_config(decoder=True)
    names = "max_position_embeddings", "max_target_positions"
    limits = (getattr(config, name, None) or 0 for name in names)
    return min((limit for limit in limits if limit > 0), default=sys.maxsize)


def tokenizer_of(checkpoint: Checkpoint) -> transformers.PreTrainedTokenizerBase | None:
    has_one = any(any(checkpoint.folder.glob(pattern)) for pattern in _TOKENIZER_FILES)
    return load_preprocessor(transformers.AutoTokenizer, checkpoint) if has_one else None


def _label(name: str, axis: int, rank: int) -> str:
    if name.startswith("pixel") and axis >= rank - 2:
        return ("height", "width")[axis - rank]
    known = {"input_ids": SEQUENCE, "input_values": "num_samples", "input_features": "num_frames"}
    return known.get(name, f"{name}_{axis}")


def _text(checkpoint: Checkpoint) -> Iterable[Tensors]:
    model = checkpoint.model
    if (tokenizer := tokenizer_of(checkpoint)) is not None:
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.convert_ids_to_tokens(0)
        batches = [dict(tokenizer(x, padding=True, return_tensors="pt")) for x in _TEXTS]
    else:
        batches = [_random_text(model, 2, 9), _random_text(model, 3, 14)]
    if checkpoint.task == "multiple-choice":
        for choices, batch in enumerate(batches, 4):
            batch.update({name: torch.stack([x] * choices, 1) for name, x in batch.items()})
    return batches


def _random_text(model: transformers.PreTrainedModel, batch: int, length: int) -> Tensors:
    ids, mask = random_tokens(model, batch, length), torch.ones(batch, length, dtype=torch.long)
    if model.config.is_encoder_decoder:  # the encoder may know fewer tokens than the decoder
        ids %= getattr(model.get_input_embeddings(), "num_embeddings", sys.maxsize)
    config = model.config.get_text_config()
    if isinstance(end := getattr(config, "eos_token_id", None), int) and end < config.vocab_size:
        ids[:, -3] = end  # some heads read the state there
    mask[-1, -2:] = 0
    inputs = {"input_ids": ids, "attention_mask": mask}
    has_types = (getattr(config, "type_vocab_size", None) or 0) > 1
    return inputs | ({"token_type_ids": torch.zeros_like(ids)} if has_types else {})


_MAKERS: dict[Callable[[Checkpoint], Iterable[Tensors]], tuple[str, ...]] = {
    _text: ("input_ids",),
    image: ("pixel_values", "pixel_values_videos", "flattened_patches"),
    audio: ("input_values", "input_features"),
}
# These models take other data only in place of theirs, or at placeholders in the text.
_MAKER_OF_TASK = {"fill-mask": _text, "text2text-generation": _text, "speech-to-text": audio}


def _no_example(model: transformers.PreTrainedModel) -> HubError:
    return HubError(
        "model-unsupported",
        f"no example can be made for {model.main_input_name}, the input of {type(model).__name__}",
        fix="save its processor in the model's folder, or call onnxsmith.export with an example",
    )
