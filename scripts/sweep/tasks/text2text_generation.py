"""Encoder-decoders for text."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from transformers import AutoModelForSeq2SeqLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES

from ..building import padded_text, saved_model
from ..encoder_decoders import pair_configs, same_decoding
from ..shrinking import tiny_configs
from ..trial import Check, Task
from . import audio_text_to_text

# So that the layers that remain have experts.
_SETTINGS = {
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
}


def configs(name: str) -> Iterator[PreTrainedConfig]:
    if name == "encoder-decoder":
        return pair_configs(name, "bert", "bert")
    return tiny_configs(name, **_SETTINGS.get(name, {}))


def prepare(config: PreTrainedConfig, source: Path) -> Check:
    model = saved_model(AutoModelForSeq2SeqLM, config, source)
    return same_decoding(model, [padded_text(3, 19), padded_text(1, 70)])


_NAMES = audio_text_to_text.others_of(MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES)
TASK = Task("text2text-generation", _NAMES, prepare, configs)
