"""The inputs of a decoder that reads embeddings, of which some stand for pictures or sounds.

An encoder has one of two forms. It returns rows such as `image_features`, which take the places
that the call marks in `image_placeholders`. Or it takes `inputs_embeds`, and returns them as
`merged_embeds`, with any other inputs of the decoder for the whole prompt.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from onnxsmith import ops
from onnxsmith.diagnostics import HubError
from onnxsmith.ir.tensors import Array

EMBEDS, FEATURES, PLACEHOLDERS = "inputs_embeds", "_features", "_placeholders"
MERGED_EMBEDS = "merged_embeds"
OPTIONAL = "optional_"  # how an axis is named that is empty if the processor leaves its input out
TOKEN_TYPES = "token_type_ids"  # how the names of such inputs end
_OF_TEXT = ("input_ids", "attention_mask", "position_ids", EMBEDS)


def is_of_text(name: str) -> bool:
    """Whether a prompt has this input even without pictures and sounds."""
    return name in _OF_TEXT or name.endswith(TOKEN_TYPES)


def feeds_for(session: ops.Session, available: Mapping[str, Array]) -> dict[str, Array]:
    if lacking := [name for name in session.input_names if name not in available]:
        raise HubError("bad-call", f"the inputs lack {', '.join(lacking)}")
    return {name: available[name] for name in session.input_names}


class EmbeddedText:
    """A prompt and the tokens after it. `sessions` are those of the encoders and the embedding.

    `wanted` has the type and the width of the decoder's further inputs for each token.
    """

    def __init__(
        self,
        sessions: Sequence[ops.Session],
        inputs: Mapping[str, Array],
        wanted: Mapping[str, Array],
    ) -> None:
        *encoders, self._embedder = sessions
        ids = inputs["input_ids"]
        self._length, self._positions = ids.shape[1], inputs.get("position_ids")
        self._prompt = {EMBEDS: self._embedded(ids)}
        for name, blank in wanted.items():
            if name in inputs:
                self._prompt[name] = inputs[name].astype(blank.dtype)
            elif not name.endswith(TOKEN_TYPES):
                self._prompt[name] = np.zeros((*ids.shape, *blank.shape), blank.dtype)
        for encoder in encoders:
            if any(name in inputs and not is_of_text(name) for name in encoder.input_names):
                self._encode(encoder, inputs)

    def inputs(self, ids: Array, start: int) -> dict[str, Array]:
        """For the tokens from `start` on, of all the `ids` so far."""
        rows, end = ids.shape
        later = ids[:, max(start, self._length) :]
        found = {}
        for name, prompt in self._prompt.items():
            rest = np.zeros((rows, later.shape[1], *prompt.shape[2:]), prompt.dtype)
            if name == EMBEDS and later.size:
                rest = self._embedded(later)
            found[name] = np.concatenate([prompt[:, start:end], rest], 1)
        if (positions := self._positions) is not None:
            following = positions[..., -1:] + np.arange(
                1, end - self._length + 1, dtype=positions.dtype
            )
            found["position_ids"] = np.concatenate([positions, following], -1)[..., start:end]
        return found

    def _embedded(self, ids: Array) -> Array:
        return self._embedder.run({"input_ids": ids})[0]

    def _encode(self, encoder: ops.Session, inputs: Mapping[str, Array]) -> None:
        embeds = self._prompt[EMBEDS]
        results = dict(zip(encoder.output_names, _run(encoder, {**inputs, EMBEDS: embeds})))
        self._prompt[EMBEDS] = results.pop(MERGED_EMBEDS, embeds)
        for name, result in results.items():
            if name in self._prompt:  # each encoder leaves zeros where the others have their values
                self._prompt[name] = self._prompt[name] + result
                continue
            kind = name.removesuffix(FEATURES)
            places = inputs[kind + PLACEHOLDERS]
            if places.sum() != len(result):
                message = f"the prompt has {places.sum()} {kind} tokens for {len(result)} features"
                raise HubError("bad-call", message, fix="make the inputs with the processor")
            embeds[places] = result


def _run(encoder: ops.Session, inputs: dict[str, Array]) -> list[Array]:
    for name in encoder.input_names:
        dtype, shape = encoder.tensor_input(name)
        if name in inputs and name.endswith("mask"):
            inputs[name] = inputs[name].astype(dtype.numpy(), copy=False)
        elif name not in inputs and str(shape[0]).startswith(OPTIONAL):
            sizes = [size if isinstance(size, int) else 1 for size in shape[1:]]
            inputs[name] = np.zeros([0, *sizes], dtype.numpy())
    feeds = feeds_for(encoder, inputs)
    takes_one_row = all(encoder.tensor_input(name)[1][0] == 1 for name in feeds)
    if not takes_one_row or len(counts := {len(x) for x in feeds.values()}) > 1:
        return encoder.run(feeds)
    rows = ({name: x[row : row + 1] for name, x in feeds.items()} for row in range(counts.pop()))
    return [np.concatenate(results) for results in zip(*map(encoder.run, rows))]
