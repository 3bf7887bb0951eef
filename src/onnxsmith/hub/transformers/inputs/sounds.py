"""Two batches of sounds that differ in every size that can vary, as a model takes them."""

from __future__ import annotations

import inspect
from collections.abc import Iterator

import torch
import transformers

from onnxsmith.exporter.frontend import isolated
from onnxsmith.hub.parts import Tensors
from onnxsmith.hub.transformers.checkpoints.loading import Checkpoint
from onnxsmith.hub.transformers.inputs.preprocessors import (
    has_preprocessor,
    load_preprocessor,
    noise,
    tensors_of,
)

_SECONDS = ([0.8, 0.6], [1.3] * 3)
_SAMPLES, _FRAMES = ((2, 12800), (3, 20800)), ((2, 80), (3, 130))
_FRAME_WIDTHS = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel")
_STACKED = (1, 2, 4)  # how many frames, or their deltas, an extractor may put side by side


def audio(checkpoint: Checkpoint) -> list[Tensors]:
    """They are empty if the folder does not tell what the model takes."""
    if not has_preprocessor(checkpoint):
        model = checkpoint.model
        return next((x for x in _usual_forms(model) if _runs_on(model, x)), [{}, {}])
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


def _usual_forms(model: transformers.PreTrainedModel) -> Iterator[list[Tensors]]:
    """Raw sound, spectrograms of a fixed length, and padded ones, with the config's sizes."""
    taken = inspect.signature(model.forward).parameters
    configs = [*(getattr(model.config, name) for name in model.config.sub_configs), model.config]
    settings = {name: x for config in configs if config for name, x in vars(config).items()}
    bins = settings.get("num_mel_bins")
    if "input_values" in taken:
        yield [{"input_values": noise(*shape)} for shape in _SAMPLES]
        if bins and (length := settings.get("max_length")):
            yield [{"input_values": noise(rows, length, bins)} for rows in (2, 3)]
    if "input_features" in taken:
        if bins and (length := settings.get("max_source_positions")):
            yield [{"input_features": noise(rows, bins, 2 * length)} for rows in (2, 3)]
        for width in filter(None, map(settings.get, _FRAME_WIDTHS)):
            for count in _STACKED:
                yield [_padded_frames(*shape, count * width) for shape in _FRAMES]


def _padded_frames(rows: int, length: int, width: int) -> Tensors:
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[-1, 3 * length // 4 :] = 0
    return {"input_features": noise(rows, length, width), "attention_mask": mask}


def _runs_on(model: transformers.PreTrainedModel, batches: list[Tensors]) -> bool:
    """A config has the sizes, but only the model's code knows the order of the axes."""
    inputs = dict(batches[0])
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        inputs["decoder_input_ids"] = torch.zeros(2, 1, dtype=torch.long)
    try:
        with isolated(), torch.no_grad():
            model(**inputs)
    except Exception:
        return False
    return True
