"""The caches of transformers as containers: where each keeps its tensors, and under what names."""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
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

_FULL_WINDOW = (
    "a full sliding window does not show how many tokens came before it: "
    "pass a DynamicCache() without a config, which keeps every position"
)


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
    others = {CachePart(name): held for name, held in _other_tensors(cache, {"layers"}).items()}

    def rebuild(values: Sequence[object]) -> object:
        layers, rest = list(values[: len(cache.layers)]), values[len(cache.layers) :]
        _count_positions(layers)
        return copy_with(cache, {"layers": layers, **dict(zip(map(str, others), rest))})

    children: dict[Key, object] = dict(enumerate(cache.layers))
    return Branch(children | others, rebuild)


def _other_tensors(owner: object, known: Collection[str]) -> dict[str, object]:
    return {
        name: held
        for name, held in vars(owner).items()
        if name not in known and not name.startswith("_") and holds_tensor(held)
    }


def _count_positions(layers: Sequence[CacheLayerMixin]) -> None:
    """A sliding window counts what it has seen, which is no input. A whole layer shows it."""
    filled = [x for x in layers if getattr(x, "keys", None) is not None and x.keys.ndim > 1]
    counting = [x for x in filled if type(getattr(x, "cumulative_length", None)) is int]
    whole = next((x for x in filled if not hasattr(x, "cumulative_length")), None)
    for layer in counting:
        layer.cumulative_length = (layer if whole is None else whole).keys.shape[-2]
        if whole is None and (window := getattr(layer, "sliding_window", None)):
            torch._check(layer.cumulative_length < window - 1, lambda: _FULL_WINDOW)


@register("transformers", "CacheLayerMixin")
@register("transformers", "LinearAttentionCacheLayerMixin")
def _layer(layer: CacheLayerMixin) -> Branch:
    slots = slots_of(layer)
    known = {slot.attribute for slot in slots.values()}
    slots |= {name: Slot(name) for name in _other_tensors(layer, known)}

    def rebuild(values: Sequence[object]) -> object:
        made = copy.copy(layer)
        for name, held in vars(layer).items():
            if isinstance(held, dict):  # of states or flags, which the model writes to
                setattr(made, name, dict(held))
        for slot, value in zip(slots.values(), values):
            slot.write(made, value)
        return made

    children: dict[Key, object] = {
        CachePart(name): slot.read(layer) for name, slot in slots.items()
    }
    return Branch(children, rebuild)
