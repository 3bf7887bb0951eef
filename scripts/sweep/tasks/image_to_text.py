"""Vision encoder-decoders, as the pairs that published checkpoints have."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from transformers import AutoModelForImageTextToText, PreTrainedConfig

from ..building import pictures, saved_model
from ..encoder_decoders import pair_configs, same_decoding
from ..trial import Check, Task

_PAIRS = ("beit+roberta", "deit+trocr", "donut-swin+mbart", "swin+bert", "vit+gpt2", "vit+trocr")


def configs(name: str) -> Iterator[PreTrainedConfig]:
    return pair_configs("vision-encoder-decoder", *name.split("+"))


def prepare(config: PreTrainedConfig, source: Path) -> Check:
    model = saved_model(AutoModelForImageTextToText, config, source)
    return same_decoding(model, [pictures(config.encoder, rows) for rows in (3, 1)])


TASK = Task("image-to-text", _PAIRS, prepare, configs)
