"""Sounds for a speech model, through its own feature extractor where that can be made."""

from __future__ import annotations

import inspect
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers import PreTrainedModel
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES

from .checking import Tensors

_SECONDS = ([2.1, 1.2, 1.7], [0.45], [5.3])
_FRAMES_A_SECOND = 100
# What published checkpoints have, where transformers lists another or none.
_EXTRACTORS = FEATURE_EXTRACTOR_MAPPING_NAMES | {
    "moonshine_streaming": "Wav2Vec2FeatureExtractor",
    "speech-encoder-decoder": "Wav2Vec2FeatureExtractor",
    "wav2vec2-bert": "SeamlessM4TFeatureExtractor",
}


def sounds_for(model: PreTrainedModel, source: Path) -> list[Tensors]:
    """A padded batch, a short sound and a long one. The extractor is saved in `source`."""
    taken = inspect.signature(model.forward).parameters
    if (extractor := _extractor_of(model)) is None:
        return [_spectrograms(model, seconds) for seconds in _SECONDS]
    extractor.save_pretrained(source)
    padding = inspect.signature(extractor.__call__).parameters.get("padding")
    options = {"padding": True} if padding and not padding.default else {}
    calls = []
    for seconds in _SECONDS:
        rate = extractor.sampling_rate
        waves = [torch.randn(int(x * rate)).numpy() / 10 for x in seconds]
        features = extractor(waves, sampling_rate=rate, return_tensors="pt", **options)
        calls.append({name: x for name, x in features.items() if name in taken})
    return calls


def _extractor_of(model: PreTrainedModel) -> transformers.SequenceFeatureExtractor | None:
    """Some need torchaudio or librosa. Without them, the checkpoint has only its config."""
    with suppress(ImportError):
        kind = getattr(transformers, _EXTRACTORS[model.config.model_type])
        if kind is transformers.Wav2Vec2FeatureExtractor:
            extractor = kind(return_attention_mask=True)
        elif bins := getattr(getattr(model.config, "encoder_config", None), "num_mel_bins", None):
            extractor = kind(feature_size=bins)
        else:
            extractor = kind()
        extractor(np.zeros(extractor.sampling_rate), sampling_rate=extractor.sampling_rate)
        return extractor
    return None


def _spectrograms(model: PreTrainedModel, seconds: list[float]) -> Tensors:
    """The first of the usual forms that the model takes."""
    frames = torch.tensor([int(x * _FRAMES_A_SECOND) for x in seconds])
    mask = (torch.arange(frames.max()) < frames[:, None]).long()
    start = {"decoder_input_ids": torch.ones(len(mask), 1, dtype=torch.long)}
    for width in (80, 128, 160, 320, 512):
        features = torch.randn(*mask.shape, width) * mask[..., None]
        inputs = {"input_features": features, "attention_mask": mask}
        with suppress(RuntimeError):
            model(**inputs, **(start if model.config.is_encoder_decoder else {}))
            return inputs
    raise ValueError("it takes no spectrogram of a usual form")
