"""Image classifiers."""

from __future__ import annotations

from pathlib import Path

from transformers import AutoModelForImageClassification, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

from ..building import pictures, saved_model
from ..single_graphs import same_outputs
from ..trial import Check, Task


def prepare(config: PreTrainedConfig, source: Path) -> Check:
    model = saved_model(AutoModelForImageClassification, config, source)
    vision = getattr(config, "vision_config", config)
    return same_outputs(model, [pictures(vision, rows) for rows in (3, 1)])


TASK = Task("image-classification", MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES, prepare)
