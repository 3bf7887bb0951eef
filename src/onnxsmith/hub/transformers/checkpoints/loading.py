"""Choosing a checkpoint's class and task, and loading it in float32."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import configuration_auto, modeling_auto

from onnxsmith import ir
from onnxsmith.diagnostics import HubError
from onnxsmith.hub.adapters.config import Adapter
from onnxsmith.hub.fetching import read_json, reading
from onnxsmith.hub.front_end import Request
from onnxsmith.hub.shards import Weights
from onnxsmith.hub.streaming import Streamed
from onnxsmith.hub.tasks import FEATURES, TASKS
from onnxsmith.hub.transformers.checkpoints.adapting import adapt
from onnxsmith.hub.transformers.checkpoints.timm_models import is_timms, load_timm

if TYPE_CHECKING:
    from transformers.models.auto.auto_factory import _LazyAutoMapping


@dataclass
class Checkpoint:
    folder: Path
    model: transformers.PreTrainedModel
    task: str
    missing: set[str]  # weights that the files lack, so that they hold random numbers
    trust_remote_code: bool
    is_streamed: bool
    # The axes that the user wants dynamic, besides those that the preprocessors vary.
    dynamic_axes: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    whole_caches: bool = False


def load(folder: Path, request: Request, weights: Weights, is_backbone: bool = False) -> Checkpoint:
    """Of the request's tasks, the first that the model has a class for is taken.

    A model that `is_backbone` of another library's is loaded without its decoder.
    """
    tasks, trust_remote_code = request.tasks, request.trust_remote_code
    task = next(iter(tasks), None)
    if task and task not in TASKS:
        raise HubError("bad-call", f"the task {task} is not for models of transformers")
    with reading(folder):
        settings = read_json(folder / "config.json")
        check_supported(settings, trust_remote_code)
        config = transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=trust_remote_code
        )
        remote = settings.get("auto_map", {}) if trust_remote_code else {}
        if len(tasks) > 1:
            task = next((x for x in tasks if type(config) in _classes(TASKS[x])), task)
        if is_timms(settings) and settings.get("num_classes") == 0:
            task = task or FEATURES
        if request.adapter and not task:
            task = _task_of_adapter(request.adapter, config, remote)
        model_class = _class_of(folder, config, task, is_backbone, remote)
        missing: set[str] = set()
        if is_timms(settings):
            model = load_timm(folder, model_class, config)
        else:
            model, missing = _pretrained(folder, model_class, config, weights, request.widen)
        if request.adapter:
            missing -= adapt(model, request.adapter, folder, may_drop_head=bool(tasks))
    return Checkpoint(
        folder=folder,
        model=model,
        task=task or _task_of(model),
        missing=missing,
        trust_remote_code=trust_remote_code,
        is_streamed=bool(weights.streamed) and not is_timms(settings),
        dynamic_axes=request.dynamic_axes,
        whole_caches=request.whole_caches,
    )


def _pretrained(
    folder: Path,
    model_class: type[transformers.PreTrainedModel],
    config: transformers.PreTrainedConfig,
    weights: Weights,
    widen: bool,
) -> tuple[transformers.PreTrainedModel, set[str]]:
    """The model, and the names of the weights that the files lack."""
    options = {"config": config, "dtype": torch.float32, "output_loading_info": True}
    stored: dict[str, torch.Tensor] = {
        name: Streamed(ir.ArrayTensor(x), widen) for name, x in weights.streamed.items()
    }
    stored |= {name: torch.from_numpy(x) for name, x in weights.widened().items()}
    if stored:
        model, found = model_class.from_pretrained(None, state_dict=stored, **options)
        if (folder / "generation_config.json").is_file():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    else:
        model, found = model_class.from_pretrained(folder, **options)
    return model, set(found["missing_keys"])


def check_supported(settings: Mapping[str, object], trust_remote_code: bool) -> None:
    if settings.get("quantization_config"):
        fix = "export the original checkpoint, and choose a precision"
        raise HubError("model-unsupported", "the checkpoint is already quantized", fix=fix)
    is_known = settings.get("model_type") in configuration_auto.CONFIG_MAPPING
    if "auto_map" in settings and not is_known and not trust_remote_code:
        raise remote_code_refused()


def remote_code_refused() -> HubError:
    return HubError(
        "remote-code",
        "the model is defined by Python code that comes with it, which was not run",
        fix="read that code, then pass --trust-remote-code or trust_remote_code=True",
    )


def _task_of_adapter(
    adapter: Adapter, config: transformers.PreTrainedConfig, remote: dict[str, str]
) -> str | None:
    """It may have been trained with another head than the base's. None stands for the base's."""
    for task, ending in TASKS.items():
        has_class = type(config) in _classes(ending) or f"AutoModel{ending}" in remote
        is_named = adapter.class_name in _class_names(ending, config)
        if has_class and (task == adapter.task or is_named):
            return task
    return None


def _class_of(
    folder: Path,
    config: transformers.PreTrainedConfig,
    task: str | None,
    is_backbone: bool,
    remote: dict[str, str],
) -> type[transformers.PreTrainedModel]:
    """The class that the task asks for, or else the one that the checkpoint was saved from."""
    saved = (config.architectures or [""])[0]
    if task is None:
        for reference in remote.values():
            if isinstance(reference, str) and reference.endswith(f".{saved}"):
                return get_class_from_dynamic_module(reference, folder)
        if saved and hasattr(transformers, saved):
            return getattr(transformers, saved)
    for ending in _endings(config, task, is_backbone, saved):
        if reference := remote.get(f"AutoModel{ending}", ""):
            return get_class_from_dynamic_module(reference, folder)
        if type(config) in (classes := _classes(ending)):
            found = classes[type(config)]
            options = found if isinstance(found, tuple) else (found,)
            return next((x for x in options if x.__name__ == saved), options[0])
    message = f"transformers has no {task or FEATURES} class for {config.model_type} models"
    raise HubError("model-unsupported", message)


def _endings(
    config: transformers.PreTrainedConfig, task: str | None, is_backbone: bool, saved: str
) -> list[str]:
    has_encoder = config.is_encoder_decoder or saved.endswith("EncoderModel")
    if is_backbone and task == FEATURES and has_encoder:
        return ["ForTextEncoding"]
    if task == "text-generation" and not config.is_encoder_decoder:
        return [TASKS[task], "ForMultimodalLM"]  # of which the text part is then exported
    if task == "audio-text-to-text":
        return [TASKS[task], "ForSeq2SeqLM"]  # where transformers lists some of them
    if task:
        return [TASKS[task]]
    # Old checkpoints name no class, or one that is gone.
    guesses = ["ForSeq2SeqLM"] if config.is_encoder_decoder else ["ForImageClassification"]
    if "LM" in saved:
        guesses.append("ForCausalLM")
    return [*guesses, ""]


def _classes(ending: str) -> _LazyAutoMapping:
    return getattr(modeling_auto, f"AutoModel{ending}")._model_mapping


def _class_names(ending: str, config: transformers.PreTrainedConfig) -> Sequence[str]:
    """Only names, since looking a class up imports its module."""
    known = _classes(ending)._model_mapping.get(config.model_type, ())
    return [known] if isinstance(known, str) else known


def _task_of(model: transformers.PreTrainedModel) -> str:
    name = type(model).__name__
    for task, ending in TASKS.items():
        if name in _class_names(ending, model.config):
            return task
    return "text-generation" if model.can_generate() else name
