"""Transformers' caches as flat tensors, named `N.key`, `N.value` and so on."""

from __future__ import annotations

import torch
from transformers import PreTrainedConfig
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from onnxsmith.exporter.frontend import slots_of
from onnxsmith.hub.parts import Tensors


class _Layer(DynamicLayer):
    """Keeps every position, so that all layers share one length. The mask applies any window."""

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *args: object, **kwargs: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.added = {"key": keys, "value": values}
        return super().update(keys, values, *args, **kwargs)

    def get_seq_length(self) -> int:
        return self.keys.shape[-2] if self.is_initialized else 0  # no branch for an empty cache


def cache_of(config: PreTrainedConfig, tensors: Tensors, side: str = "") -> DynamicCache:
    """A cache that holds `tensors`. `side` is "encoder." or "decoder." where a model has both."""
    cache = DynamicCache(config=config)
    # A config may count the encoder's layers, where the decoder has more.
    count = 1 + max((int(name.partition(".")[0]) for name in tensors), default=-1)
    cache.layers += [_Layer() for _ in range(len(cache.layers), count)]
    cache.layer_class_to_replicate = _Layer
    for index, layer in enumerate(cache.layers):
        if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
            layer = cache.layers[index] = _Layer()
        for name, slot in slots_of(layer).items():
            if (tensor := tensors.get(f"{index}.{side}{name}")) is None:
                continue
            if slot.number is None:
                slot.write(layer, tensor)
                layer.device, layer.is_initialized = tensor.device, True
            else:
                layer.lazy_initialization(**{slot.attribute: tensor}, state_idx=slot.number)
                slot.write(layer, tensor.clone())  # the model writes to it
                layer.has_previous_state[slot.number] = True
    return cache


def tensors_of(cache: DynamicCache, side: str = "") -> Tensors:
    return {
        f"{index}.{side}{name}": tensor
        for index, layer in enumerate(cache.layers)
        for name, slot in slots_of(layer).items()
        if (tensor := slot.read(layer)) is not None
    }


def added_to(cache: DynamicCache, side: str) -> Tensors:
    """The keys and values of each layer's last update."""
    return {
        f"{index}.{side}{name}": tensor
        for index, layer in enumerate(cache.layers)
        for name, tensor in getattr(layer, "added", {}).items()
    }
