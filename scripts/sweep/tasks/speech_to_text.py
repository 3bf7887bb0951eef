"""Speech recognizers that generate their text."""

from __future__ import annotations

from pathlib import Path

from transformers import AutoModelForSpeechSeq2Seq, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES

from ..building import saved_model
from ..encoder_decoders import same_decoding
from ..sounds import sounds_for
from ..trial import Check, Task


def prepare(config: PreTrainedConfig, source: Path) -> Check:
    model = saved_model(AutoModelForSpeechSeq2Seq, config, source)
    return same_decoding(model, sounds_for(model, source))


TASK = Task("speech-to-text", MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES, prepare)
