"""Models with an encoder and a decoder, as the two graphs that optimum and transformers.js run.

Those pass the encoder's result to every step, with empty caches at first. So the decoder computes
cross-attention's keys and values for the positions that are not cached yet, and returns just those:
all of them in the first step, and none later. That needs no branch, and each weight once.
"""

from __future__ import annotations

import copy

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput
from transformers.utils import ModelOutput

from onnxsmith.exporter.frontend import isolated
from onnxsmith.hub.layout import DECODER, ENCODER
from onnxsmith.hub.parts import (
    BATCH,
    PAST_WIDTH,
    SEQUENCE,
    Example,
    Part,
    Tensors,
    warn_of_limit,
)
from onnxsmith.hub.transformers.checkpoints.loading import Checkpoint
from onnxsmith.hub.transformers.decoding.caches import added_to, cache_of, tensors_of
from onnxsmith.hub.transformers.decoding.cross_attention import CrossAttentions
from onnxsmith.hub.transformers.decoding.decoders import (
    NEW,
    ROWS,
    add_past,
    as_present,
    cache_keyword,
    filled,
    split_inputs,
    states_after,
)
from onnxsmith.hub.transformers.inputs.examples import example_for, random_tokens
from onnxsmith.hub.transformers.inputs.sample_prompts import prompt_example
from onnxsmith.hub.transformers.outputs import uncached
from onnxsmith.verifier.decoding import ENCODER_MASK, PAST_PREFIX

_ENCODED, _HIDDEN = "encoder_sequence_length", "last_hidden_state"


def encoder_decoder(checkpoint: Checkpoint, last_logits: bool) -> list[Part]:
    model, source = checkpoint.model, prompt_example(checkpoint) or example_for(checkpoint)
    graphs = _Graphs(model, last_logits)
    states = states_after(checkpoint, graphs.start, source.inputs)
    hidden, mask = states.pop(_HIDDEN), states.pop(ENCODER_MASK, None)
    if mask is None:
        mask = source.inputs.get("attention_mask")
    else:
        graphs.learn_encoded_class(source.inputs)
        mask = torch.ones(mask.shape, dtype=torch.long)
        mask[-1, 1:][-2:] = 0
    example, varies = Example(), any(len(axes) > 1 for axes in source.axes.values())
    example.add("input_ids", random_tokens(model, ROWS, NEW), {0: BATCH, 1: SEQUENCE})
    if mask is not None:
        label = _ENCODED if mask.shape[1] == hidden.shape[1] else "encoder_input_length"
        example.add(ENCODER_MASK, mask, {0: BATCH} | ({1: label} if varies else {}))
    axes = {0: BATCH} | ({1: _ENCODED} if varies else {})
    example.add("encoder_hidden_states", filled(hidden), axes)
    add_past(example, states)
    # optimum takes the heads to share the hidden size between them, which T5's need not. Its
    # empty caches then have another head size, and a session would refuse them for a fixed axis.
    width = graphs.config.hidden_size
    if any(x.ndim == 4 and x.shape[1] * x.shape[3] != width for x in states.values()):
        graphs.head_sizes = {name: x.shape[-1] for name, x in states.items()}
        for name, x in states.items():
            example.axes[PAST_PREFIX + name][x.ndim - 1] = PAST_WIDTH
    if not states:
        warn_of_limit("its decoder keeps no cache, so each step reads the whole text")
    elif not checkpoint.is_streamed and not graphs.runs_on(example.inputs):
        graphs.learn_axes(example.inputs)
        if not graphs.runs_on(example.inputs):  # some take several tokens only in a first step
            example.inputs["input_ids"] = random_tokens(model, ROWS, 1)
    return [Part(ENCODER, model, graphs.encode, source), Part(DECODER, model, graphs.step, example)]


