"""Short runs of a pipeline, and the calls that it makes to its models."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import diffusers
import numpy as np
import torch
from PIL import Image

from onnxsmith.diagnostics import HubError
from onnxsmith.hub.diffusers.methods import VAE_DECODER, VAE_ENCODER, Arguments, Call, Method
from onnxsmith.ir.tensors import Array
from onnxsmith.verifier import reason

_PROMPTS = ["A small boat drifted past the old mill.", "Rain.", "The lights of a harbour at night"]


class Run(NamedTuple):
    prompts: int
    height: int  # of the latents, as is the width
    width: int
    tokens: int
    steps: int


# They differ in every size, so the axes in which their calls differ are the dynamic ones.
OBSERVED = (Run(2, 8, 16, 12, steps=1), Run(3, 16, 24, 20, steps=1))
CHECKED = Run(1, 24, 16, 17, steps=3)


def parameters_of(pipeline: diffusers.DiffusionPipeline) -> list[str]:
    return list(inspect.signature(pipeline.__call__).parameters)


def pictures(pipeline: diffusers.DiffusionPipeline, run: Run) -> Array:
    """What the pipeline paints, always from the same noise."""
    scale = getattr(pipeline, "vae_scale_factor", 1)
    height, width = run.height * scale, run.width * scale
    noise = np.random.default_rng(0).integers(0, 256, (run.prompts, height, width, 3), np.uint8)
    images = [Image.fromarray(x) for x in noise]
    offered = {
        "prompt": _PROMPTS[: run.prompts],
        "height": height,
        "width": width,
        "max_sequence_length": run.tokens,
        "num_inference_steps": run.steps,
        "image": images,
        "control_image": images,
        "mask_image": [x.convert("L") for x in images],
        "strength": 1.0,  # or else so few steps are rounded down to none
        "use_resolution_binning": False,
        "output_type": "np",
    }
    arguments = {name: offered[name] for name in parameters_of(pipeline) if name in offered}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        return np.asarray(pipeline(**arguments)[0])


def observe(
    pipeline: diffusers.DiffusionPipeline, methods: Sequence[Method]
) -> dict[Method, list[Call]]:
    """The calls of each method that the pipeline uses."""
    calls: dict[str, list[Call]] = {method.folder: [] for method in methods}

    def record(folder: str, real: Callable[..., Any], arguments: Arguments) -> object:
        calls[folder].append(Call(arguments, real(**arguments)))
        return calls[folder][-1].result

    with ExitStack() as stack:
        for method in methods:
            stack.enter_context(method.replaced(functools.partial(record, method.folder)))
        try:
            for run in OBSERVED:
                pictures(pipeline, run)
            # The same folder serves the pipelines that start from a picture.
            if VAE_ENCODER in calls and not calls[VAE_ENCODER]:
                for decoded in calls[VAE_DECODER]:
                    with torch.no_grad():
                        pipeline.vae.encode(decoded.result[0].clamp(-1, 1))
        except Exception as error:
            message = f"{type(pipeline).__name__} fails on a short, small run: {reason(error)}"
            fix = "call onnxsmith.export on each of its models, with an example"
            raise HubError("model-unsupported", message, fix=fix) from error
    return {method: calls[method.folder] for method in methods if calls[method.folder]}
