"""Models that are one graph, which is run once for each input."""

from __future__ import annotations

import inspect
from collections.abc import Callable

import torch

from onnxsmith import diagnostics
from onnxsmith.diagnostics import Level
from onnxsmith.hub.layout import MODEL
from onnxsmith.hub.parts import BATCH, Example, Part, Tensors
from onnxsmith.hub.transformers.checkpoints.loading import Checkpoint
from onnxsmith.hub.transformers.inputs.examples import example_for, parameters_of, random_tokens
from onnxsmith.hub.transformers.outputs import outputs_of, require_trained, uncached

_RESIZES = "interpolate_pos_encoding"  # without it, a ViT takes pictures of one size


def whole_model(checkpoint: Checkpoint, example: Example | None = None) -> Part:
    """A model that is run once for each input, and returns what its task is about."""
    model, example = checkpoint.model, example or example_for(checkpoint)
    if "decoder_input_ids" in parameters_of(model) and model.base_model is model:
        example.add("decoder_input_ids", random_tokens(model, 2, 5), {0: BATCH, 1: "target_length"})

    settings = uncached(model) | settings_for(checkpoint, model.forward)

    def everything(inputs: Tensors) -> Tensors:
        result = model(**inputs, **settings)
        return {name: value for name, value in result.items() if isinstance(value, torch.Tensor)}

    outputs = outputs_of(checkpoint, everything, example.inputs)
    names = [name for name in outputs if "logits" not in outputs or "hidden_state" not in name]
    require_trained(checkpoint, outputs[names[0]])
    for name in [name for name in names if outputs[name].weights]:
        names.remove(name)
        message = f"the output {name} is left out, as the checkpoint lacks its weights"
        diagnostics.report("untrained-weights", message, level=Level.WARNING)

    def chosen(inputs: Tensors) -> Tensors:
        result = everything(inputs)
        return {name: result[name] for name in names}

    return Part(MODEL, model, chosen, example)


def settings_for(checkpoint: Checkpoint, method: Callable[..., object]) -> dict[str, bool]:
    """The arguments that let a method of the model take the axes that the user made dynamic."""
    can_resize = _RESIZES in inspect.signature(method).parameters
    return {_RESIZES: True} if can_resize and "pixel_values" in checkpoint.dynamic_axes else {}
