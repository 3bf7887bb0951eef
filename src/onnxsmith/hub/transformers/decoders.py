"""Decoders: one graph for the prompt and for each later step."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from onnxsmith.diagnostics import HubError
from onnxsmith.exporter.frontend import isolated
from onnxsmith.hub.layout import MODEL
from onnxsmith.hub.parts import (
    BATCH,
    PAST,
    PAST_ENCODED,
    SEQUENCE,
    Example,
    Function,
    Part,
    Tensors,
    warn_of_limit,
)
from onnxsmith.hub.transformers.caches import cache_of, tensors_of
from onnxsmith.hub.transformers.examples import parameters_of, random_tokens
from onnxsmith.hub.transformers.loading import Checkpoint
from onnxsmith.hub.transformers.outputs import outputs_of, require_trained, uncached
from onnxsmith.verifier.decoding import PAST_PREFIX, PRESENT_PREFIX, positions

# The example's sizes: batch, cached positions and new ones.
ROWS, _OLD, NEW = 2, 5, 3

Call = Callable[..., ModelOutput]


class NewTokens(NamedTuple):
    """The tokens of an example step, for which a decoder's inputs are to be made."""

    mask: torch.Tensor  # of the cached and the new tokens, padded on the left
    positions: torch.Tensor  # of the new ones, as [batch, new]
    axes: dict[int, str]  # the dynamic ones of `positions`
    mask_axes: dict[int, str]


def decoder_only(checkpoint: Checkpoint, last_logits: bool) -> list[Part]:
    model, taken = checkpoint.model, parameters_of(checkpoint.model)
    if checkpoint.dynamic_axes:
        raise HubError("bad-call", "each axis of a decoder that can vary is dynamic already")
    if others := [name for name in ("pixel_values", "input_features") if name in taken]:
        warn_of_limit(f"it takes text alone, without {' or '.join(others)}")

    def inputs_for(new: NewTokens) -> Example:
        example = Example()
        example.add("input_ids", random_tokens(model, *new.positions.shape), new.axes)
        if "attention_mask" in taken:
            example.add("attention_mask", new.mask, new.mask_axes)
        if "position_ids" in taken:
            example.add("position_ids", new.positions, new.axes)
        return example

    return [cached_decoder(checkpoint, MODEL, inputs_for, last_logits)]


def cached_decoder(
    checkpoint: Checkpoint,
    file: str,
    inputs_for: Callable[[NewTokens], Example],
    last_logits: bool,
    call: Call | None = None,
) -> Part:
    """A step of decoding: the inputs that `inputs_for` makes and a past give logits and a cache.

    `call` stands for the model. It gets those inputs, the cache and `use_cache` as keywords.
    """
    model = checkpoint.model
    keyword, config = cache_keyword(model), model.config.get_text_config(decoder=True)

    def step(inputs: Tensors) -> Tensors:
        plain, past = split_inputs(inputs)
        if keyword is None:
            return logits_of(model, last_logits, call, **plain, **uncached(model))
        cache = cache_of(config, past)
        logits = logits_of(model, last_logits, call, **plain, **{keyword: cache}, use_cache=True)
        return logits | as_present(tensors_of(cache))

    def single_step(inputs: Tensors) -> Tensors:
        """Padding must leave the recurrent states alone, which a decoding model does not expect."""
        outputs = step(inputs)
        for name, old in as_present(split_inputs(inputs)[1]).items():
            if "state" in name and "attention_mask" in inputs:
                is_real = inputs["attention_mask"][:, -1].bool().view(-1, *[1] * (old.ndim - 1))
                outputs[name] = torch.where(is_real, outputs[name], old)
        return outputs

    def prompt(states: Tensors, new: int) -> Example:
        old = _OLD if any(name.endswith("key") for name in states) else 0
        mask = torch.ones(ROWS, old + new, dtype=torch.long)
        mask[-1, : min(2, old + new - 1)] = 0
        axes = {0: BATCH} | ({1: SEQUENCE} if new > 1 else {})
        total = {1: f"{PAST}+{axes.get(1, 1)}"} if old else {}
        places = torch.from_numpy(positions(mask.numpy())[:, old:])
        example = inputs_for(NewTokens(mask, places, axes, axes | total))
        add_past(example, states)
        return example

    if keyword is None:
        warn_of_limit("it has no cache of a standard kind, so each step reads the whole text")
    states = _states_of_one_token(checkpoint, step, prompt({}, 1).inputs)
    if states is None:
        states = states_after(checkpoint, step, prompt({}, NEW).inputs)
    is_recurrent = any("state" in name for name in states)
    single = Part(file, model, single_step, prompt(states, 1)) if is_recurrent else None
    if single and _ignores_a_state(step, prompt(states, NEW).inputs):
        warn_of_limit("it takes one token a call, as the model ignores its state when given more")
        return single
    return Part(file, model, step, prompt(states, NEW), single)


