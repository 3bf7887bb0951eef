"""Running the graphs of an exported folder a step at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from onnxsmith import ops
from onnxsmith.diagnostics import HubError
from onnxsmith.hub.layout import Graphs, find_graphs
from onnxsmith.ir.tensors import Array

PAST_PREFIX, PRESENT_PREFIX = "past_key_values.", "present."
ENCODER_MASK = "encoder_attention_mask"
_optimized_session = partial(ops.Session, optimize=True)


def positions(mask: Array) -> Array:
    """The position of each token, not counting padding."""
    return np.maximum(mask.cumsum(-1) - 1, 0)


class Decoding:
    """One batch on its way through a decoder. It carries the cache from each step to the next."""

    def __init__(
        self,
        place: Path | Graphs,
        inputs: Mapping[str, Array],
        load: Callable[[Path], ops.Session] = _optimized_session,
    ) -> None:
        self._fixed: dict[str, Array] = {}
        graphs = place if isinstance(place, Graphs) else find_graphs(place)
        if graphs.encoder:
            encoder = load(graphs.encoder)
            self._keep(encoder, encoder.run(_feeds(encoder, inputs)))
            self._fixed["encoder_hidden_states"] = self._fixed["last_hidden_state"]
            if "attention_mask" in inputs:
                self._fixed.setdefault(ENCODER_MASK, inputs["attention_mask"])
        self._session = session = load(graphs.decoder)
        rows = len(next(iter(inputs.values())))
        self._ids = self._mask = np.zeros((rows, 0), np.int64)
        self._is_stepwise = session.tensor_input(session.input_names[0])[1][-1:] == [1]
        caches = [name for name in session.input_names if name.startswith(PAST_PREFIX)]
        self._fixed = {name: _empty_cache(session, name, rows) for name in caches} | self._fixed
        self._has_cache = bool(caches)
        self._masks_the_past = any(name.endswith("key") for name in self._fixed) or not caches

    def step(self, ids: Array, mask: Array | None = None) -> Array:
        """The logits after these further tokens, as [batch, vocabulary]."""
        mask = np.ones_like(ids) if mask is None else mask
        if self._is_stepwise and (count := ids.shape[1]) > 1:
            return [*map(self.step, np.hsplit(ids, count), np.hsplit(mask, count))][-1]
        self._ids, self._mask = np.hstack([self._ids, ids]), np.hstack([self._mask, mask])
        new = slice(-ids.shape[1] if self._has_cache else None, None)
        given = {
            "input_ids": self._ids[:, new],
            "attention_mask": self._mask if self._masks_the_past else self._mask[:, new],
            "position_ids": positions(self._mask)[:, new],
        }
        self._keep(self._session, self._session.run(_feeds(self._session, self._fixed | given)))
        return self._fixed.pop("logits")[:, -1]

    @property
    def length(self) -> int:
        """How many tokens of each row it has taken."""
        return self._ids.shape[1]

    @property
    def takes_padding(self) -> bool:
        return "attention_mask" in self._session.input_names

    def _keep(self, session: ops.Session, results: list[Array]) -> None:
        for name, result in zip(session.output_names, results):
            if ".encoder." in name and not result.size:  # the first step has computed it all
                continue
            self._fixed[name.replace(PRESENT_PREFIX, PAST_PREFIX)] = result


def _feeds(session: ops.Session, available: Mapping[str, Array]) -> dict[str, Array]:
    if lacking := [name for name in session.input_names if name not in available]:
        raise HubError("bad-call", f"the inputs lack {', '.join(lacking)}")
    return {name: available[name] for name in session.input_names}


def _empty_cache(session: ops.Session, name: str, rows: int) -> Array:
    dtype, shape = session.tensor_input(name)
    sizes = [size if isinstance(size, int) else 0 for size in shape[1:]]
    return np.zeros((rows, *sizes), dtype.numpy())
