"""The drift of a model that generates, measured a token at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from onnxsmith import ops
from onnxsmith.exporter.frontend import to_numpy
from onnxsmith.hub.examples import random_tokens, tokenizer_of
from onnxsmith.hub.generation import Decoding
from onnxsmith.hub.layout import Graphs
from onnxsmith.hub.loading import Checkpoint
from onnxsmith.hub.parts import Part
from onnxsmith.ir.tensors import Array
from onnxsmith.verifier.drift import Meter

TEXT = """\
The ferry left the harbour at seven, an hour before the fog lifted. Most of the passengers stayed \
below, where it was warm, and drank coffee from paper cups. "Did you lock the door?" she asked. \
"I thought you had the key," he said.
Water boils at a lower temperature on a mountain than at sea level, because the air presses on it \
less. That is why rice takes longer to cook there.
To find the largest number in a list, keep the first one, compare it with each of the others in \
turn, and replace it whenever you meet a larger one."""
_MOST_TOKENS = 128


def compare_decoding(
    checkpoint: Checkpoint, first: Part, floats: Graphs, reduced: Graphs, provider: str | None
) -> tuple[Meter, str]:
    """Both models are fed the same tokens, whatever they would have chosen.

    `reduced` runs on the `provider`. Returns how they differ, and a description of those tokens.
    """
    model, tokenizer = checkpoint.model, tokenizer_of(checkpoint)
    config = model.config.get_text_config(decoder=True)
    limits = (
        getattr(config, name, 0) for name in ("max_position_embeddings", "max_target_positions")
    )
    count = min([_MOST_TOKENS, *(limit for limit in limits if limit and limit > 0)])
    if tokenizer is None:
        ids = random_tokens(model, 1, count).numpy()
    else:
        ids = np.array([tokenizer(TEXT).input_ids[:count]])
    inputs: dict[str, Array] = {name: to_numpy(x[:1]) for name, x in first.example.inputs.items()}
    if "input_ids" in inputs:
        inputs |= {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    load = functools.partial(ops.Session, optimize=True, provider=provider)
    steps = [_stepper(Decoding(floats, inputs)), _stepper(Decoding(reduced, inputs, load))]
    meter = Meter(is_language=True)
    for token in ids.T:
        meter.add(steps, token[None])
    basis = f"{ids.size} {'random tokens' if tokenizer is None else 'tokens of text'}"
    return meter, f"{basis}, with {provider}" if provider else basis


def _stepper(decoding: Decoding) -> Callable[[Array], list[Array]]:
    def step(token: Array) -> list[Array]:
        return [decoding.step(token)]

    return step