def _ignores_a_state(step: Callable[[Tensors], Tensors], inputs: Tensors) -> bool:
    """Mamba starts from zeros whenever it is given several tokens."""

    def outputs(changed: str | None) -> Tensors:
        with torch.no_grad():
            return step({n: x + 1 if n == changed else x.clone() for n, x in inputs.items()})

    plain = outputs(None).values()
    names = (name for name in inputs if "state" in name)
    return any(all(map(torch.equal, plain, outputs(name).values())) for name in names)


def cache_keyword(model: PreTrainedModel) -> str | None:
    names = [name for name in ("cache", "past_key_values") if name in parameters_of(model)]
    return names[0] if names and model._supports_default_dynamic_cache() else None


def logits_of(
    model: PreTrainedModel, last: bool, call: Call | None = None, **inputs: Any
) -> Tensors:
    """The last logits are those of each row's last token, on whichever side the padding is."""
    call = call or model
    if not last:
        return {"logits": call(**inputs).logits}
    head, is_cut = model.get_output_embeddings(), False

    def cut(_: torch.nn.Module, args: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        nonlocal is_cut
        is_cut = args[0].ndim == 3
        return (_at_last_token(args[0], inputs), *args[1:]) if is_cut else args

    with nullcontext() if head is None else head.register_forward_pre_hook(cut):
        logits = call(**inputs).logits
    return {"logits": logits if is_cut else _at_last_token(logits, inputs)}


def _at_last_token(states: torch.Tensor, inputs: Tensors) -> torch.Tensor:
    if (mask := inputs.get("attention_mask")) is None:
        return states[:, -1:]
    places = torch.arange(length := states.shape[1])
    last = (mask[:, mask.shape[1] - length :] * places).amax(1)
    return states[torch.arange(states.shape[0]), last][:, None]


def split_inputs(inputs: Tensors) -> tuple[Tensors, Tensors]:
    """The ordinary inputs, and those of the cache."""
    plain = {name: x for name, x in inputs.items() if not name.startswith(PAST_PREFIX)}
    return plain, {name.removeprefix(PAST_PREFIX): inputs[name] for name in inputs.keys() - plain}


def as_present(tensors: Tensors) -> Tensors:
    return {PRESENT_PREFIX + name: tensor for name, tensor in tensors.items()}


def states_after(checkpoint: Checkpoint, function: Function, inputs: Tensors) -> Tensors:
    """Blanks for what a first step leaves besides its logits."""
    outputs = outputs_of(checkpoint, function, inputs)
    require_trained(checkpoint, outputs.pop("logits"))
    return {name.removeprefix(PRESENT_PREFIX): output.blank for name, output in outputs.items()}


def _states_of_one_token(
    checkpoint: Checkpoint, function: Function, inputs: Tensors
) -> Tensors | None:
    """The same from a real run, which is quicker than a trace where the weights are at hand."""
    if checkpoint.missing or checkpoint.is_streamed:
        return None
    try:
        with isolated(), torch.no_grad():
            outputs = function(inputs)
    except Exception:  # the trace explains it
        return None
    return {
        name.removeprefix(PRESENT_PREFIX): torch.empty_like(x, device="meta")
        for name, x in outputs.items()
        if name != "logits"
    }


def add_past(example: Example, states: Tensors) -> None:
    for name, blank in states.items():
        axes = {}
        if name.endswith(("key", "value")):
            # What cross-attention has cached is never longer than the encoder's result.
            label, length = (PAST_ENCODED, 1) if ".encoder." in name else (PAST, _OLD)
            axes = {blank.ndim - 2: label}
            blank = blank.new_empty(*blank.shape[:-2], length, blank.shape[-1])
        example.add(PAST_PREFIX + name, filled(blank, len(example.inputs)), {0: BATCH} | axes)


def filled(blank: torch.Tensor, seed: int = 0) -> torch.Tensor:
    """About as large as trained keys. Much smaller ones make a model sensitive to rounding."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(blank.shape, dtype=blank.dtype, generator=generator) * 2
