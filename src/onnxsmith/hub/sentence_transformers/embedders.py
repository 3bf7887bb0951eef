"""Embedders and rerankers of sentence-transformers: a model, and the modules that follow it."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import torch

from onnxsmith import diagnostics
from onnxsmith.diagnostics import Level
from onnxsmith.hub.fetching import reading
from onnxsmith.hub.layout import MODEL
from onnxsmith.hub.parts import BATCH, PROMPT_LENGTH, Part, Tensors
from onnxsmith.hub.sentence_transformers.modules import (
    LAYERS,
    MASK,
    SCORES,
    SENTENCE,
    TOKENS,
    FeatureModule,
    Normalize,
    Pooling,
    activation,
    load_module,
)
from onnxsmith.hub.sentence_transformers.pipeline import Pipeline, unsupported
from onnxsmith.hub.tasks import FEATURES, RANKING
from onnxsmith.hub.transformers.checkpoints.loading import Checkpoint
from onnxsmith.hub.transformers.decoding.decoders import logits_of
from onnxsmith.hub.transformers.inputs.examples import example_for, tokenizer_of
from onnxsmith.hub.transformers.models import Model
from onnxsmith.hub.transformers.outputs import outputs_of, require_trained, uncached


class Embedder(Model):
    def suits_sentence_transformers(self, folder: Path) -> bool:
        return True


def sentence_model(checkpoint: Checkpoint, pipeline: Pipeline) -> Part:
    model, example = checkpoint.model, example_for(checkpoint)
    if "input_ids" not in example.inputs or "pixel_values" in example.inputs:
        raise unsupported(f"pooling for the inputs {', '.join(example.inputs)}")
    result = SCORES if pipeline.task == RANKING else SENTENCE
    with reading(checkpoint.folder):
        modules = _connected(pipeline, [load_module(step) for step in pipeline.steps], result)
        finish = _scoring(checkpoint, pipeline) if result == SCORES else _embedding(pipeline)
        _warn_of_text_changes(checkpoint, pipeline)
    model.sentence_head = torch.nn.ModuleList(modules)
    skips_prompt = any(isinstance(x, Pooling) and not x.include_prompt for x in modules)
    if skips_prompt and not pipeline.uses_chat_template:  # there the library skips nothing
        lengths = torch.ones(len(example.inputs["input_ids"]), dtype=torch.long)
        example.add(PROMPT_LENGTH, lengths, {0: BATCH})
        diagnostics.report(
            "text-preprocessing",
            f"pooling skips the prompt, so the graph takes {PROMPT_LENGTH}, which only your own "
            "code can give it",
            fix="for sentence-transformers or transformers.js, export the task feature-extraction",
        )

    # optimum and sentence-transformers read the model's own result, and run the modules themselves.
    own_name = {FEATURES: "last_hidden_state", "fill-mask": "logits"}.get(pipeline.backbone.task)

    def run(inputs: Tensors) -> Tensors:
        features = {MASK: torch.ones_like(inputs["input_ids"])} | inputs
        model_inputs = {name: x for name, x in inputs.items() if name != PROMPT_LENGTH}
        features |= _backbone_features(checkpoint, pipeline, model_inputs)
        states = features[pipeline.backbone.feature]
        for module in modules:
            features[module.writes] = module(features[module.reads], features)
        outputs = finish(features)
        if outputs.get(TOKENS) is states:
            del outputs[TOKENS]
        return {own_name: states} | outputs if own_name else outputs

    if checkpoint.missing:
        require_trained(checkpoint, outputs_of(checkpoint, run, example.inputs)[result])
    return Part(MODEL, model, run, example)


def _backbone_features(checkpoint: Checkpoint, pipeline: Pipeline, inputs: Tensors) -> Tensors:
    model, backbone = checkpoint.model, pipeline.backbone
    if backbone.task == "text-generation" and backbone.result == ("logits",):
        return {backbone.feature: logits_of(model, True, **inputs, **uncached(model))["logits"]}
    options = {"output_hidden_states": True} if "hidden_states" in backbone.result else {}
    outputs = found = model(**inputs, **uncached(model), **options, return_dict=True)
    for key in backbone.result:
        found = found[key]
    features = {backbone.feature: found}
    if model.config.output_hidden_states and "hidden_states" in outputs:
        features[LAYERS] = torch.stack(outputs["hidden_states"])
    return features


def _connected(
    pipeline: Pipeline, modules: list[FeatureModule], result: str
) -> list[FeatureModule]:
    """The modules that run. Each must find its feature, and they must lead to `result`."""
    available, running = {pipeline.backbone.feature}, []
    for module in modules:
        if module.reads in available:
            available.add(module.writes)
            running.append(module)
        elif not isinstance(module, Normalize):  # which the library skips without its feature
            raise unsupported(f"a {type(module).__name__} module that finds no {module.reads}")
    if result not in available:
        raise unsupported(f"a model whose modules give no {result}")
    return running


def _embedding(pipeline: Pipeline) -> Callable[[Tensors], Tensors]:
    width = pipeline.settings.get("truncate_dim")
    # A sparse encoder's token features are logits, as wide as the vocabulary.
    is_dense = pipeline.backbone.task != "fill-mask"

    def finish(features: Tensors) -> Tensors:
        tokens = {TOKENS: features[TOKENS]} if is_dense and TOKENS in features else {}
        return tokens | {SENTENCE: features[SENTENCE][..., :width]}

    return finish


def _scoring(checkpoint: Checkpoint, pipeline: Pipeline) -> Callable[[Tensors], Tensors]:
    config = checkpoint.model.config
    path = (  # each version of the library has had its own place for it
        pipeline.settings.get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    named = checkpoint.model.score_activation = activation(path) if path else None

    def finish(features: Tensors) -> Tensors:
        logits = features[SCORES]
        is_single = logits.shape[-1] == 1
        scores = logits
        if named is not None:
            scores = named(logits)
        elif is_single:
            scores = logits.sigmoid()
        return {"logits": logits, SCORES: scores.squeeze(-1) if is_single else scores}

    return finish


def _warn_of_text_changes(checkpoint: Checkpoint, pipeline: Pipeline) -> None:
    """The graph starts at tokens, so what the library does to a text is left to its caller."""
    changes, settings = [], pipeline.transformer_settings
    prompts = pipeline.settings.get("prompts") or {}
    if prompt := prompts.get(pipeline.settings.get("default_prompt_name")):
        changes.append(f"puts the default prompt {prompt!r} before it")
    if pipeline.uses_chat_template:
        changes.append("applies the chat template")
    if settings.get("do_lower_case"):
        tokenizer = tokenizer_of(checkpoint)
        if tokenizer is None or tokenizer.encode("The") != tokenizer.encode("the"):
            changes.append("makes it lower case (do_lower_case)")
    if options := settings.get("processing_kwargs"):
        changes.append(f"applies the processing_kwargs {options}")
    if changes:
        diagnostics.report(
            "text-preprocessing",
            f"to tokenize a text, sentence-transformers {', and '.join(changes)}: do the same",
            level=Level.WARNING,
        )
