"""The modules that sentence-transformers puts after a model. Each updates named features.

Their attributes have the names under which that library saves their weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from onnxsmith.hub.parts import PROMPT_LENGTH, Tensors
from onnxsmith.hub.sentence_transformers.pipeline import Json, Step, check_keys, unsupported

TOKENS, SENTENCE, SCORES = "token_embeddings", "sentence_embedding", "scores"
MASK, LAYERS = "attention_mask", "all_layer_embeddings"
_WIDTH_KEYS = ("embedding_dimension", "word_embedding_dimension")
_FEATURE_KEYS = ("module_input_name", "module_output_name")
# Each mode by its key in old files, in the order in which their results are joined.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class FeatureModule(torch.nn.Module):
    """It computes the feature `writes` from the feature `reads`, and maybe from others."""

    keys: tuple[str, ...] = ()  # the settings that it understands
    reads, writes = SENTENCE, SENTENCE

    def __init__(self, settings: Json) -> None:
        super().__init__()
        if "module_output_name" in self.keys:
            self.reads = settings.get("module_input_name") or SENTENCE
            self.writes = settings.get("module_output_name") or self.reads


class Pooling(FeatureModule):
    keys = ("pooling_mode", "include_prompt", *_POOLING_FLAGS, *_WIDTH_KEYS)
    reads = TOKENS

    def __init__(self, settings: Json) -> None:
        super().__init__(settings)
        flagged = [mode for key, mode in _POOLING_FLAGS.items() if settings.get(key)]
        modes = settings.get("pooling_mode") or flagged or "mean"
        self.modes = [modes] if isinstance(modes, str) else modes
        if unknown := sorted(set(self.modes) - _POOLINGS.keys()):
            raise unsupported(f"the pooling_mode {unknown[0]}")
        self.include_prompt = settings.get("include_prompt", True)

    def forward(self, tokens: Tensor, features: Tensors) -> Tensor:
        mask = features[MASK].unsqueeze(-1).to(tokens.dtype)
        # A row's first token has rank 1, however much padding precedes it.
        ranks = _places(mask) - mask.argmax(1, keepdim=True)
        if not self.include_prompt and PROMPT_LENGTH in features:
            mask = mask * (ranks > features[PROMPT_LENGTH][:, None, None])
        return torch.cat([_POOLINGS[mode](tokens, mask, ranks) for mode in self.modes], -1)


def _places(mask: Tensor) -> Tensor:
    return torch.arange(1, mask.shape[1] + 1)[:, None]


def _at_highest(tokens: Tensor, scores: Tensor) -> Tensor:
    return tokens.gather(1, scores.argmax(1, keepdim=True).expand(-1, 1, tokens.shape[-1]))[:, 0]


def _total_weight(weights: Tensor) -> Tensor:
    return weights.sum(1).clamp(min=1e-9)


def _mean(tokens: Tensor, weights: Tensor) -> Tensor:
    return (tokens * weights).sum(1) / _total_weight(weights)


# Each takes the tokens' states, and their mask and ranks as [batch, tokens, 1].
_POOLINGS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "cls": lambda tokens, mask, _: _at_highest(tokens, mask),
    "max": lambda tokens, mask, _: tokens.masked_fill(mask == 0, -math.inf).amax(1),
    "mean": lambda tokens, mask, _: _mean(tokens, mask),
    "mean_sqrt_len_tokens": lambda tokens, mask, _: (
        (tokens * mask).sum(1) / _total_weight(mask).sqrt()
    ),
    "weightedmean": lambda tokens, mask, ranks: _mean(tokens, mask * ranks),
    "lasttoken": lambda tokens, mask, ranks: _at_highest(tokens * mask, mask * ranks),
}


class SpladePooling(FeatureModule):
    keys = ("pooling_strategy", "activation_function", "chunk_size", *_WIDTH_KEYS)
    reads = TOKENS

    def __init__(self, settings: Json) -> None:
        super().__init__(settings)
        self.strategy = settings.get("pooling_strategy", "max")
        self.activation = settings.get("activation_function", "relu")
        if self.strategy not in ("max", "sum") or self.activation not in ("relu", "log1p_relu"):
            raise unsupported(f"SpladePooling with {self.strategy} and {self.activation}")

    def forward(self, logits: Tensor, features: Tensors) -> Tensor:
        weights = (logits * features[MASK].unsqueeze(-1)).relu().log1p()
        if self.activation == "log1p_relu":
            weights = weights.log1p()
        return weights.amax(1) if self.strategy == "max" else weights.sum(1)


class WeightedLayerPooling(FeatureModule):
    keys = ("layer_start", "num_hidden_layers", *_WIDTH_KEYS)
    reads, writes = TOKENS, TOKENS

    def __init__(self, settings: Json) -> None:
        super().__init__(settings)
        self.start = settings.get("layer_start", 4)
        count = settings.get("num_hidden_layers", 12) + 1 - self.start
        self.layer_weights = torch.nn.Parameter(torch.ones(count))

    def forward(self, tokens: Tensor, features: Tensors) -> Tensor:
        if LAYERS not in features:  # the model's config does not ask for its hidden states
            return tokens
        weighted = features[LAYERS][self.start :] * self.layer_weights[:, None, None, None]
        return weighted.sum(0) / self.layer_weights.sum()


class Dense(FeatureModule):
    keys = (
        "in_features",
        "out_features",
        "bias",
        "activation_function",
        "use_residual",
        *_FEATURE_KEYS,
    )

    def __init__(self, settings: Json) -> None:
        super().__init__(settings)
        sizes = settings["in_features"], settings["out_features"]
        self.linear = torch.nn.utils.skip_init(torch.nn.Linear, *sizes, settings.get("bias", True))
        self.activation_function = activation(settings.get("activation_function", "torch.nn.Tanh"))
        self.residual: torch.nn.Module | None = None
        if settings.get("use_residual") and sizes[0] == sizes[1]:
            self.residual = torch.nn.Identity()
        elif settings.get("use_residual"):
            self.residual = torch.nn.utils.skip_init(torch.nn.Linear, *sizes, False)

    def forward(self, x: Tensor, features: Tensors) -> Tensor:
        result = self.activation_function(self.linear(x))
        return result if self.residual is None else result + self.residual(x)


class Normalize(FeatureModule):
    keys = _FEATURE_KEYS

    def forward(self, x: Tensor, features: Tensors) -> Tensor:
        return torch.nn.functional.normalize(x, dim=-1)


class LayerNorm(FeatureModule):
    keys = ("dimension",)

    def __init__(self, settings: Json) -> None:
        super().__init__(settings)
        self.norm = torch.nn.LayerNorm(settings["dimension"])

    def forward(self, x: Tensor, features: Tensors) -> Tensor:
        return self.norm(x)


class Dropout(FeatureModule):
    keys = ("dropout",)

    def forward(self, x: Tensor, features: Tensors) -> Tensor:
        return x


class LogitScore(FeatureModule):
    keys = ("true_token_id", "false_token_id", "module_input_name")
    writes = SCORES

    def __init__(self, settings: Json) -> None:
        super().__init__(settings)
        self.reads = settings.get("module_input_name", "causal_logits")
        self.true_token, self.false_token = (
            settings["true_token_id"],
            settings.get("false_token_id"),
        )

    def forward(self, logits: Tensor, features: Tensors) -> Tensor:
        score = logits[:, -1, self.true_token]
        if self.false_token is not None:
            score = score - logits[:, -1, self.false_token]
        return score.unsqueeze(1)


_CLASSES = {kind.__name__: kind for kind in FeatureModule.__subclasses__()}


def load_module(step: Step) -> FeatureModule:
    if step.kind not in _CLASSES:
        raise unsupported(f"the module {step.kind}")
    check_keys(step.kind, step.settings, _CLASSES[step.kind].keys)
    module = _CLASSES[step.kind](step.settings)
    if module.state_dict():
        file = step.folder / "model.safetensors"
        file = file if file.is_file() else step.folder / "pytorch_model.bin"
        module.load_state_dict(load_state_dict(str(file)))
    return module.eval()


def activation(path: str) -> torch.nn.Module:
    """The module of `torch.nn` that a setting names. No other code is run."""
    kind = getattr(torch.nn, path.rpartition(".")[2], None)
    is_module = isinstance(kind, type) and issubclass(kind, torch.nn.Module)
    if kind is None or not is_module or not path.startswith("torch.nn."):
        raise unsupported(f"the activation {path}")
    return kind().eval()
