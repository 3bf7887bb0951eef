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
from onnxsmith.hub.parts import BATCH, SEQUENCE, Example, Tensors
from onnxsmith.hub.transformers.loading import Checkpoint
from onnxsmith.hub.transformers.pictures import image
from onnxsmith.hub.transformers.preprocessors import (
    has_preprocessor,
    load_preprocessor,
    noise,
    tensors_of,
)

_TEXTS = (
    ["A small boat drifted past the old mill.", "It rained all day."],
    ["Yes.", "No.", "Nobody knew why the lights of the harbour had gone out so early that night."],
)
_SECONDS = ([0.8, 0.6], [1.3] * 3)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.*", "*.model", "*.spm")


def parameters_of(model: transformers.PreTrainedModel) -> list[str]:
    return list(inspect.signature(model.forward).parameters)


def example_for(checkpoint: Checkpoint) -> Example:
    """Inputs for each kind of data that the model takes, in the order of its parameters."""
    model, example = checkpoint.model, Example()
    taken = parameters_of(model)
    makers = [maker for maker, names in _MAKERS.items() if any(name in taken for name in names)]
    # A model that embeds texts and pictures apart compares each with each.
    apart = len(makers) > 1 and hasattr(model, "get_text_features")
    for maker in makers:
        with reading(checkpoint.folder):
            first, second = maker(checkpoint)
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
    config = model.config.get_text_config()
    if isinstance(end := getattr(config, "eos_token_id", None), int) and end < config.vocab_size:
        ids[:, -3] = end  # some heads read the state there
    mask[-1, -2:] = 0
    inputs = {"input_ids": ids, "attention_mask": mask}
    has_types = (getattr(config, "type_vocab_size", None) or 0) > 1
    return inputs | ({"token_type_ids": torch.zeros_like(ids)} if has_types else {})


def _audio(checkpoint: Checkpoint) -> Iterable[Tensors]:
    if not has_preprocessor(checkpoint):
        return _random_audio(checkpoint.model)
    extractor = load_preprocessor(transformers.AutoFeatureExtractor, checkpoint)
    rate, results = extractor.sampling_rate, []
    # An extractor that pads to a fixed length by default serves a model that needs that length.
    padding = inspect.signature(extractor.__call__).parameters.get("padding")
    options = {"padding": True} if padding and not padding.default else {}
    for batch in _SECONDS:
        waves = [noise(int(seconds * rate)).numpy() / 10 for seconds in batch]
        results.append(
            tensors_of(extractor(waves, sampling_rate=rate, return_tensors="pt", **options))
        )
    return results


def _random_audio(model: transformers.PreTrainedModel) -> Iterable[Tensors]:
    """Without a feature extractor, a config tells only of raw sound or of a fixed spectrogram."""
    config, name = model.config, model.main_input_name
    if hasattr(config, "conv_stride") and name == "input_values":
        return [{name: noise(2, 12800)}, {name: noise(3, 20800)}]
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        frames = 2 * config.max_source_positions
        return [{name: noise(rows, config.num_mel_bins, frames)} for rows in (2, 3)]
    raise _no_example(model)


_MAKERS: dict[Callable[[Checkpoint], Iterable[Tensors]], tuple[str, ...]] = {
    _text: ("input_ids",),
    image: ("pixel_values", "pixel_values_videos"),
    _audio: ("input_values", "input_features"),
}


def _no_example(model: transformers.PreTrainedModel) -> HubError:
    return HubError(
        "model-unsupported",
        f"no example can be made for {model.main_input_name}, the input of {type(model).__name__}",
        fix="save its processor in the model's folder, or call onnxsmith.export with an example",
    )
