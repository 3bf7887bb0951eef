"""Running a decoder a step at a time, by the names that exporters give its inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from onnxsmith import ops
from onnxsmith.ir import Model
from onnxsmith.ir.tensors import Array
from onnxsmith.verifier.embedding import EMBEDS, EmbeddedText, feeds_for

PAST_PREFIX, PRESENT_PREFIX = "past_key_values.", "present."
ENCODER_MASK = "encoder_attention_mask"
# In a call of an encoder and its decoder: the tokens that the decoder is to read.
TARGET_IDS = "decoder_input_ids"
_TEXT_INPUTS = frozenset({"input_ids", "attention_mask", "position_ids"})
_FEWEST_TOKENS = 256  # in a vocabulary; fewer logits are those of classes


def positions(mask: Array) -> Array:
    """The position of each token, not counting padding."""
    return np.maximum(mask.cumsum(-1) - 1, 0)


def vocabulary_size(model: Model) -> int | None:
    """How many tokens the output `logits` scores at each position, if it does."""
    for value in model.graph.outputs:
        size = value.shape[2] if value.shape and len(value.shape) == 3 else None
        if value.name == "logits" and isinstance(size, int) and size >= _FEWEST_TOKENS:
            return size
    return None


def is_decoder(model: Model) -> bool:
    """Whether a `Stepper` can run the model on tokens alone."""
    names = {value.name or "" for value in model.graph.inputs if value.default is None}
    others = {name for name in names if not name.startswith(PAST_PREFIX)}
    has_logits = any(value.name == "logits" for value in model.graph.outputs)
    return has_logits and {"input_ids"} <= others <= _TEXT_INPUTS


def tokens_of(call: Mapping[str, Array]) -> tuple[Array, Array]:
    """The ids that the decoder reads in a call, and their mask."""
    if TARGET_IDS in call:
        return call[TARGET_IDS], np.ones_like(call[TARGET_IDS])
    return call["input_ids"], call.get("attention_mask", np.ones_like(call["input_ids"]))


class Stepper:
    """One batch on its way through a decoder. It carries the cache from each step to the next.

    `sessions` are the decoder's, after that of an encoder which reads `inputs`, if there is one.
    A decoder that takes embeddings comes after the sessions of an `EmbeddedText`.
    """

    def __init__(self, sessions: Sequence[ops.Session], inputs: Mapping[str, Array]) -> None:
        self._fixed: dict[str, Array] = {}
        *encoders, session = sessions
        self._embedded = None
        if EMBEDS in session.input_names:
            self._embedded, encoders = EmbeddedText(encoders, inputs, _token_blanks(session)), []
        for encoder in encoders:
            self._keep(encoder, encoder.run(feeds_for(encoder, inputs)))
            self._fixed["encoder_hidden_states"] = self._fixed["last_hidden_state"]
            if "attention_mask" in inputs:
                self._fixed.setdefault(ENCODER_MASK, inputs["attention_mask"])
        self._session = session
        rows = len(inputs.get("input_ids", next(iter(inputs.values()))))
        self._ids = self._mask = np.zeros((rows, 0), np.int64)
        self.is_stepwise = session.tensor_input(session.input_names[0])[1][1:2] == [1]
        caches = [name for name in session.input_names if name.startswith(PAST_PREFIX)]
        self._fixed = {name: _empty_cache(session, name, rows) for name in caches} | self._fixed
        self.has_cache = bool(caches)
        self._masks_the_past = not caches or any(0 in self._fixed[x].shape for x in caches)

    def step(self, ids: Array, mask: Array | None = None) -> Array:
        """The logits after these further tokens, as [batch, vocabulary]."""
        return self.logits(ids, np.ones_like(ids) if mask is None else mask)[:, -1]

    def logits(self, ids: Array, mask: Array) -> Array:
        """Those at as many of these further tokens as the graph gives."""
        if self.is_stepwise and (count := ids.shape[1]) > 1:
            return [*map(self.logits, np.hsplit(ids, count), np.hsplit(mask, count))][-1]
        self._keep(self._session, self._session.run(self.feeds(ids, mask)))
        return self._fixed.pop("logits")

    def feeds(self, ids: Array, mask: Array) -> dict[str, Array]:
        """Take further tokens, and give the decoder's inputs for them."""
        self._ids, self._mask = np.hstack([self._ids, ids]), np.hstack([self._mask, mask])
        new = slice(-ids.shape[1] if self.has_cache else None, None)
        given = {
            "input_ids": self._ids[:, new],
            "attention_mask": self._mask if self._masks_the_past else self._mask[:, new],
            "position_ids": positions(self._mask)[:, new],
        }
        if self._embedded:
            given |= self._embedded.inputs(self._ids, self.length - given["input_ids"].shape[1])
        return feeds_for(self._session, self._fixed | given)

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


def needs_stepper(models: Sequence[Model], call: Mapping[str, Array]) -> bool:
    """Whether `call` holds tokens, and not all that a graph takes."""
    required = (value.name for value in models[0].graph.inputs if value.default is None)
    return len(models) > 1 or (is_decoder(models[0]) and not all(x in call for x in required))


def score_tokens(sessions: Sequence[ops.Session], call: Mapping[str, Array]) -> Array:
    """The logits after each token of a call that is not padding, as [tokens, vocabulary]."""
    (ids, mask), stepper = tokens_of(call), Stepper(sessions, call)
    logits = None if stepper.is_stepwise else stepper.logits(ids, mask)
    if logits is None or logits.shape[1] != ids.shape[1]:  # it gives only the last position's
        stepper, count = Stepper(sessions, call), ids.shape[1]
        logits = np.stack([*map(stepper.step, np.hsplit(ids, count), np.hsplit(mask, count))], 1)
    return logits[mask != 0]


def _token_blanks(session: ops.Session) -> dict[str, Array]:
    """One token's part of each input that the decoder takes beside its text and its cache."""
    blanks = {}
    for name in session.input_names:
        if name not in (*_TEXT_INPUTS, EMBEDS) and not name.startswith(PAST_PREFIX):
            dtype, shape = session.tensor_input(name)
            blanks[name] = np.zeros([int(size or 0) for size in shape[2:]], dtype.numpy())
    return blanks


def _empty_cache(session: ops.Session, name: str, rows: int) -> Array:
    dtype, shape = session.tensor_input(name)
    sizes = [size if isinstance(size, int) else 0 for size in shape[1:]]
    return np.zeros((rows, *sizes), dtype.numpy())
