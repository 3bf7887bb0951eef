"""The layers of transformers' caches, made fit for a graph, and their flat tensors."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import PreTrainedConfig
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
)

from onnxsmith.exporter.frontend import slots_of
from onnxsmith.hub.parts import Tensors

_STOCK_UPDATES = (DynamicLayer.update, DynamicSlidingWindowLayer.update)


class AttentionLayer(DynamicLayer):
    """Keys and values without a branch on their length. By default it keeps and shows them all."""

    dropped = 0  # how many of the first positions it no longer holds
    unread = 0  # how many of them attention is not given, which is at least as many
    limit: int | None = None  # how many positions it keeps

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *args: object, **kwargs: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self._added = {"key": keys, "value": values}
        keys, values = DynamicLayer.update(self, keys, values)
        start = self.unread - self.dropped
        if self.limit is not None:
            self.keys, self.values = keys[..., -self.limit :, :], values[..., -self.limit :, :]
            self.dropped += keys.shape[-2] - self.keys.shape[-2]
        elif self.is_sliding:
            return keys[..., start:, :], values[..., start:, :]
        return keys, values

    def get_seq_length(self) -> int:
        return self.dropped + self.keys.shape[-2] if self.is_initialized else 0

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() - self.unread + query_length, self.unread


class SequentialLayer(LinearAttentionLayer):
    """Asks for the state after each token, so the model has to go on from the one that it has."""

    def update_recurrent_state(
        self, states: torch.Tensor | list[torch.Tensor], state_idx: int = 0, **kwargs: object
    ) -> torch.Tensor:
        last = states if isinstance(states, torch.Tensor) else states[-1]
        self.recurrent_states[state_idx] = last
        return last


@contextmanager
def token_by_token(cache: object, count: int) -> Iterator[None]:
    """Within the block, each recurrent layer of the cache is sequential, for `count` tokens."""
    layers = [x for x in getattr(cache, "layers", ()) if type(x) is LinearAttentionLayer]
    for layer in layers:
        layer.__class__ = SequentialLayer
        layer.activate_past_recording(recurrent_states_to_keep=count)
    yield
    for layer in layers:
        layer.crop(0)  # while it records, a convolution's state grows


@functools.cache
def _with_attention_layer(kind: type[DynamicLayer]) -> type[AttentionLayer]:
    """A layer may hold more than keys and values, and keeps its own methods for that."""
    # A `_layer_type` would register it for every model. The tracer skips the default module.
    return type(
        kind.__name__, (AttentionLayer, kind), {"_layer_type": None, "__module__": __name__}
    )


def adapt(cache: Cache) -> None:
    """Make an `AttentionLayer` of each layer that appends its keys in the usual way."""
    for layer in cache.layers:
        if getattr(type(layer), "update", None) in _STOCK_UPDATES:
            kind: type = type(layer)
            layer.__class__ = _with_attention_layer(kind)
    cache.layer_class_to_replicate = AttentionLayer


def cache_of(config: PreTrainedConfig, tensors: Tensors, side: str = "") -> DynamicCache:
    """A cache of these keys and values. `side` is "encoder." or "decoder." where there are both."""
    cache = DynamicCache(config=config)
    # A config may count the encoder's layers, where the decoder has more.
    count = 1 + max((int(name.partition(".")[0]) for name in tensors), default=-1)
    cache.layers += [AttentionLayer() for _ in range(len(cache.layers), count)]
    adapt(cache)
    for index, layer in enumerate(cache.layers):
        for name, slot in slots_of(layer).items():
            if (tensor := tensors.get(f"{index}.{side}{name}")) is not None:
                slot.write(layer, tensor)
                layer.device, layer.is_initialized = tensor.device, True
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
        for name, tensor in getattr(layer, "_added", {}).items()
    }
