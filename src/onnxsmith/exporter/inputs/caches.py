"""The caches of transformers as containers: where each keeps its tensors, and under what names."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from onnxsmith.exporter.inputs.containers import (
    Branch,
    CachePart,
    Key,
    copy_with,
    holds_tensor,
    register,
)
from onnxsmith.exporter.torch_internals import torch

if TYPE_CHECKING:
    from transformers.cache_utils import Cache, CacheLayerMixin, EncoderDecoderCache


class Slot(NamedTuple):
    """Where a layer keeps a tensor: in an attribute, or under `number` in a dict there."""

    attribute: str
    number: int | None = None

    def read(self, layer: CacheLayerMixin) -> torch.Tensor | None:
        held = getattr(layer, self.attribute)
        return held if self.number is None else held[self.number]

    def write(self, layer: CacheLayerMixin, value: object) -> None:
        if self.number is None:
            setattr(layer, self.attribute, value)
        else:
            getattr(layer, self.attribute)[self.number] = value


def slots_of(layer: CacheLayerMixin) -> dict[str, Slot]:
    """A layer's keys, values and recurrent states, by their names in a graph."""
    slots = {"key": Slot("keys"), "value": Slot("values")} if hasattr(layer, "keys") else {}
    for kind in ("conv_state", "recurrent_state"):
        states = getattr(layer, f"{kind}s", None)
        for number in states if isinstance(states, dict) else ():
            slots[f"{kind}{number or ''}"] = Slot(f"{kind}s", number)
    return slots


@register("transformers", "EncoderDecoderCache")
def _encoder_decoder_cache(cache: EncoderDecoderCache) -> Branch:
    is_updated = dict(cache.is_updated)

    def rebuild(halves: Sequence[object]) -> object:
        attributes = dict(zip(("self_attention_cache", "cross_attention_cache"), halves))
        return copy_with(cache, attributes | {"is_updated": dict(is_updated)})

    halves = cache.self_attention_cache, cache.cross_attention_cache
    return Branch(dict(zip(("decoder", "encoder"), halves)), rebuild)


@register("transformers", "Cache")
def _cache(cache: Cache) -> Branch:
    return Branch(dict(enumerate(cache.layers)), lambda new: copy_with(cache, {"layers": new}))


@register("transformers", "CacheLayerMixin")
@register("transformers", "LinearAttentionCacheLayerMixin")
def _layer(layer: CacheLayerMixin) -> Branch:
    slots = slots_of(layer)
    known = {slot.attribute for slot in slots.values()}
    for name, value in vars(layer).items():
        if name not in known and not name.startswith("_") and holds_tensor(value):
            slots[name] = Slot(name)

    def rebuild(values: Sequence[object]) -> object:
        made = copy.copy(layer)
        for name, held in vars(layer).items():
            if isinstance(held, dict):  # of states or flags, which the model writes to
                setattr(made, name, dict(held))
        for slot, value in zip(slots.values(), values):
            slot.write(made, value)
        # A sliding window counts what it has seen. What it still holds is all that an input shows.
        keys = getattr(made, "keys", None)
        if type(getattr(layer, "cumulative_length", None)) is int and keys is not None:
            made.cumulative_length = keys.shape[-2] if keys.ndim > 1 else 0
        return made

    children: dict[Key, object] = {
        CachePart(name): slot.read(layer) for name, slot in slots.items()
    }
    return Branch(children, rebuild)
