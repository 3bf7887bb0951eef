"""Decoders: a padded prompt and then single tokens, against transformers' own `generate`."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import ModelOutput

from ..building import padded_text, saved_model
from ..checking import Graph, Tensors, next_cache, require_close, require_informative
from ..shrinking import tiny_configs
from ..trial import Check, Task

_STEPS = 4
# Defaults that no model can be built from, or that leave a hybrid without attention.
_SETTINGS: dict[str, dict[str, object]] = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "xmod": {"default_language": "en_XX"},
}


def configs(name: str) -> Iterator[PreTrainedConfig]:
    for config in tiny_configs(name, **_SETTINGS.get(name, {})):
        if hasattr(config, "is_decoder"):
            config.is_decoder = True
        yield config


def prepare(config: PreTrainedConfig, source: Path) -> Check:
    model = saved_model(AutoModelForCausalLM, config, source)
    prompts = [padded_text(1, 5), padded_text(3, 19, left=True)]
    if "attention_mask" not in inspect.signature(model.forward).parameters:
        prompts[1] = padded_text(1, 19)
    results = [_generate(model, prompt) for prompt in prompts]
    require_informative(*(logits for result in results for logits in result.logits))

    def check(folder: Path) -> None:
        graph = Graph(folder / "model.onnx")
        for prompt, result in zip(prompts, results):
            if not graph.empty_cache(1):  # in transformers, the two ways may differ
                result = _generate(model, prompt, use_cache=False)
            steps = _decode(graph, prompt, result.sequences)
            for step, (wanted, got) in enumerate(zip(result.logits, steps), 1):
                require_close(f"the logits of step {step}", got, wanted)

    return check


def _generate(model: PreTrainedModel, prompt: Tensors, **settings: object) -> ModelOutput:
    settings |= {"do_sample": False, "num_beams": 1, "eos_token_id": None, "max_new_tokens": _STEPS}
    return model.generate(**prompt, **settings, output_logits=True, return_dict_in_generate=True)


def _decode(graph: Graph, prompt: Tensors, ids: torch.Tensor) -> Iterator[torch.Tensor]:
    """The logits after the prompt, and after each further token of `ids`."""
    rows, length = prompt["input_ids"].shape
    mask = torch.ones_like(ids)
    mask[:, :length] = prompt["attention_mask"]
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    cache, start = graph.empty_cache(rows), 0
    masks_the_past = not cache or any(0 in x.shape for x in cache.values())
    takes_one_token = graph.inputs["input_ids"].shape[1] == 1
    for end in range(1 if takes_one_token else length, ids.shape[1]):
        text = {
            "input_ids": ids[:, start:end],
            "attention_mask": mask[:, 0 if masks_the_past else start : end],
            "position_ids": positions[:, start:end],
        }
        outputs = graph.run(text | cache)
        if cache:
            cache, start = next_cache(outputs), end
        if end >= length:
            yield outputs["logits"][:, -1]


TASK = Task("text-generation", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, prepare, configs)
