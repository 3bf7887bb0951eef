"""Putting an adapter's weights into a loaded model. What was streamed stays streamed."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.pytorch_utils import Conv1D

from onnxsmith import ir
from onnxsmith.diagnostics import HubError
from onnxsmith.exporter.frontend import from_numpy, to_numpy
from onnxsmith.hub.adapters.config import Adapter, unmergeable
from onnxsmith.hub.adapters.lora import with_lora
from onnxsmith.hub.shards import mapped
from onnxsmith.hub.streaming import Streamed
from onnxsmith.ir.tensors import Array

# The module that a key is about, and what it holds for that module.
_LORA_KEY = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|B\.bias|magnitude_vector)(?:\.weight)?")
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)


def merge(model: transformers.PreTrainedModel, adapter: Adapter, may_drop_head: bool) -> set[str]:
    """Returns the names of the weights that the adapter has whole, such as those of a new head."""
    saved = _read(adapter.weights)
    names = _names_in(model, saved, may_drop_head)
    factors: dict[torch.nn.Module, dict[str, Array]] = defaultdict(dict)
    trained_as: dict[torch.nn.Module, str] = {}
    replaced: set[str] = set()
    sizes = _resizable(model)
    for key, name in names.items():
        if found := _LORA_KEY.fullmatch(name):
            module = _module(model, found[1])
            factors[module][found[2]] = saved[key].astype(np.float32, copy=False)
            trained_as[module] = key.removesuffix(name.removeprefix(found[1]))
        else:
            name = name.replace(".base_layer.", ".")
            replaced |= _replace(model, name, saved[key], adapter.has_own_copy(key), sizes)
    if not factors:
        raise unmergeable(f"{adapter.weights.name} holds no LoRA weights", fix="save it again")
    for module, own in factors.items():
        _add_lora(module, trained_as[module], own, adapter)
    return replaced


def _read(file: Path) -> dict[str, Array]:
    if file.suffix == ".safetensors":
        arrays = mapped([file])
    else:
        tensors = torch.load(file, map_location="cpu", weights_only=True)
        arrays = {key: to_numpy(tensor) for key, tensor in tensors.items()}
    return {key.removeprefix("base_model.model."): array for key, array in arrays.items()}


def _names_in(
    model: transformers.PreTrainedModel, saved: Mapping[str, Array], may_drop_head: bool
) -> dict[str, str]:
    """The model's name for each key. It may have a head where the trained one had none, or not."""
    prefix = f"{model.base_model_prefix}."
    prefixed = [key for key in saved if key.startswith(prefix)]
    if model.base_model is model and prefixed:
        return {key: key.removeprefix(prefix) for key in (prefixed if may_drop_head else saved)}
    children = dict(model.named_children())
    if model.base_model is not model and not any(key.split(".")[0] in children for key in saved):
        return {key: prefix + key for key in saved}
    return {key: key for key in saved}


def _resizable(model: transformers.PreTrainedModel) -> dict[int, tuple[object, str]]:
    """By their values, the settings that training may have changed along with a weight's rows."""
    text = model.config.get_text_config()
    return {
        getattr(config, name, -1): (config, name)
        for config, name in ((model.config, "num_labels"), (text, "vocab_size"))
    }


def _replace(
    model: transformers.PreTrainedModel,
    name: str,
    array: Array,
    is_untied: bool,
    sizes: Mapping[int, tuple[object, str]],
) -> set[str]:
    """Returns the weight's name, and those that are tied to it."""
    owner, _, attribute = name.rpartition(".")
    old = getattr(_module(model, owner), attribute, None)
    if not isinstance(old, torch.Tensor):
        raise _misfit(f"{type(model).__name__} has no {name}")
    if old.shape != array.shape:
        if old.shape[1:] != array.shape[1:] or old.shape[0] not in sizes:
            raise _misfit(f"its {name} has the shape {array.shape}, not {tuple(old.shape)}")
        setattr(*sizes[old.shape[0]], array.shape[0])
    tied = [] if is_untied else model.named_parameters(remove_duplicate=False)
    names = {name, *(other for other, weight in tied if weight is old)}
    new = _like(old, ir.ArrayTensor(array))
    for each in names:
        owner, _, attribute = each.rpartition(".")
        setattr(model.get_submodule(owner), attribute, new)
    return names


def _add_lora(
    module: torch.nn.Module, name: str, factors: Mapping[str, Array], adapter: Adapter
) -> None:
    """Only this module changes, and none that shares its weight, as when peft runs the adapter."""
    is_transposed = isinstance(module, Conv1D | torch.nn.Embedding)
    is_convolution = isinstance(module, _CONVOLUTIONS) and module.groups == 1
    if not (is_transposed or is_convolution or isinstance(module, torch.nn.Linear)):
        raise unmergeable(f"it adapts {name}, a {type(module).__name__}")
    needed = {"A", "B", "magnitude_vector"} if adapter.settings.get("use_dora") else {"A", "B"}
    if needed != factors.keys() - {"B.bias"}:
        raise unmergeable(f"its weights for {name} do not suit its config", fix="save it again")
    weight, down, up = module.weight, factors["A"], factors["B"]
    assert isinstance(weight, torch.Tensor)
    shape = (len(up), *down.shape[1:])
    if (shape[::-1] if is_transposed else shape) != weight.shape or up[0].size != len(down):
        raise _misfit(f"its weights for {name} do not fit one of the shape {tuple(weight.shape)}")
    scale = adapter.scale(name, rank=len(down))
    magnitude = factors.get("magnitude_vector")
    merged = with_lora(_stored(weight), down, up * scale, magnitude, is_transposed)
    module.weight = _like(weight, merged)
    if "B.bias" in factors:
        bias = factors["B.bias"] * scale
        if isinstance(module.bias, torch.Tensor):
            bias = bias + _stored(module.bias).numpy().astype(np.float32)
        module.bias = _like(weight, ir.ArrayTensor(bias))


def _stored(weight: torch.Tensor) -> ir.Tensor:
    return weight.stored if isinstance(weight, Streamed) else ir.ArrayTensor(to_numpy(weight))


def _like(old: torch.Tensor, value: ir.Tensor) -> torch.Tensor:
    """The value, streamed if `old` is, and a parameter if `old` is."""
    if isinstance(old, Streamed):
        new: torch.Tensor = Streamed(value, old.widen)
    else:
        new = from_numpy(value.numpy()).to(old.dtype, copy=True)
    is_parameter = isinstance(old, torch.nn.Parameter)
    return torch.nn.Parameter(new, old.requires_grad) if is_parameter else new


def _module(model: torch.nn.Module, name: str) -> torch.nn.Module:
    try:
        return model.get_submodule(name)
    except AttributeError:
        raise _misfit(f"{type(model).__name__} has no {name}") from None


def _misfit(why: str) -> HubError:
    return unmergeable(why, fix="check that the base and the task are those it was trained on")
