"""Semantic, instance, panoptic and universal segmentation."""

from __future__ import annotations

from pathlib import Path

import transformers
from transformers import PreTrainedConfig

from .. import dense_prediction
from ..trial import Check, Task

# An architecture that is in several of these lists has the same class in each.
_AUTO_CLASSES = {
    name: auto_class
    for kind in ("Image", "Semantic", "Instance", "Universal")
    for auto_class in [getattr(transformers, f"AutoModelFor{kind}Segmentation")]
    for name in auto_class._model_mapping._model_mapping
}


def prepare(config: PreTrainedConfig, source: Path) -> Check:
    return dense_prediction.prepare(_AUTO_CLASSES[config.model_type], config, source)


TASK = Task("image-segmentation", _AUTO_CLASSES, prepare, dense_prediction.configs)
