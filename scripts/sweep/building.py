"""Tiny checkpoints, and texts to give them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from .checking import Tensors
from .shrinking import ORDINARY_TOKENS

_MOST_WEIGHTS = 70_000_000


def saved_model(auto_class: Any, config: PreTrainedConfig, folder: Path) -> PreTrainedModel:
    """A model with random weights, as it loads from `folder`."""
    config.architectures = config.architectures or []  # which picks one of several classes
    with torch.device("meta"):
        count = auto_class.from_config(config).num_parameters()
    if count > _MOST_WEIGHTS:
        raise ValueError(f"it does not shrink below {count:,} weights")
    model = auto_class.from_config(config).float()
    for weight in model.parameters():  # some start as zeros, which hide faults and tie
        if weight.is_floating_point():
            weight.data += 0.02 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return auto_class.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def tokens(*shape: int) -> torch.Tensor:
    return torch.randint(ORDINARY_TOKENS.start, ORDINARY_TOKENS.stop, shape)


def padded_text(rows: int = 3, length: int = 19, left: bool = False) -> Tensors:
    """The second row, if there is one, is shorter than the others."""
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[1:2, 2 * length // 3 :] = 0
    mask = mask.flip(1) if left else mask
    return {"input_ids": tokens(rows, length) * mask, "attention_mask": mask}


def pictures(config: PreTrainedConfig, rows: int) -> Tensors:
    """Of the size that the config names."""
    size = np.broadcast_to(getattr(config, "image_size", None) or 224, 2).tolist()
    return {"pixel_values": torch.randn(rows, 3, *size)}
