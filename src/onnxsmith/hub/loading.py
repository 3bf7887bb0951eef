"""Choosing a checkpoint's class and task, and loading it in float32."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import configuration_auto, modeling_auto

from onnxsmith import ir
from onnxsmith.diagnostics import HubError
from onnxsmith.hub.fetching import Source, read_json, reading
from onnxsmith.hub.sentence_pipeline import Pipeline, read_pipeline
from onnxsmith.hub.shards import Weights
from onnxsmith.hub.streaming import Streamed
from onnxsmith.hub.tasks import FEATURES, TASKS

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
    pipeline: Pipeline | None  # for a task of sentence-transformers
    # The axes that the user wants dynamic, besides those that the preprocessors vary.
    dynamic_axes: Mapping[str, Mapping[int, str]] = field(default_factory=dict)


def load(
    source: Source, tasks: Sequence[str], trust_remote_code: bool, weights: Weights, widen: bool
) -> Checkpoint:
    """Streamed weights stay in their files. They keep their element type unless `widen`.

    Of `tasks`, the first that the model has a class for is taken.
    """
    folder, task = source.model, next(iter(tasks), None)
    with reading(folder):
        pipeline = read_pipeline(source, task)
        settings = read_json(folder / "config.json")
        _check_supported(settings, trust_remote_code)
        config = transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=trust_remote_code
        )
        remote = settings.get("auto_map", {}) if trust_remote_code else {}
        if len(tasks) > 1:
            task = next((x for x in tasks if type(config) in _classes(TASKS[x])), task)
        model_class = _class_of(folder, config, task, pipeline, remote)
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
    task = pipeline.task if pipeline else task or _task_of(model)
    missing = set(found["missing_keys"])
    return Checkpoint(
        folder, model, task, missing, trust_remote_code, bool(weights.streamed), pipeline
    )


@contextmanager
def quietly() -> Iterator[None]:
    """Without the progress bars and advice of transformers and the hub's client."""
    logging = transformers.logging
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


def _check_supported(settings: Mapping[str, object], trust_remote_code: bool) -> None:
    if settings.get("quantization_config"):
        fix = "export the original checkpoint, and choose a precision"
        raise HubError("model-unsupported", "the checkpoint is already quantized", fix=fix)
    is_known = settings.get("model_type") in configuration_auto.CONFIG_MAPPING
    if "auto_map" in settings and not is_known and not trust_remote_code:
        raise HubError(
            "remote-code",
            "the model is defined by Python code that comes with it, which was not run",
            fix="read that code, then pass --trust-remote-code or trust_remote_code=True",
        )


def _class_of(
    folder: Path,
    config: transformers.PreTrainedConfig,
    task: str | None,
    pipeline: Pipeline | None,
    remote: dict[str, str],
) -> type[transformers.PreTrainedModel]:
    """The class that the task asks for, or else the one that the checkpoint was saved from."""
    saved = (config.architectures or [""])[0]
    if task is None and pipeline is None:
        for reference in remote.values():
            if isinstance(reference, str) and reference.endswith(f".{saved}"):
                return get_class_from_dynamic_module(reference, folder)
        if saved and hasattr(transformers, saved):
            return getattr(transformers, saved)
    for ending in _endings(config, task, pipeline, saved):
        if reference := remote.get(f"AutoModel{ending}", ""):
            return get_class_from_dynamic_module(reference, folder)
        if type(config) in (classes := _classes(ending)):
            found = classes[type(config)]
            return found[0] if isinstance(found, tuple) else found
    wanted = pipeline.task if pipeline else task or FEATURES
    message = f"transformers has no {wanted} class for {config.model_type} models"
    raise HubError("model-unsupported", message)


def _endings(
    config: transformers.PreTrainedConfig, task: str | None, pipeline: Pipeline | None, saved: str
) -> list[str]:
    if pipeline:
        task = pipeline.backbone.task
        if task == FEATURES and (config.is_encoder_decoder or saved.endswith("EncoderModel")):
            return ["ForTextEncoding"]
    if task:
        return [TASKS[task]]
    # Old checkpoints name no class, or one that is gone.
    guesses = ["ForSeq2SeqLM"] if config.is_encoder_decoder else ["ForImageClassification"]
    if "LM" in saved:
        guesses.append("ForCausalLM")
    return [*guesses, ""]


def _classes(ending: str) -> _LazyAutoMapping:
    return getattr(modeling_auto, f"AutoModel{ending}")._model_mapping


def _task_of(model: transformers.PreTrainedModel) -> str:
    """Only names are compared, since looking a class up imports its module."""
    name = type(model).__name__
    for task, ending in TASKS.items():
        known = _classes(ending)._model_mapping.get(model.config.model_type, ())
        if name in ([known] if isinstance(known, str) else known):
            return task
    return "text-generation" if model.can_generate() else name
