"""Example pictures: two batches that differ in every size that the model lets vary."""

from __future__ import annotations

import inspect
from collections.abc import Iterable

import numpy as np
import torch
import transformers

from onnxsmith.hub.parts import Tensors
from onnxsmith.hub.transformers.checkpoints.loading import Checkpoint
from onnxsmith.hub.transformers.inputs.preprocessors import (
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
    model, config = checkpoint.model, _vision_config(checkpoint.model.config)
    taken = inspect.signature(model.forward).parameters
    # A model without patches may name a number of frames for another of its tasks.
    has_patches = hasattr(config, "patch_size") or hasattr(config, "tubelet_size")
    frames = getattr(config, "num_frames", None) if has_patches else None
    if "flattened_patches" in taken:  # which only a processor can make
        return _processed(checkpoint, None)
    if "pixel_values" not in taken:
        return _random("pixel_values_videos", config, [(frames or x,) for x in _FRAMES])
    if has_preprocessor(checkpoint) or hasattr(model.config, "pretrained_cfg"):
        batches = _processed(checkpoint, frames)
    else:
        batches = _random("pixel_values", config, [(frames,) if frames else ()] * 2)
    for batch in batches if "task_inputs" in taken else ():  # the tokens that name a task
        shape = len(batch["pixel_values"]), model.config.task_seq_len
        batch["task_inputs"] = torch.from_numpy(np.random.default_rng(0).integers(0, 100, shape))
    return batches


def _vision_config(config: transformers.PreTrainedConfig) -> transformers.PreTrainedConfig:
    for part in ("prompt_encoder_config", "vision_config", "image_config", "encoder"):
        config = getattr(config, part, None) or config
    return config


def _processed(checkpoint: Checkpoint, frames: int | None) -> list[Tensors]:
    """With `frames`, each item is a video of that length."""
    random = np.random.default_rng(0)
    processor = load_preprocessor(transformers.AutoImageProcessor, checkpoint)

    def item(size: tuple[int, int]) -> object:
        pictures = list(random.integers(0, 256, (frames or 1, *size, 3), np.uint8))
        return pictures if frames else pictures[0]

    return [tensors_of(processor(list(map(item, x)), return_tensors="pt")) for x in _PICTURES]


def _random(
    name: str, config: transformers.PreTrainedConfig, frames: list[tuple[int, ...]]
) -> list[Tensors]:
    shapes = zip((2, 3), frames, _shapes(config))
    return [{name: noise(rows, *length, *shape)} for rows, length, shape in shapes]


def _shapes(config: transformers.PreTrainedConfig) -> list[tuple[int, ...]]:
    """The channels, the height and the width of two pictures, as far as a config tells them."""
    channels = getattr(config, "num_channels", 3)
    if size := getattr(config, "image_size", None):
        return [(channels, *np.broadcast_to(size, 2))] * 2
    patch = getattr(getattr(config, "backbone_config", None), "patch_size", None)
    tile = _CELLS_IN_A_TILE * max(patch if isinstance(patch, int) else 0, _FINEST_STRIDE)
    height, width = 3, 4
    while height * width * _CELLS_IN_A_TILE**2 < (getattr(config, "num_queries", None) or 0):
        height, width = height + 1, width + 1
    return [(channels, height * tile, width * tile), (channels, (width + 1) * tile, height * tile)]
