"""Speech recognizers that score each frame."""

from __future__ import annotations

from pathlib import Path

from transformers import AutoModelForCTC, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CTC_MAPPING_NAMES

from ..building import saved_model
from ..single_graphs import same_outputs
from ..sounds import sounds_for
from ..trial import Check, Task


def prepare(config: PreTrainedConfig, source: Path) -> Check:
    model = saved_model(AutoModelForCTC, config, source)
    return same_outputs(model, sounds_for(model, source))


TASK = Task("ctc", MODEL_FOR_CTC_MAPPING_NAMES, prepare)
