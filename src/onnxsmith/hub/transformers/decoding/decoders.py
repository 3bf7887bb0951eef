"""Decoders: one graph for the prompt and for each later step."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from onnxsmith.diagnostics import ExportError, HubError
from onnxsmith.exporter.frontend import isolated
from onnxsmith.hub.layout import MODEL
from onnxsmith.hub.parts import (
    BATCH,
    FROM_LOOPS,
    PAST,
    PAST_ENCODED,
    SEQUENCE,
    Example,
    Function,
    Part,
    Tensors,
    warn_of_limit,
)
from onnxsmith.hub.transformers.checkpoints.loading import Checkpoint
from onnxsmith.hub.transformers.decoding.cache_layouts import (
    Blank,
    CacheLayout,
    Prompt,
    UnusableCacheError,
    learn_layout,
    outline_of,
)
from onnxsmith.hub.transformers.decoding.caches import cache_of, token_by_token
from onnxsmith.hub.transformers.decoding.windows import place_windows, trim_windows
from onnxsmith.hub.transformers.inputs.examples import most_tokens, parameters_of, random_tokens
from onnxsmith.hub.transformers.outputs import outputs_of, require_trained, uncached
from onnxsmith.verifier.decoding import PAST_PREFIX, PRESENT_PREFIX, positions
from onnxsmith.verifier.trials import reason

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
    return _Decoder(checkpoint, file, inputs_for, last_logits, call or checkpoint.model).part()


@dataclass
class _Decoder:
    checkpoint: Checkpoint
    file: str
    inputs_for: Callable[[NewTokens], Example]
    last_logits: bool
    call: Call
    layout: CacheLayout = field(init=False)

    def part(self) -> Part:
        model = self.checkpoint.model
        if _cache_parameter(model) is None:
            return self._without_cache("the model takes no cache of a standard kind")
        try:
            self.layout = learn_layout(self._outline_after, Prompt(ROWS, _OLD), most_tokens(model))
        except UnusableCacheError as error:
            return self._without_cache(str(error))
        if not self.checkpoint.whole_caches:
            trim_windows(self.layout)
        example = self.example(NEW)
        for step in (self.step, self.sequential_step):
            if not _ignores_a_state(step, example.inputs, self.layout.states):
                return Part(self.file, model, step, example, self._fallback)
        return self._with_one_token("the model ignores its state when given more")

    def _fallback(self, error: Exception) -> Part | None:
        code = error.code if isinstance(error, ExportError) else None
        if code in FROM_LOOPS and self.layout.states:
            return self._with_one_token("the model's loop over them cannot be exported")
        if code == "hidden-state":
            return self._without_cache("the model keeps state outside its cache")
        fails_in_pytorch = not self._runs(self.step, self.example(NEW))
        if fails_in_pytorch and self._runs(self.whole_text, self.new_inputs(ROWS, 0, NEW)):
            return self._without_cache(f"the model fails after a cache: {reason(error)}")
        return None

    def _with_one_token(self, why: str) -> Part:
        warn_of_limit(f"it takes one token a call, as {why}")
        return Part(self.file, self.checkpoint.model, self.single_step, self.example(1))

    def _without_cache(self, why: str) -> Part:
        warn_of_limit(f"each step reads the whole text, as {why}")
        example = self.new_inputs(ROWS, 0, NEW)
        if self.checkpoint.missing:
            states_after(self.checkpoint, self.whole_text, example.inputs)
        return Part(self.file, self.checkpoint.model, self.whole_text, example)

    def new_inputs(self, rows: int, old: int, new: int) -> Example:
        mask = torch.ones(rows, old + new, dtype=torch.long)
        mask[-1, : min(2, old + new - 1)] = 0
        axes = {0: BATCH} | ({1: SEQUENCE} if new > 1 else {})
        total = {1: f"{PAST}+{axes.get(1, 1)}"} if old else {}
        places = torch.from_numpy(positions(mask.numpy())[:, old:])
        return self.inputs_for(NewTokens(mask, places, axes, axes | total))

    def example(self, new: int) -> Example:
        example = self.new_inputs(ROWS, _OLD if self.layout.first_along(PAST) else 0, new)
        for name, blank in self.layout.blanks.items():
            tensor = filled(blank, len(example.inputs))
            example.add(PAST_PREFIX + name, tensor, dict(self.layout.axes[name]))
        return example

    def whole_text(self, inputs: Tensors) -> Tensors:
        model = self.checkpoint.model
        return logits_of(model, self.last_logits, self.call, **inputs, **uncached(model))

    def step(self, inputs: Tensors) -> Tensors:
        plain, cache = self._split(inputs)
        logits, cache = self._run(plain, cache)
        return logits | as_present(self.layout.tensors_of(cache))

    def sequential_step(self, inputs: Tensors) -> Tensors:
        plain, cache = self._split(inputs)
        with token_by_token(cache, next(iter(plain.values())).shape[1]):
            logits, cache = self._run(plain, cache)
        return logits | as_present(self.layout.tensors_of(cache))

    def single_step(self, inputs: Tensors) -> Tensors:
        """Padding must leave the recurrent states alone, which a decoding model does not expect."""
        outputs = self.step(inputs)
        for name in self.layout.states if "attention_mask" in inputs else ():
            old, new = inputs[PAST_PREFIX + name], outputs[PRESENT_PREFIX + name]
            is_real = inputs["attention_mask"][:, -1].bool().view(-1, *[1] * (old.ndim - 1))
            outputs[PRESENT_PREFIX + name] = torch.where(is_real, new, old)
        return outputs

    def _split(self, inputs: Tensors) -> tuple[Tensors, object]:
        plain, past = split_inputs(inputs)
        cache = self.layout.cache_of(past)
        if place := self.layout.first_along(PAST):
            place_windows(cache, past[place[0]].shape[place[1]])
        return plain, cache

    def _run(self, inputs: Tensors, cache: object) -> tuple[Tensors, object]:
        """The logits, and the cache that the model returns."""
        model, results = self.checkpoint.model, []
        keyword = _cache_parameter(model) or "cache"

        def call(**inputs: object) -> ModelOutput:
            results.append(self.call(**inputs, **{keyword: cache}, use_cache=True))
            return results[0]

        logits = logits_of(model, self.last_logits, call, **inputs)
        returned = getattr(results[0], keyword, None)
        return logits, cache if returned is None else returned

    def _runs(self, function: Function, example: Example) -> bool:
        """Whether a real run ends well. There is none unless the weights are at hand."""
        if self.checkpoint.missing or self.checkpoint.is_streamed:
            return False
        with suppress(Exception), isolated(), torch.no_grad():  # a trace explains it
            function(example.inputs)
            return True
        return False

    def _outline_after(self, prompt: Prompt) -> object:
        checkpoint, model = self.checkpoint, self.checkpoint.model
        config = model.config.get_text_config(decoder=True)
        outlines: SimpleQueue[object] = SimpleQueue()  # a trace undoes what is stored in a list

        def start(inputs: Tensors) -> Tensors:
            # As in `generate`, a model with a cache of its own kind makes that itself.
            logits, cache = self._run(
                inputs, cache_of(config, {}) if cache_keyword(model) else None
            )
            outlines.put(outline_of(cache))
            return logits

        example = self.new_inputs(prompt.rows, 0, prompt.length)
        if not self._runs(start, example):  # which is quicker than a trace
            states_after(checkpoint, start, example.inputs)
        return outlines.get_nowait()


def _ignores_a_state(step: Function, inputs: Tensors, states: list[str]) -> bool:
    """Mamba starts from zeros whenever it is given several tokens."""

    def outputs(changed: Collection[str]) -> Tensors:
        with torch.no_grad():
            return step({n: x + 1 if n in changed else x.clone() for n, x in inputs.items()})

    if not states:
        return False
    try:
        plain = outputs(()).values()
    except Exception:  # the export explains it
        return False
    kinds: dict[str, list[str]] = {}  # one run tries a state in every layer
    for name in states:
        kinds.setdefault(name.lstrip("0123456789"), []).append(PAST_PREFIX + name)
    return any(all(map(torch.equal, plain, outputs(names).values())) for names in kinds.values())


def _cache_parameter(model: PreTrainedModel) -> str | None:
    return next((x for x in ("cache", "past_key_values") if x in parameters_of(model)), None)


def cache_keyword(model: PreTrainedModel) -> str | None:
    """The name under which the model takes a `DynamicCache`, if it does."""
    return _cache_parameter(model) if model._supports_default_dynamic_cache() else None


def logits_of(
    model: PreTrainedModel, last: bool, call: Call | None = None, /, **inputs: Any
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


def add_past(example: Example, states: Tensors) -> None:
    for name, blank in states.items():
        axes = {}
        if name.endswith(("key", "value")):
            # What cross-attention has cached is never longer than the encoder's result.
            label, length = (PAST_ENCODED, 1) if ".encoder." in name else (PAST, _OLD)
            axes = {blank.ndim - 2: label}
            blank = blank.new_empty(*blank.shape[:-2], length, blank.shape[-1])
        example.add(PAST_PREFIX + name, filled(blank, len(example.inputs)), {0: BATCH} | axes)


def filled(blank: torch.Tensor | Blank, seed: int = 0) -> torch.Tensor:
    """About as large as trained keys. Much smaller ones make a model sensitive to rounding."""
    if not blank.dtype.is_floating_point:
        return torch.ones(blank.shape, dtype=blank.dtype)
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(blank.shape, dtype=blank.dtype, generator=generator) * 2
