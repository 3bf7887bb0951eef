"""Loading a pipeline in float32."""

from __future__ import annotations

from pathlib import Path

import diffusers
import torch
import transformers

from onnxsmith import diagnostics
from onnxsmith.diagnostics import HubError
from onnxsmith.hub.fetching import (
    ADAPTER_CONFIG,
    PIPELINE_INDEX,
    components_of,
    read_json,
    reading,
)
from onnxsmith.hub.transformers.checkpoints.loading import check_supported, remote_code_refused

SAFETY_CHECKER = "safety_checker"
_LIBRARIES = {"diffusers": diffusers, "transformers": transformers}


def load(folder: Path, trust_remote_code: bool) -> diffusers.DiffusionPipeline:
    """It has no safety checker, which could blacken the pictures that are to be compared."""
    with reading(folder):
        components = components_of(folder)
        if _has_own_code(folder) and not trust_remote_code:
            raise remote_code_refused()
        given: dict[str, torch.nn.Module | None] = {}
        for name, (library, class_name) in components.items():
            kind = getattr(_LIBRARIES.get(library), class_name, None)
            if name == SAFETY_CHECKER:
                given[name] = None
            elif isinstance(kind, type) and issubclass(kind, torch.nn.Module):
                given[name] = _model(folder / name, kind)
        pipeline = diffusers.DiffusionPipeline.from_pretrained(
            folder, torch_dtype=torch.float32, trust_remote_code=trust_remote_code, **given
        )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _has_own_code(folder: Path) -> bool:
    files = [folder / name / f"{x.library}.py" for name, x in components_of(folder).items()]
    is_own_class = isinstance(read_json(folder / PIPELINE_INDEX).get("_class_name"), list)
    return is_own_class or any(map(Path.is_file, files))


def _model(
    folder: Path, kind: type[diffusers.ModelMixin | transformers.PreTrainedModel]
) -> torch.nn.Module:
    """The pipeline would load it too, but without a word on weights that the files lack."""
    check_supported(read_json(folder / "config.json"), trust_remote_code=True)
    if (folder / ADAPTER_CONFIG).is_file():
        message = f"the pipeline's {folder.name} has an adapter, which cannot be merged here"
        raise HubError("model-unsupported", message, fix="fuse it, and save the pipeline")
    weights = [x.name for pattern in ("*.safetensors", "*.bin") for x in folder.glob(pattern)]
    has_only_halves = bool(weights) and all(".fp16" in name for name in weights)
    model, found = kind.from_pretrained(
        folder,
        torch_dtype=torch.float32,
        variant="fp16" if has_only_halves else None,
        output_loading_info=True,
    )
    if missing := sorted(found["missing_keys"]):
        message = f"the pipeline's {folder.name} lacks weights: {diagnostics.format_value(missing)}"
        raise HubError("untrained-weights", message)
    return model
