"""A model that reads pictures or sounds, as encoders, an embedding and a cached decoder.

`verifier.embedding` runs these graphs together.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from transformers import Cache
from transformers.utils import ModelOutput

from onnxsmith.exporter.frontend import isolated
from onnxsmith.hub.layout import DECODER, EMBEDDING
from onnxsmith.hub.parts import Example, Part, Tensors
from onnxsmith.hub.transformers.decoding.decoders import (
    NEW,
    ROWS,
    NewTokens,
    cached_decoder,
    filled,
)
from onnxsmith.hub.transformers.inputs.examples import parameters_of, random_tokens
from onnxsmith.hub.transformers.multimodal.modalities import TEXT_AXES, Modality
from onnxsmith.hub.transformers.outputs import require_all_trained
from onnxsmith.verifier.embedding import EMBEDS


def multimodal_parts(modalities: Sequence[Modality], last_logits: bool) -> list[Part]:
    """The encoders, the embedding and the decoder."""
    model, embedded = modalities[0].checkpoint.model, modalities[0].embedded
    example = Example()
    example.add("input_ids", random_tokens(model, ROWS, NEW), TEXT_AXES)
    embedding = Part(EMBEDDING, model, lambda x: {EMBEDS: embedded(x["input_ids"])}, example)
    require_all_trained(modalities[0].checkpoint, embedding)
    encoders = [modality.encoder() for modality in modalities]
    return [*encoders, embedding, _decoder(modalities, last_logits)]


def _decoder(modalities: Sequence[Modality], last_logits: bool) -> Part:
    first = modalities[0]
    checkpoint, call = first.checkpoint, first.call
    if call.gives_logits:
        path = next(name for name, x in checkpoint.model.named_modules() if x is call.module)
        missing = {name.removeprefix(f"{path}.") for name in checkpoint.missing}
        checkpoint = replace(checkpoint, model=call.module, missing=missing)
    model, taken = checkpoint.model, parameters_of(checkpoint.model)
    carried: Tensors = {}
    samples = {EMBEDS: call.arguments[EMBEDS]}
    for modality in modalities:
        samples |= {name: modality.samples.traced[name] for name in modality.text_inputs}
        with isolated():
            carried |= modality.for_each_token(modality.call.arguments)

    def inputs_for(new: NewTokens) -> Example:
        example, shape = Example(), new.positions.shape
        for name, sample in (samples | carried).items():
            tensor = sample.new_empty(*shape, *sample.shape[2:])
            if name == "input_ids":
                tensor = random_tokens(model, *shape)
            elif sample.is_floating_point():
                tensor = filled(tensor) * sample.std() / 2
            else:  # the first token is text, and the others are placeholders
                tensor[:, :1], tensor[:, 1:] = 0, 1
            example.add(name, tensor, new.axes)
        example.add("attention_mask", new.mask, new.mask_axes)
        if "position_ids" in taken:
            extra = first.positions.shape[:-2]
            axes = {axis + len(extra): label for axis, label in new.axes.items()}
            example.add(
                "position_ids", new.positions.repeat(*extra, 1, 1).to(first.positions), axes
            )
        return example

    def step(**inputs: Any) -> ModelOutput:
        replacements = {EMBEDS: inputs[EMBEDS]}
        for modality in modalities:
            replacements |= modality.restored(inputs)
        skipped = [*carried, EMBEDS] if "input_ids" in inputs else [*carried]
        with call.given(replacements), _initialized_by_length(inputs.get("cache")):
            return model(**{name: x for name, x in inputs.items() if name not in skipped})

    return cached_decoder(checkpoint, DECODER, inputs_for, last_logits, step)


@contextmanager
def _initialized_by_length(cache: object) -> Iterator[None]:
    """Models ask a cache whether this is the prompt. A graph's has its tensors from the start."""
    if not isinstance(cache, Cache):
        yield
        return
    kind: type = type(cache)
    cache.__class__ = _asking_its_length(kind)
    try:
        yield
    finally:
        cache.__class__ = kind


@functools.cache
def _asking_its_length(kind: type[Cache]) -> type[Cache]:
    is_initialized = property(lambda cache: cache.get_seq_length() > 0)
    return type(kind.__name__, (kind,), {"is_initialized": is_initialized, "__module__": __name__})
