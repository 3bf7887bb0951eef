"""Masked language models."""

from __future__ import annotations

from pathlib import Path

from transformers import AutoModelForMaskedLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from ..building import padded_text, saved_model
from ..encoder_decoders import same_decoding
from ..single_graphs import same_outputs
from ..trial import Check, Task


def prepare(config: PreTrainedConfig, source: Path) -> Check:
    if hasattr(config, "default_language"):
        config.default_language = config.languages[0]
    model = saved_model(AutoModelForMaskedLM, config, source)
    same = same_decoding if config.is_encoder_decoder else same_outputs
    return same(model, [padded_text(3, 19), padded_text(1, 70)])


TASK = Task("fill-mask", MODEL_FOR_MASKED_LM_MAPPING_NAMES, prepare)
