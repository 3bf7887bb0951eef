"""What the tasks of detection and segmentation share.

A head reads its backbone's stages by their numbers and widths. So these configs keep their stages,
and all widths are divided by one factor.
"""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel, ResNetConfig

from .building import saved_model, tokens
from .checking import Tensors
from .shrinking import Settings
from .single_graphs import same_outputs
from .trial import Check

_WIDTH = (
    r"(?!num_)\w*channels|\w*(hidden|embed|embedding|intermediate|feature|ffn|feat)_(size|dim)s?"
    r"|d_model|head_dim|\w*(feedforward\w*|encoder_width|conv_dim|mask_dim)"
)
_MOST = {r"(en|de)coder_layers|depths|stage_num_blocks|stage_numb_of_layers": 2, "num_queries": 12}
_SIDE = 128  # in place of a larger one in the config
_SIZES = ([(128, 192), (224, 160)], [(224, 224), (336, 336)], [(256, 256)] * 2)

# The defaults of some configs lack what their model needs.
_CONVOLUTIONS = ["reduce_channel", "return_channel"] + [
    f"{kind}_{length}ratio"
    for kind in (
        "vertical_long_to_small_conv",
        "horizontal_small_to_long_conv",
        "symmetric_conv_long",
    )
    for length in ("long", "mid", "short")
]
_TEXT_DETECTOR = {
    "intraclass_block_config": dict.fromkeys(_CONVOLUTIONS, (3, 1, 1)),
    "kernel_list": [3, 2, 2],
    "scale_factor_list": [1, 2, 4, 8],
}
_PYRAMID = {
    "model_type": "pp_lcnet_v4",
    "stem_channels": [3, 8, 16],
    "block_configs": [[[3, 16, 16, stride, True]] for stride in (1, 2, 2, 2)],
    "out_indices": [1, 2, 3, 4],
}
_SAPIENS_HEAD = {"upsample_out_channels": [256], "conv_out_channels": [256]}
_MISSING: dict[str, Settings] = {
    "beit": {"out_indices": [3, 5, 7, 11]},
    "lw_detr": {"projector_scale_factors": [1.0]},
    "pp_doclayout_v2": {"class_thresholds": [0.01, 0.02], "class_order": [1, 0]},
    "pp_ocrv5_server_det": _TEXT_DETECTOR,
    "pp_ocrv6_medium_det": _TEXT_DETECTOR | {"backbone_config": _PYRAMID},
    "pp_ocrv6_small_det": {"layer_list_out_channels": [16] * 4, "backbone_config": _PYRAMID},
    "sapiens2": {"head_config": _SAPIENS_HEAD},
}


def configs(name: str) -> Iterator[PreTrainedConfig]:
    kind, settings = CONFIG_MAPPING[name], _MISSING.get(name, {})
    backbone = getattr(kind(**copy.deepcopy(settings)), "backbone_config", None)
    if backbone is not None and backbone.model_type == "timm_backbone":  # which needs that library
        settings = settings | {"backbone_config": ResNetConfig(out_indices=backbone.out_indices)}
    for factor in (8, 4, 2, 1):
        yield kind(**_shrunk(kind(**copy.deepcopy(settings)).to_dict(), factor))


def _shrunk(value: Any, factor: int, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _shrunk(x, factor, str(key)) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_shrunk(x, factor, name) for x in value]
    if type(value) is not int:
        return value
    if re.fullmatch(_WIDTH, name) and value % factor == 0:
        return value // factor
    if name == "image_size" and value % 16 == 0 and value % 14:
        return min(value, _SIDE)
    return min([value, *(most for pattern, most in _MOST.items() if re.fullmatch(pattern, name))])


def prepare(auto_class: Any, config: PreTrainedConfig, source: Path) -> Check:
    model = saved_model(auto_class, config, source)
    calls = _calls(model)
    _fit_batch_norms(model, calls[0])
    model.save_pretrained(source)
    result = model(**calls[1])
    names = [name for name in result if name.endswith("logits") or name.startswith("pred_")]
    names = [name for name in names if torch.is_tensor(result[name]) and "enc" not in name]
    return same_outputs(model, calls, names or [next(iter(result))])


def _calls(model: PreTrainedModel) -> list[Tensors]:
    """Two calls, at the config's size or else at the first sizes that the model accepts."""
    size = getattr(model.config, "image_size", None)
    for sizes in [[np.broadcast_to(size, 2).tolist()] * 2] if size else _SIZES:
        calls = [_call(model, rows, *each) for rows, each in zip((3, 1), sizes)]
        try:
            for call in calls:
                model(**call)
            return calls
        except (RuntimeError, ValueError) as error:
            refusal = error
    raise refusal


def _call(model: PreTrainedModel, rows: int, height: int, width: int) -> Tensors:
    taken = inspect.signature(model.forward).parameters
    if "pixel_values_videos" in taken:
        return {"pixel_values_videos": torch.randn(rows, 5 - rows, 3, height, width)}
    call = {"pixel_values": torch.randn(rows, 3, height, width)}
    if "task_inputs" in taken:
        call["task_inputs"] = tokens(rows, model.config.task_seq_len)
    return call


def _fit_batch_norms(model: PreTrainedModel, call: Tensors) -> None:
    """With their initial statistics, features fade to one value, and every choice is a tie."""

    def fit(norm: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        variance, mean = torch.var_mean(inputs[0].transpose(0, 1).flatten(1), 1)
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance + variance.mean())  # so that no channel magnifies rounding

    with ExitStack() as hooks:
        for module in model.modules():
            if getattr(module, "running_var", None) is not None:  # frozen ones have no common class
                hooks.enter_context(module.register_forward_pre_hook(fit))
        model(**call)
