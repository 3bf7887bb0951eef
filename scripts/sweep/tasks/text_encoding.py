"""Plain encoders of text, with no head."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import transformers
from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES

from ..building import padded_text, saved_model
from ..shrinking import shrunk
from ..single_graphs import same_outputs
from ..trial import Check, Task


def configs(name: str) -> Iterator[PreTrainedConfig]:
    """Those of the listed class, which may be the text part of the architecture alone."""
    class_name = MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES[name]
    for config in shrunk(getattr(transformers, class_name).config_class()):
        config.architectures, config.is_encoder_decoder = [class_name], False
        yield config


def prepare(config: PreTrainedConfig, source: Path) -> Check:
    kind = getattr(transformers, config.architectures[0])
    loader = SimpleNamespace(from_config=kind._from_config, from_pretrained=kind.from_pretrained)
    model = saved_model(loader, config, source)
    longest = min(70, getattr(config, "max_position_embeddings", None) or 70)
    return same_outputs(model, [padded_text(3, 19), padded_text(1, longest)], ["last_hidden_state"])


# The checkpoint names its class, which for T5 and its kin is the encoder alone.
TASK = Task(None, MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES, prepare, configs)
