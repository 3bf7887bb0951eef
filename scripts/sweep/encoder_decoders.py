"""The check of an encoder and its decoder, against the logits of transformers' own `generate`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from transformers import (
    CONFIG_MAPPING,
    GenerationConfig,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
)

from .building import tokens
from .checking import Graph, Tensors, next_cache, require_close, require_informative
from .shrinking import tiny_configs
from .trial import Check

_START, _PROMPT, _STEPS = 1, 3, 9


def pair_configs(model_type: str, encoder: str, decoder: str) -> Iterator[PreTrainedConfig]:
    """For a class that joins any encoder to any decoder."""
    for pair in zip(tiny_configs(encoder), tiny_configs(decoder)):
        yield CONFIG_MAPPING[model_type].from_encoder_decoder_configs(*pair)


def same_decoding(model: PreTrainedModel, calls: Sequence[Tensors]) -> Check:
    """`calls` are inputs for the encoder."""
    results = [_generate(model, inputs) for inputs in calls]
    require_informative(*(logits for _, logits in results))

    def check(folder: Path) -> None:
        encoder = Graph(folder / "encoder_model.onnx")
        decoder = Graph(folder / "decoder_model_merged.onnx")
        for inputs, (ids, wanted) in zip(calls, results):
            for step, got in enumerate(_decode(encoder, decoder, inputs, ids)):
                require_close(f"the logits of step {step + 1}", got, wanted[:, step])

    return check


def _generate(model: PreTrainedModel, inputs: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
    """A text, and the logits of each step. It is random, as tiny models repeat themselves."""
    forced = tokens(len(next(iter(inputs.values()))), _PROMPT + _STEPS)
    forced[:, 0] = _START
    model.generation_config = GenerationConfig(decoder_start_token_id=_START)
    result = GenerationMixin.generate(
        model,
        **inputs,
        decoder_input_ids=forced[:, :_PROMPT],
        max_new_tokens=_STEPS,
        prefix_allowed_tokens_fn=lambda row, text: [int(forced[row, len(text)])],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return result.sequences, torch.stack(result.logits, 1)


def _decode(
    encoder: Graph, decoder: Graph, inputs: Tensors, ids: torch.Tensor
) -> Iterator[torch.Tensor]:
    """The logits after the prompt, and after each further token of `ids`."""
    encoded, cache = encoder.run(inputs), decoder.empty_cache(len(ids))
    feeds = encoded | {"encoder_hidden_states": encoded["last_hidden_state"]}
    if "attention_mask" in inputs:
        feeds.setdefault("encoder_attention_mask", inputs["attention_mask"])
    start = 0
    for end in range(_PROMPT, _PROMPT + _STEPS):
        outputs = decoder.run(feeds | cache | {"input_ids": ids[:, start:end]})
        if cache:
            cache, start = cache | next_cache(outputs), end
        yield outputs["logits"][:, -1]