class _Encoded(BaseModelOutput):
    """An encoder's result, without the extras that some models pass on, such as router logits."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


class _Graphs:
    """The functions that become the two graphs."""

    def __init__(self, model: PreTrainedModel, last_logits: bool) -> None:
        self._model, self._last_logits = model, last_logits
        self._cross_attentions = CrossAttentions(model)
        self._encoded_class: type[ModelOutput] = _Encoded
        self.config = model.config.get_text_config(decoder=True)
        self.head_sizes: dict[str, int] = {}  # of the caches whose last axis is dynamic

    def encode(self, inputs: Tensors) -> Tensors:
        encoded = self._run_encoder(inputs)
        # An encoder that shortens its input may return the mask to go with that.
        mask = getattr(encoded, "attention_mask", None)
        return {_HIDDEN: encoded[_HIDDEN]} | ({} if mask is None else {ENCODER_MASK: mask.long()})

    def learn_encoded_class(self, inputs: Tensors) -> None:
        """Given any other class than its encoder's own, a model may shorten the mask again."""
        with isolated(), torch.no_grad():
            encoded = self._run_encoder(inputs)
        self._encoded_class = type(encoded)

    def _run_encoder(self, inputs: Tensors) -> ModelOutput:
        """Some models prepare their encoder's input, so the whole one is run."""
        model = self._model
        results: list[ModelOutput] = []

        def keep(_: torch.nn.Module, __: object, result: ModelOutput) -> None:
            results.append(copy.copy(result))
            results[-1][_HIDDEN] = result[0].clone()  # a decoder may write to it

        with model.get_encoder().register_forward_hook(keep):
            whole = model(**inputs, decoder_input_ids=_first_token(inputs), **uncached(model))
        return results[-1] if results else BaseModelOutput(whole.encoder_last_hidden_state)

    def start(self, inputs: Tensors) -> Tensors:
        """The encoder's outputs, and those of the decoder's first step."""
        encoded = self.encode(inputs)
        first = {"input_ids": _first_token(inputs), "encoder_hidden_states": encoded[_HIDDEN]}
        if (mask := encoded.get(ENCODER_MASK, inputs.get("attention_mask"))) is not None:
            first[ENCODER_MASK] = mask
        return encoded | self.step(first)

    def learn_axes(self, inputs: Tensors) -> None:
        """Run a first step, to see how cross-attention orders its axes."""
        first = split_inputs(inputs)[0]
        length = first["encoder_hidden_states"].shape[1]
        with self._cross_attentions.finding_axes(length), isolated(), torch.no_grad():
            self.step(first)

    def runs_on(self, inputs: Tensors) -> bool:
        try:
            with isolated(), torch.no_grad():
                self.step(inputs)
        except Exception:
            return False
        return True

    def step(self, inputs: Tensors) -> Tensors:
        plain, past = split_inputs(inputs)
        if self.head_sizes:
            past = {name: x.view(*x.shape[:-1], self.head_sizes[name]) for name, x in past.items()}
        own, crossed = (cache_of(self.config, past, side) for side in ("decoder.", "encoder."))
        cache = EncoderDecoderCache(own, crossed)
        cache.is_updated = dict.fromkeys(cache.is_updated, False)  # so each layer appends to it
        encoded = self._encoded_class(last_hidden_state=plain["encoder_hidden_states"].clone())
        encoded.attention_mask = mask = plain.get(ENCODER_MASK)
        arguments = {cache_keyword(self._model) or "cache": cache, "use_cache": True}
        arguments |= {"decoder_input_ids": plain["input_ids"], "encoder_outputs": encoded}
        arguments |= {} if mask is None else {"attention_mask": mask}
        with self._cross_attentions.skipping(crossed.get_seq_length()):
            result = self._model(**arguments)
        logits = result.logits[:, -1:] if self._last_logits else result.logits
        if not any(isinstance(x, Cache) for x in result.values()):  # it is not made to keep one
            return {"logits": logits}
        cached = tensors_of(own, "decoder.") | added_to(crossed, "encoder.")
        return {"logits": logits} | as_present(_by_layer(cached))


def _first_token(inputs: Tensors) -> torch.Tensor:
    return torch.zeros(next(iter(inputs.values())).shape[0], 1, dtype=torch.long)


def _by_layer(cached: Tensors) -> Tensors:
    """optimum feeds a cache by position: each layer's own tensors, and then those it crosses."""
    return dict(sorted(cached.items(), key=lambda item: int(item[0].partition(".")[0])))
