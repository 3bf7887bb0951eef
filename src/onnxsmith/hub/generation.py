"""Greedy generation with the graphs of an exported folder, to try them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxsmith import ops
from onnxsmith.diagnostics import HubError
from onnxsmith.hub.fetching import read_json, reading
from onnxsmith.ir.tensors import Array

MODEL, ENCODER, DECODER = "model.onnx", "encoder_model.onnx", "decoder_model.onnx"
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
        folder: Path,
        inputs: Mapping[str, Array],
        load: Callable[[Path], ops.Session] = _optimized_session,
    ) -> None:
        self._fixed: dict[str, Array] = {}
        has_encoder = (folder / ENCODER).is_file()
        if has_encoder:
            encoder = load(folder / ENCODER)
            self._keep(encoder, encoder.run(_feeds(encoder, inputs)))
            self._fixed["encoder_hidden_states"] = self._fixed["last_hidden_state"]
            if "attention_mask" in inputs:
                self._fixed.setdefault(ENCODER_MASK, inputs["attention_mask"])
        self._session = session = load(folder / (DECODER if has_encoder else MODEL))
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
    def takes_padding(self) -> bool:
        return "attention_mask" in self._session.input_names

    def _keep(self, session: ops.Session, results: list[Array]) -> None:
        for name, result in zip(session.output_names, results):
            self._fixed[name.replace(PRESENT_PREFIX, PAST_PREFIX)] = result


def generate(
    folder: str | os.PathLike[str],
    inputs: str | Sequence[str] | Mapping[str, Any],
    max_new_tokens: int = 32,
    *,
    trust_remote_code: bool = False,
) -> Any:
    """Continue a text or a list of texts, and return the new text in the same form.

    `inputs` may also be what a tokenizer or processor returns, padded on the left for a model
    without an encoder. The result is then an array of the new tokens, padded after each row's end.
    """
    folder = Path(folder)
    if not (folder / MODEL).is_file() and not (folder / DECODER).is_file():
        raise HubError("model-not-found", f"{folder} holds no exported model")
    if isinstance(inputs, Mapping):
        return _greedy(folder, {k: np.asarray(x) for k, x in inputs.items()}, max_new_tokens)
    import transformers

    from onnxsmith.hub.loading import quietly

    with quietly(), reading(folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust_remote_code
        )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    side = "right" if (folder / ENCODER).is_file() else "left"
    texts = [inputs] if isinstance(inputs, str) else list(inputs)
    batch = tokenizer(texts, padding=True, padding_side=side, return_tensors="np")
    tokens = _greedy(folder, dict(batch), max_new_tokens)
    texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    return texts[0] if isinstance(inputs, str) else texts


def _greedy(folder: Path, inputs: dict[str, Array], count: int) -> Array:
    settings = read_json(folder / "generation_config.json") or read_json(folder / "config.json")
    settings = {key: value for key, value in settings.items() if value is not None}
    decoding, mask = Decoding(folder, inputs), None
    if (folder / ENCODER).is_file():
        ids = inputs.get("decoder_input_ids")
        ids = _opening(decoding, settings, len(next(iter(inputs.values())))) if ids is None else ids
    else:
        ids, mask = inputs["input_ids"], inputs.get("attention_mask")
        if not ids.size or (mask is not None and not mask[:, -1].all()):
            raise HubError("bad-call", "each prompt must have a token, and any padding on the left")
        if mask is not None and not mask.all() and not decoding.takes_padding:
            raise HubError("bad-call", "this model has no attention_mask, so it takes no padding")
    ends = np.atleast_1d(settings.get("eos_token_id", []))
    padding = settings.get("pad_token_id", ends[0] if ends.size else 0)
    tokens, done = np.zeros((len(ids), 0), np.int64), np.zeros(len(ids), bool)
    while tokens.shape[1] < count and not done.all():
        logits = decoding.step(ids, mask)
        logits[:, settings.get("suppress_tokens", [])] = -np.inf
        if not tokens.size:
            logits[:, settings.get("begin_suppress_tokens", [])] = -np.inf
            logits[:, settings.get("forced_bos_token_id", [])] = np.inf
        if tokens.shape[1] == count - 1:
            logits[:, settings.get("forced_eos_token_id", [])] = np.inf
        ids, mask = np.where(done, padding, logits.argmax(-1))[:, None], None
        tokens, done = np.hstack([tokens, ids]), done | np.isin(ids[:, 0], ends)
    return tokens


def _opening(decoding: Decoding, settings: dict[str, Any], rows: int) -> Array:
    """Feed the tokens that every output starts with, but for the last, which is returned.

    Where the settings leave one open, such as the language of a recording, the model picks it.
    """
    start = settings.get("decoder_start_token_id", settings.get("bos_token_id"))
    if start is None:
        raise HubError("bad-call", "the model names no first token", fix="pass decoder_input_ids")
    forced = [token for _, token in settings.get("forced_decoder_ids", [])]
    if (plain := settings.get("no_timestamps_token_id")) not in (None, *forced):
        forced.append(plain)
    ids = np.full((rows, 1), start)
    for token in forced:
        logits = decoding.step(ids)
        choices = [*settings.get("lang_to_id", {}).values()] or range(logits.shape[-1])
        allowed = np.array(choices if token is None else [token])
        ids = allowed[logits[:, allowed].argmax(-1)][:, None]
    return ids


def _feeds(session: ops.Session, available: Mapping[str, Array]) -> dict[str, Array]:
    if lacking := [name for name in session.input_names if name not in available]:
        raise HubError("bad-call", f"the inputs lack {', '.join(lacking)}")
    return {name: available[name] for name in session.input_names}


def _empty_cache(session: ops.Session, name: str, rows: int) -> Array:
    dtype, shape = session.tensor_input(name)
    sizes = [size if isinstance(size, int) else 0 for size in shape[1:]]
    return np.zeros((rows, *sizes), dtype.numpy())
