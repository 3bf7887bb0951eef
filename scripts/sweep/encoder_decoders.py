"""The check of an encoder and its decoder: steps with a cache, against one run without."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import PreTrainedModel

from .building import tokens
from .checking import Graph, Tensors, next_cache, require_close, require_informative
from .trial import Check

_ENDS = (2, 3, 4, 5, 11)  # of the steps: a prompt, single tokens, then several at once


def same_decoding(model: PreTrainedModel, calls: Sequence[Tensors]) -> Check:
    """`calls` are inputs for the encoder."""
    targets = [tokens(len(next(iter(inputs.values()))), _ENDS[-1]) for inputs in calls]
    wanted = [
        model(**inputs, decoder_input_ids=ids, use_cache=False).logits
        for inputs, ids in zip(calls, targets)
    ]
    require_informative(*wanted)

    def check(folder: Path) -> None:
        encoder = Graph(folder / "encoder_model.onnx")
        decoder = Graph(folder / "decoder_model_merged.onnx")
        for inputs, ids, logits in zip(calls, targets, wanted):
            require_close("logits", _decode(encoder, decoder, inputs, ids), logits)

    return check


def _decode(encoder: Graph, decoder: Graph, inputs: Tensors, ids: torch.Tensor) -> torch.Tensor:
    encoded = encoder.run(inputs)
    feeds = decoder.empty_cache(len(ids))
    if "attention_mask" in inputs:
        feeds["encoder_attention_mask"] = inputs["attention_mask"]
    feeds |= encoded | {"encoder_hidden_states": encoded["last_hidden_state"]}
    logits = []
    for piece in ids.tensor_split(_ENDS[:-1], dim=1):
        outputs = decoder.run(feeds | {"input_ids": piece})
        feeds |= next_cache(outputs)
        logits.append(outputs["logits"])
    return torch.cat(logits, 1)
