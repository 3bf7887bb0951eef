"""Speech recognizers that generate their text. Audio-language models have their own task."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from transformers import AutoModelForSpeechSeq2Seq, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES

from ..building import saved_model
from ..encoder_decoders import pair_configs, same_decoding
from ..shrinking import tiny_configs
from ..sounds import sounds_for
from ..trial import Check, Task
from . import audio_text_to_text

_SETTINGS = {
    "moonshine_streaming": {"num_key_value_heads": 8},  # which its config has no default for
    "seamless_m4t": {"max_source_positions": 256},  # verification tries a longer sound too
}


def configs(name: str) -> Iterator[PreTrainedConfig]:
    if name == "speech-encoder-decoder":
        return pair_configs(name, "wav2vec2", "bert")
    return tiny_configs(name, **_SETTINGS.get(name, {}))


def prepare(config: PreTrainedConfig, source: Path) -> Check:
    model = saved_model(AutoModelForSpeechSeq2Seq, config, source)
    return same_decoding(model, sounds_for(model, source))


_NAMES = audio_text_to_text.others_of(MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES)
TASK = Task("speech-to-text", _NAMES, prepare, configs)
