"""Transformers' caches as flat tensors, named `N.key`, `N.value` and so on."""

from __future__ import annotations

from typing import Any

from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionCacheLayerMixin,
)

from onnxsmith.hub.examples import Tensors

_STATES = ("conv_state", "recurrent_state")


class _Layer(DynamicLayer):
    """Keeps every position, so that all layers share one length. The mask applies any window."""

    def get_seq_length(self) -> int:
        return self.keys.shape[-2] if self.is_initialized else 0  # no branch for an empty cache


def cache_of(config: Any, tensors: Tensors, side: str = "") -> DynamicCache:
    """A cache that holds `tensors`. `side` is "encoder." or "decoder." where a model has both."""
    cache = DynamicCache(config=config)
    # A config may count the encoder's layers, where the decoder has more.
    count = 1 + max((int(name.partition(".")[0]) for name in tensors), default=-1)
    cache.layers += [_Layer() for _ in range(len(cache.layers), count)]
    cache.layer_class_to_replicate = _Layer
    for index, layer in enumerate(cache.layers):
        if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
            layer = cache.layers[index] = _Layer()
        if (keys := tensors.get(f"{index}.{side}key")) is not None:
            layer.keys, layer.values = keys, tensors[f"{index}.{side}value"]
            layer.device, layer.is_initialized = keys.device, True
        for name, kind, number in _states(layer):
            if (state := tensors.get(f"{index}.{side}{name}")) is not None:
                layer.lazy_initialization(**{kind: state}, state_idx=number)
                getattr(layer, kind)[number] = state.clone()  # the model writes to it
                layer.has_previous_state[number] = True
    return cache


def tensors_of(cache: Any, side: str = "") -> Tensors:
    tensors: Tensors = {}
    for index, layer in enumerate(cache.layers):
        held = {"key": getattr(layer, "keys", None), "value": getattr(layer, "values", None)}
        held |= {name: getattr(layer, kind)[number] for name, kind, number in _states(layer)}
        tensors |= {f"{index}.{side}{name}": x for name, x in held.items() if x is not None}
    return tensors


def _states(layer: Any) -> list[tuple[str, str, int]]:
    """The name, attribute and number of each state of fixed size, as recurrent layers have."""
    count = layer.number_of_states if isinstance(layer, LinearAttentionCacheLayerMixin) else 0
    return [(f"{name}{n or ''}", f"{name}s", n) for name in _STATES for n in range(count)]
