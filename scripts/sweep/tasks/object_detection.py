"""Object detectors."""

from __future__ import annotations

from pathlib import Path

from transformers import AutoModelForObjectDetection, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES

from .. import dense_prediction
from ..trial import Check, Task


def prepare(config: PreTrainedConfig, source: Path) -> Check:
    return dense_prediction.prepare(AutoModelForObjectDetection, config, source)


TASK = Task(
    "object-detection", MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES, prepare, dense_prediction.configs
)
