"""Example pictures: two batches that differ in every size that the model lets vary."""

from __future__ import annotations

import inspect
from collections.abc import Iterable

import numpy as np
import torch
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
_FRAMES = (4, 5)
_FINEST_STRIDE = 8  # of the features that a detector picks its queries from
_CELLS_IN_A_TILE = 4  # along a side. A backbone's strides and windows mostly divide that


def image(checkpoint: Checkpoint) -> Iterable[Tensors]:
    model = checkpoint.model
    taken = inspect.signature(model.forward).parameters
    if "pixel_values" not in taken:
        return _videos(model.config)
    if has_preprocessor(checkpoint) or hasattr(model.config, "pretrained_cfg"):
        batches = _processed(checkpoint)
    else:
        shapes = enumerate(_shapes(model.config), 2)
        batches = [{"pixel_values": noise(rows, *shape)} for rows, shape in shapes]
    for batch in batches if "task_inputs" in taken else ():  # the tokens that name a task
        shape = len(batch["pixel_values"]), model.config.task_seq_len
        batch["task_inputs"] = torch.from_numpy(np.random.default_rng(0).integers(0, 100, shape))
    return batches


def _processed(checkpoint: Checkpoint) -> list[Tensors]:
    random = np.random.default_rng(0)
    processor = load_preprocessor(transformers.AutoImageProcessor, checkpoint)
    batches = [[random.integers(0, 256, (*x, 3), np.uint8) for x in b] for b in _PICTURES]
    return [tensors_of(processor(images=batch, return_tensors="pt")) for batch in batches]


def _videos(config: transformers.PreTrainedConfig) -> list[Tensors]:
    return [
        {"pixel_values_videos": noise(rows, frames, *shape)}
        for rows, frames, shape in zip((2, 3), _FRAMES, _shapes(config))
    ]


def _shapes(config: transformers.PreTrainedConfig) -> list[tuple[int, ...]]:
    """The channels, the height and the width of two pictures, as far as a config tells them."""
    for part in ("prompt_encoder_config", "vision_config", "encoder"):
        config = getattr(config, part, None) or config
    channels = getattr(config, "num_channels", 3)
    if size := getattr(config, "image_size", None):
        return [(channels, *np.broadcast_to(size, 2))] * 2
    patch = getattr(getattr(config, "backbone_config", None), "patch_size", None)
    tile = _CELLS_IN_A_TILE * max(patch if isinstance(patch, int) else 0, _FINEST_STRIDE)
    height, width = 3, 4
    while height * width * _CELLS_IN_A_TILE**2 < (getattr(config, "num_queries", None) or 0):
        height, width = height + 1, width + 1
    return [(channels, height * tile, width * tile), (channels, (width + 1) * tile, height * tile)]
