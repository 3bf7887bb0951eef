"""A checkpoint's preprocessors, and the noise that stands for data."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import transformers

from onnxsmith.hub.fetching import read_json
from onnxsmith.hub.parts import Tensors
from onnxsmith.hub.transformers.checkpoints.loading import Checkpoint


def has_preprocessor(checkpoint: Checkpoint) -> bool:
    names = "preprocessor_config.json", "processor_config.json"
    return any(read_json(checkpoint.folder / name) for name in names)


def load_preprocessor(auto_class: Any, checkpoint: Checkpoint) -> Any:
    return auto_class.from_pretrained(
        checkpoint.folder, trust_remote_code=checkpoint.trust_remote_code
    )


def tensors_of(batch: transformers.BatchFeature) -> Tensors:
    return {name: value for name, value in batch.items() if isinstance(value, torch.Tensor)}


def noise(*shape: int) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(shape).standard_normal(shape, np.float32))
