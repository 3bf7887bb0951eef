"""Models with an encoder and a decoder, as the two graphs that optimum and transformers.js run.

Those pass the encoder's result to every step, with empty caches at first. So the decoder computes
cross-attention's keys and values for the positions that are not cached yet, and returns just those:
all of them in the first step, and none later. That needs no branch, and each weight once.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from transformers.cache_utils import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput
from transformers.utils import ModelOutput

from onnxsmith.hub.layout import DECODER, ENCODER
from onnxsmith.hub.parts import BATCH, PAST_WIDTH, SEQUENCE, Example, Part, Tensors
from onnxsmith.hub.transformers.caches import added_to, cache_of, tensors_of
from onnxsmith.hub.transformers.decoders import (
    NEW,
    ROWS,
    add_past,
    as_present,
    cache_keyword,
    filled,
    split_inputs,
    states_after,
)
from onnxsmith.hub.transformers.examples import example_for, random_tokens
from onnxsmith.hub.transformers.loading import Checkpoint
from onnxsmith.verifier.decoding import ENCODER_MASK, PAST_PREFIX

_ENCODED = "encoder_sequence_length"
# The names under which transformers' attention layers take the encoder's result.
_ENCODER_STATES = ("key_value_states", "encoder_hidden_states")


def encoder_decoder(checkpoint: Checkpoint, last_logits: bool) -> list[Part]:
    model, source = checkpoint.model, example_for(checkpoint)
    config = model.config.get_text_config(decoder=True)
    keyword, readers = cache_keyword(model) or "cache", _cross_attentions(model)

    def run(own: DynamicCache, crossed: DynamicCache, **inputs: object) -> ModelOutput:
        cache = EncoderDecoderCache(own, crossed)
        cache.is_updated = dict.fromkeys(cache.is_updated, False)  # so each layer appends to it
        return model(**inputs, **{keyword: cache}, use_cache=True)

    def start(inputs: Tensors) -> Tensors:
        rows = next(iter(inputs.values())).shape[0]
        own, crossed = cache_of(config, {}), cache_of(config, {})
        encoded: list[ModelOutput] = []
        with model.get_encoder().register_forward_hook(lambda _, __, out: encoded.append(out)):
            first = torch.zeros(rows, 1, dtype=torch.long)
            result = run(own, crossed, **inputs, decoder_input_ids=first)
        hidden = {"logits": result.logits, "last_hidden_state": result.encoder_last_hidden_state}
        # An encoder that shortens its input may return the mask to go with that.
        if encoded and (mask := getattr(encoded[-1], "attention_mask", None)) is not None:
            hidden[ENCODER_MASK] = mask.long()
        cached = tensors_of(own, "decoder.") | tensors_of(crossed, "encoder.")
        return hidden | as_present(_by_layer(cached))

    def encode(inputs: Tensors) -> Tensors:
        outputs = start(inputs)
        return {x: outputs[x] for x in ("last_hidden_state", ENCODER_MASK) if x in outputs}

    def step(inputs: Tensors) -> Tensors:
        plain, past = split_inputs(inputs)
        if is_misjudged:
            past = {name: x.view(*x.shape[:-1], states[name].shape[-1]) for name, x in past.items()}
        own, crossed = cache_of(config, past, "decoder."), cache_of(config, past, "encoder.")
        encoded = BaseModelOutput(plain["encoder_hidden_states"])
        encoded.attention_mask = mask = plain.get(ENCODER_MASK)
        masks = {} if mask is None else {"attention_mask": mask}
        with _skipping(readers, crossed.get_seq_length()):
            ids = plain["input_ids"]
            result = run(own, crossed, decoder_input_ids=ids, encoder_outputs=encoded, **masks)
        logits = result.logits[:, -1:] if last_logits else result.logits
        cached = tensors_of(own, "decoder.") | added_to(crossed, "encoder.")
        return {"logits": logits} | as_present(_by_layer(cached))

    states = states_after(checkpoint, start, source.inputs)
    hidden, example = states.pop("last_hidden_state"), Example()
    varies = any(len(axes) > 1 for axes in source.axes.values())
    example.add("input_ids", random_tokens(model, ROWS, NEW), {0: BATCH, 1: SEQUENCE})
    mask = source.inputs.get("attention_mask")
    if (shortened := states.pop(ENCODER_MASK, None)) is not None:
        mask = torch.ones(shortened.shape, dtype=torch.long)
        mask[-1, 1:][-2:] = 0
    if mask is not None:
        label = _ENCODED if mask.shape[1] == hidden.shape[1] else "encoder_input_length"
        example.add(ENCODER_MASK, mask, {0: BATCH} | ({1: label} if varies else {}))
    axes = {0: BATCH} | ({1: _ENCODED} if varies else {})
    example.add("encoder_hidden_states", filled(hidden), axes)
    add_past(example, states)
    # optimum takes the heads to share the hidden size between them, which T5's need not. Its
    # empty caches then have another head size, and a session would refuse them for a fixed axis.
    is_misjudged = any(
        x.ndim == 4 and x.shape[1] * x.shape[3] != config.hidden_size for x in states.values()
    )
    for name in states if is_misjudged else ():
        example.axes[PAST_PREFIX + name][states[name].ndim - 1] = PAST_WIDTH
    return [Part(ENCODER, model, encode, source), Part(DECODER, model, step, example)]


def _by_layer(cached: Tensors) -> Tensors:
    """optimum feeds a cache by position: each layer's own tensors, and then those it crosses."""
    return dict(sorted(cached.items(), key=lambda item: int(item[0].partition(".")[0])))


def _cross_attentions(module: torch.nn.Module) -> dict[torch.nn.Module, str]:
    """The innermost modules that take the encoder's result, each with its name for that."""
    found: dict[torch.nn.Module, str] = {}
    for child in module.children():
        found |= _cross_attentions(child)
    taken = inspect.signature(module.forward).parameters
    name = next((name for name in _ENCODER_STATES if name in taken), None)
    return found if found or name is None else {module: name}


@contextmanager
def _skipping(readers: dict[torch.nn.Module, str], count: int) -> Iterator[None]:
    """Within the block, the `readers` see the encoder's result without its first positions."""

    def skip(
        module: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[tuple[object, ...], dict[str, object]]:
        call = inspect.signature(module.forward).bind(*args, **kwargs)
        if (states := call.arguments.get(readers[module])) is not None:
            call.arguments[readers[module]] = states.narrow(1, count, states.shape[1] - count)
        return call.args, call.kwargs

    with ExitStack() as stack:
        for module in readers:
            stack.enter_context(module.register_forward_pre_hook(skip, with_kwargs=True))
        yield
