"""Sentence embeddings: the steps that a sentence-transformers folder lists after its model."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers.modeling_utils import load_state_dict

from onnxsmith.diagnostics import HubError
from onnxsmith.hub.examples import Tensors, example_for
from onnxsmith.hub.fetching import inside, read_json, reading
from onnxsmith.hub.generation import MODEL
from onnxsmith.hub.loading import Checkpoint
from onnxsmith.hub.parts import Part, outputs_of, require_trained, uncached


def _total(tokens: Any, weights: Any) -> Any:
    return (tokens * weights).sum(1)


def _mean(tokens: Any, weights: Any) -> Any:
    return _total(tokens, weights) / weights.sum(1).clamp(min=1e-9)


def _ranks(mask: Any) -> Any:
    return torch.ones_like(mask).cumsum(1)


def _at(tokens: Any, scores: Any) -> Any:
    return tokens.gather(1, scores.argmax(1, keepdim=True).expand(-1, 1, tokens.shape[-1]))[:, 0]


# By their names in old and in new files, and in the order in which results are joined. Each takes
# the tokens' states and the mask, as [batch, tokens, 1].
_POOLINGS: dict[tuple[str, str], Callable[[Any, Any], Any]] = {
    ("cls_token", "cls"): _at,
    ("max_tokens", "max"): lambda tokens, mask: tokens.masked_fill(mask == 0, -1e9).amax(1),
    ("mean_tokens", "mean"): _mean,
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"): lambda tokens, mask: (
        _total(tokens, mask) / mask.sum(1).clamp(min=1e-9).sqrt()
    ),
    ("weightedmean_tokens", "weightedmean"): lambda tokens, mask: _mean(
        tokens, mask * _ranks(mask)
    ),
    ("lasttoken", "lasttoken"): lambda tokens, mask: _at(tokens * mask, mask * _ranks(mask)),
}


class _Normalize(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(x, dim=-1)


def sentence_embedder(checkpoint: Checkpoint) -> Part:
    """A folder that lists no steps gets mean pooling, as it does in sentence-transformers."""
    model, folder = checkpoint.model, checkpoint.folder
    poolings: list[Callable[[Any, Any], Any]] = [_mean]
    head = model.sentence_head = torch.nn.Sequential()
    with reading(folder):
        for step in read_json(folder / "modules.json"):
            kind, place = step["type"].rpartition(".")[2], inside(folder, step["path"])
            if not step["type"].startswith("sentence_transformers."):
                raise _unsupported(f"the step {step['type']}")
            if kind == "Pooling":
                poolings = _poolings(read_json(place / "config.json"))
            elif kind == "Dense":
                head.extend(_dense(place))
            elif kind == "Normalize":
                head.append(_Normalize())
            elif kind != "Dropout" and (kind, place) != ("Transformer", folder):
                raise _unsupported(f"the step {step['type']}")

    def embed(inputs: Tensors) -> Tensors:
        tokens = model(**inputs, **uncached(model))[0]
        mask = inputs["attention_mask"].unsqueeze(-1).to(tokens.dtype)
        pooled = torch.cat([pooling(tokens, mask) for pooling in poolings], -1)
        return {"token_embeddings": tokens, "sentence_embedding": head(pooled)}

    example = example_for(checkpoint)
    if checkpoint.missing:
        outputs = outputs_of(checkpoint, embed, example.inputs)
        require_trained(checkpoint, outputs["sentence_embedding"])
    return Part(MODEL, model, embed, example)


def _poolings(settings: dict[str, Any]) -> list[Callable[[Any, Any], Any]]:
    if not settings.get("include_prompt", True):
        raise _unsupported("pooling that leaves out the prompt")
    by_name = {new: pooling for (_, new), pooling in _POOLINGS.items()}
    modes = settings.get("pooling_mode") or [
        new for old, new in _POOLINGS if settings.get(f"pooling_mode_{old}")
    ]
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or not by_name.keys() >= set(modes):
        raise _unsupported(f"the pooling {settings}")
    return [by_name[mode] for mode in modes]


def _dense(place: Path) -> list[torch.nn.Module]:
    settings = read_json(place / "config.json")
    activation = settings.get("activation_function", "torch.nn.Tanh")
    known = {"in_features", "out_features", "bias", "activation_function"}
    plain = (False, None, "sentence_embedding")
    if not activation.startswith("torch.nn.") or any(
        settings[key] not in plain for key in settings.keys() - known
    ):
        raise _unsupported(f"the dense layer {settings}")
    sizes = settings["in_features"], settings["out_features"]
    linear = torch.nn.utils.skip_init(torch.nn.Linear, *sizes, settings.get("bias", True))
    file = place / "model.safetensors"
    state = load_state_dict(str(file if file.is_file() else place / "pytorch_model.bin"))
    linear.load_state_dict({name.removeprefix("linear."): x for name, x in state.items()})
    return [linear, getattr(torch.nn, activation.rpartition(".")[2])()]


def _unsupported(what: str) -> HubError:
    fix = "choose the task feature-extraction, and pool its result yourself"
    return HubError("model-unsupported", f"{what} cannot be exported", fix=fix)
