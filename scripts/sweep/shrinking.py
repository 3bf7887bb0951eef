"""Tiny configs for any architecture, by the names of its settings.

No one rule suits all, since sizes depend on each other in ways that only the model's code knows. So
there are several candidates, the smallest first. All have few layers and a small vocabulary.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

Settings = dict[str, Any]
Narrow = Callable[[str, Any], Any]  # the new value for a setting of that name and value

VOCABULARY = 300
ORDINARY_TOKENS = range(5, 250)  # the special ones are below and above
_USUAL_TOKENS = {
    "pad_token_id": 0,
    "bos_token_id": 1,
    "decoder_start_token_id": 1,
    "eos_token_id": 3,
}
_LAYERS, _MOST_LAYERS = 2, 4  # more than two only for layers of different kinds

_DEPTH = r"(\w+_)?(n|num)_(\w+_)?(layers?|blocks)|(\w+_)?(encoder|decoder)_layers|depth|layers"
_STAGE_DEPTHS = r"(\w+_)?(depths?|num_blocks|num_encoder_blocks|block_sizes|stage_numb_of_layers)"
_NOT_DEPTH = r"\w*(conv|feat_extract|shared|dense|nextn|mtp|adapter|encoder_blocks|upsampl)\w*"
_WIDTH = (
    r"\w*(hidden|embed|emb|embedding|intermediate|ffn|ff|mlp|proj|projection|model|output|head)"
    r"(_hidden)?_(size|dim|dims|sizes)|\w*(d_model|d_ff|d_kv|d_inner|lora_rank|n_embd|n_inner)"
    r"|dim|dff|d_latents|conv_dim|rotary_dim|tdnn_dim|\w*(codevector|attention)_dim|\w*_width|width"
)
_NOT_WIDTH = r"\w*(image|patch|window|kernel|input|max|conv|grid)_width"
_COUNTS = {  # which do not depend on a width
    r"\w*vocab_size\w*": VOCABULARY,
    r"(moe_)?(n|num)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|num_selected_experts": 2,
    r"n_group|topk_group|n_shared_experts|first_k_dense_replace": 1,
    r"sliding_window": 8,
}
_SMALL = {
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"\w*head_dim|d_kv|d_head|kv_channels": 16,
    r"\w*(moe|expert)_(intermediate|ffn_hidden)_size|\w*lora_rank": 32,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim)|d_ff|dff|[nd]_inner": 96,
    r"\w*(n|num|attention|key_value|kv)_heads?": 4,
    _WIDTH: 64,
}


def tiny_configs(model_type: str, **settings: Any) -> Iterator[PreTrainedConfig]:
    """The candidates. `settings` replace the defaults before those are shrunk."""
    return shrunk(CONFIG_MAPPING[model_type](**settings))


def shrunk(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    divisions = (partial(_divided, factor) for factor in (16, 8, 4, 1))
    rules = [_to_small_sizes, _with_all_sizes, *divisions]
    seen: list[Settings] = []
    errors: list[Exception] = []
    for keeps_layers in (False, True):
        for narrow in rules:
            try:
                tiny = _Shrinker(narrow, keeps_layers).shrink(config)
            except Exception as error:  # a config checks its settings
                errors.append(error)
                continue
            if (settings := tiny.to_dict()) not in seen:
                seen.append(settings)
                yield tiny
    if not seen:
        raise errors[0]


def _to_small_sizes(name: str, value: Any) -> Any:
    if _is_count(value) and not re.fullmatch(_NOT_WIDTH, name):
        return _look_up(_SMALL, name) or value
    return _divided(8, name, value)


def _with_all_sizes(name: str, value: Any) -> Any:
    """A default of None mostly means that a size is derived, but some models need it given."""
    if value is None:
        return _look_up(_COUNTS, name) or _look_up(_SMALL, name)
    return _to_small_sizes(name, value)


def _divided(factor: int, name: str, value: Any) -> Any:
    """Widths that were equal, or a multiple of each other, stay so."""
    if not re.fullmatch(_WIDTH, name) or re.fullmatch(_NOT_WIDTH, name):
        return value
    if _are_counts(value):
        return [x // factor for x in value] if all(x % factor == 0 for x in value) else value
    return value // factor if _is_count(value) and value % factor == 0 else value


class _Shrinker:
    def __init__(self, narrow: Narrow, keeps_layers: bool) -> None:
        self._narrow, self._keeps_layers = narrow, keeps_layers
        self._tokens: dict[int, int] = {}  # shared by a config and its parts

    def shrink(self, config: PreTrainedConfig) -> PreTrainedConfig:
        """Only what differs from the defaults is given, so that the config derives the rest."""
        values = {name: x for name, x in vars(config).items() if not name.startswith("_")}
        changed = {name: self._shrink_setting(name, value) for name, value in values.items()}
        if not self._keeps_layers:
            changed |= _fewer_layers(values)
        defaults = _defaults(type(config))
        return type(config)(
            **{
                name: value
                for name, value in changed.items()
                if name not in defaults or value != values[name] or value != defaults[name]
            }
        )

    def _shrink_setting(self, name: str, value: Any) -> Any:
        if isinstance(value, PreTrainedConfig):
            return self.shrink(value).to_dict()
        if name in _USUAL_TOKENS:
            return _USUAL_TOKENS[name]
        if re.fullmatch(r"\w*token_(id|index)", name) and _is_count(value):
            if value < ORDINARY_TOKENS.start:
                return value
            return self._tokens.setdefault(value, VOCABULARY - 1 - len(self._tokens))
        if name == "vocab_size" and value is None:
            return VOCABULARY
        if "suppress_tokens" in name:
            return None
        if _is_count(value) and (count := _look_up(_COUNTS, name)):
            return count if "vocab" in name else min(count, value)
        return self._narrow(name, value)


def _fewer_layers(values: Settings) -> Settings:
    """A setting with an entry for each layer keeps one layer of each kind."""
    changed: Settings = {}
    for name, depth in values.items():
        if re.fullmatch(_STAGE_DEPTHS, name) and _are_counts(depth):
            changed[name] = [min(x, _LAYERS) for x in depth]
        if not re.fullmatch(_DEPTH, name) or re.fullmatch(_NOT_DEPTH, name):
            continue
        if not _is_count(depth) or depth <= _MOST_LAYERS:
            continue
        lists = {
            key: x
            for key, x in values.items()
            if isinstance(x, list | tuple) and len(x) == depth and not key.startswith("conv_")
        }
        kinds = [str([x[layer] for x in lists.values()]) for layer in range(depth)]
        firsts = sorted({kinds.index(kind) for kind in kinds} | set(range(_LAYERS)))
        layers = firsts[:_MOST_LAYERS]
        changed |= {key: [x[layer] for layer in layers] for key, x in lists.items()}
        changed[name] = len(layers)
    return changed


def _defaults(kind: type[PreTrainedConfig]) -> Settings:
    try:
        return vars(kind())
    except Exception:  # it has settings without a default
        return {name: x.default for name, x in inspect.signature(kind).parameters.items()}


def _look_up(sizes: Mapping[str, int], name: str) -> int | None:
    return next((size for pattern, size in sizes.items() if re.fullmatch(pattern, name)), None)


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


def _are_counts(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(map(_is_count, value))
