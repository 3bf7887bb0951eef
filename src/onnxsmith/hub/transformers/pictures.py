"""Example pictures: two batches that differ in every size that the model lets vary."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import transformers

from onnxsmith.hub.parts import Tensors
from onnxsmith.hub.transformers.loading import Checkpoint
from onnxsmith.hub.transformers.preprocessors import (
    has_preprocessor,
    load_preprocessor,
    noise,
    tensors_of,
)

_PICTURES = ([(96, 128)] * 2, [(160, 96)] * 3)


def image(checkpoint: Checkpoint) -> Iterable[Tensors]:
    random, config = np.random.default_rng(0), checkpoint.model.config
    if has_preprocessor(checkpoint) or hasattr(config, "pretrained_cfg"):
        processor = load_preprocessor(transformers.AutoImageProcessor, checkpoint)
        batches = [[random.integers(0, 256, (*x, 3), np.uint8) for x in b] for b in _PICTURES]
        return [tensors_of(processor(images=batch, return_tensors="pt")) for batch in batches]
    for part in ("vision_config", "encoder"):
        config = getattr(config, part, None) or config
    size = getattr(config, "image_size", None)
    sizes = [tuple(np.broadcast_to(size, 2))] * 2 if size else [(96, 128), (160, 96)]
    channels = getattr(config, "num_channels", 3)
    return [{"pixel_values": noise(n, channels, *size)} for n, size in enumerate(sizes, 2)]
