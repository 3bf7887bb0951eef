"""Encoder-decoders for text."""

from __future__ import annotations

from pathlib import Path

from transformers import AutoModelForSeq2SeqLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES

from ..building import padded_text, saved_model
from ..encoder_decoders import same_decoding
from ..trial import Check, Task
from .text_generation import same_continuation


def prepare(config: PreTrainedConfig, source: Path) -> Check:
    model = saved_model(AutoModelForSeq2SeqLM, config, source)
    if not config.is_encoder_decoder:  # the list holds decoders that also take sound
        return same_continuation(model)
    return same_decoding(model, [padded_text(3, 19), padded_text(1, 70)])


TASK = Task("text2text-generation", MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, prepare)
