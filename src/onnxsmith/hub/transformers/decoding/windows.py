"""Sliding windows, whose layers keep only the positions that a later token can see.

Consumers read the length of the past from the first layer's cache, so that one keeps them all.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from transformers.cache_utils import Cache

from onnxsmith.hub.parts import PAST, PAST_WINDOW
from onnxsmith.hub.transformers.decoding.cache_layouts import CacheLayout
from onnxsmith.hub.transformers.decoding.caches import AttentionLayer


def trim_windows(layout: CacheLayout) -> None:
    """Give the keys and values of those layers a limit, and an axis of their own."""
    for index, layer in _sliding_layers(layout.outline).items():
        names, first = [f"{index}.key", f"{index}.value"], layout.first_along(PAST)
        if first is None or first[0] in names:
            continue
        layer.limit = layer.sliding_window - 1
        for name in names:
            *outer, length, width = (blank := layout.blanks[name]).shape
            layout.axes[name][len(outer)] = f"{PAST_WINDOW}_{layer.sliding_window}"
            layout.blanks[name] = replace(blank, shape=(*outer, min(length, layer.limit), width))


def place_windows(cache: object, past: int) -> None:
    """Tell each sliding layer which of the `past` positions it holds, and which to show."""
    layers = _sliding_layers(cache).values()
    held = {x.sliding_window: x.keys.shape[-2] for x in layers if x.limit is not None}
    for window, length in held.items():
        torch._check(length <= past)
        torch._check(length >= torch.sym_min(past, window - 1))
    for layer in layers:
        layer.dropped = past - layer.keys.shape[-2]
        layer.unread = past - held.get(layer.sliding_window, past)


def _sliding_layers(cache: object) -> dict[int, AttentionLayer]:
    return {
        index: layer
        for index, layer in enumerate(cache.layers if isinstance(cache, Cache) else ())
        if isinstance(layer, AttentionLayer)
        and layer.is_sliding
        and layer.is_initialized
        and layer.sliding_window > 1
    }
