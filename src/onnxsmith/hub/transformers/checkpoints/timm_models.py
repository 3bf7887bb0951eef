"""Checkpoints that timm saved. timm loads them, and transformers' wrapper gives their interface.

The wrapper's own loading leaves out settings from which timm builds the model.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from onnxsmith.hub.fetching import read_json, write_json


def is_timms(settings: Mapping[str, object]) -> bool:
    return "pretrained_cfg" in settings and "model_type" not in settings


def load_timm(
    folder: Path,
    wrapper: type[transformers.PreTrainedModel],
    config: transformers.PreTrainedConfig,
) -> transformers.PreTrainedModel:
    import timm

    has_head = wrapper is transformers.TimmWrapperForImageClassification
    options = {} if has_head else {"num_classes": 0}
    network = timm.create_model(f"local-dir:{folder.absolute()}", pretrained=True, **options)
    # The examples take their size from these. The image processor always gives three channels.
    input_size = timm.data.resolve_model_data_config(network)["input_size"]
    config.num_channels, *config.image_size = input_size
    del config.pretrained_cfg
    config.model_args = None
    with torch.device("meta"):
        model = wrapper(config)
    model.timm_model = network
    return model.eval()


def add_labels(config: transformers.PreTrainedConfig, folder: Path) -> None:
    """Put `id2label` in the folder's config. timm leaves ImageNet's labels out of it."""
    settings: dict[str, Any] = read_json(folder / "config.json")
    names = settings.get("label_names") or config.id2label
    described = settings.get("label_descriptions") or {}
    numbered = names.items() if isinstance(names, dict) else enumerate(names)
    labels = {str(number): described.get(name, name) for number, name in numbered}
    write_json(folder / "config.json", settings | {"id2label": labels})
