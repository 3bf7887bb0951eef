"""A part is what becomes one ONNX file: a module with flat, named inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from transformers import PreTrainedModel

from onnxsmith import diagnostics
from onnxsmith.diagnostics import ExportError, HubError, Level
from onnxsmith.exporter import Program, export
from onnxsmith.exporter.frontend import TracedOutput, trace_outputs
from onnxsmith.hub.examples import (
    BATCH,
    Example,
    Tensors,
    example_for,
    parameters_of,
    random_tokens,
)
from onnxsmith.hub.layout import MODEL, data_file, graph_name
from onnxsmith.hub.loading import Checkpoint
from onnxsmith.options import Options
from onnxsmith.verifier.trials import Feeds

PAST, PAST_ENCODED = "past_sequence_length", "past_encoder_length"
PAST_WIDTH = "past_head_size"
_RESIZES = "interpolate_pos_encoding"  # without it, a ViT takes pictures of one size
Function = Callable[[Tensors], Tensors]

_FROM_LOOPS = ("frozen-size", "loop-state", "unsupported-write")


class Part(NamedTuple):
    file: str
    model: torch.nn.Module  # it owns the weights
    function: Function
    example: Example
    single: Part | None = None  # of one token a call, for a model that loops over them in Python

    def export(
        self, folder: Path | None, options: Options, arguments: Mapping[str, object]
    ) -> Program:
        try:
            return self._export(folder, options, arguments)
        except ExportError as error:
            if error.code not in _FROM_LOOPS or self.single is None:
                raise
        warn_of_limit("it takes one token a call, as the model's loop over them cannot be exported")
        return self.single.export(folder, options, arguments)

    def _export(
        self, folder: Path | None, options: Options, arguments: Mapping[str, Any]
    ) -> Program:
        shapes = {
            name: {axis: _dim(label) for axis, label in axes.items()}
            for name, axes in self.example.axes.items()
        }
        module, inputs = _Flat(self.model, self.function), self.example.inputs
        name = graph_name(self.file, options)
        return export(
            module,
            (),
            folder and folder / name,
            kwargs=inputs,
            dynamic_shapes=shapes,
            target=options.target.name,
            opset_version=options.opset_version,
            optimize=options.optimize,
            outputs=options.outputs,
            skip_padding=options.skip_padding,
            verify=options.verify,
            provider=options.provider,
            rtol=options.tolerance.rtol,
            atol=options.tolerance.atol,
            precision=options.precision,
            activations=options.activations,
            calibration=cast("Iterable[Feeds] | str | None", options.calibration),
            keep=options.keep,
            max_drift=options.max_drift,
            external_data=data_file(name, options) if folder else None,
            **arguments,
        )


def outputs_of(
    checkpoint: Checkpoint, function: Function, inputs: Tensors
) -> dict[str, TracedOutput]:
    """What a function of the model returns, each with the untrained weights behind it."""
    return trace_outputs(_Flat(checkpoint.model, function), inputs, checkpoint.missing)


def require_trained(checkpoint: Checkpoint, output: TracedOutput) -> None:
    if output.weights:
        raise HubError(
            "untrained-weights",
            f"the checkpoint lacks weights that {type(checkpoint.model).__name__} needs for "
            f"{checkpoint.task}: {diagnostics.format_value(sorted(output.weights))}",
            fix="choose the task that it was trained for",
        )


def whole_model(checkpoint: Checkpoint) -> Part:
    """A model that is run once for each input, and returns what its task is about."""
    model, example = checkpoint.model, example_for(checkpoint)
    if "decoder_input_ids" in parameters_of(model) and model.base_model is model:
        example.add("decoder_input_ids", random_tokens(model, 2, 5), {0: BATCH, 1: "target_length"})

    settings = uncached(model)
    if "pixel_values" in checkpoint.dynamic_axes and _RESIZES in parameters_of(model):
        settings[_RESIZES] = True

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


def warn_of_limit(what: str) -> None:
    diagnostics.report("model-unsupported", f"the graph is limited: {what}", level=Level.WARNING)


def uncached(model: PreTrainedModel) -> dict[str, bool]:
    return {"use_cache": False} if "use_cache" in parameters_of(model) else {}


class _Flat(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, function: Function) -> None:
        super().__init__()
        self.model, self.function, self.__name__ = model, function, type(model).__name__

    def forward(self, **inputs: torch.Tensor) -> Tensors:
        return self.function(inputs)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.nn.Module]]:
        """Weights and modules keep the names that they have in the model."""
        return self.model.named_modules(*args, **kwargs)


def _dim(label: str) -> torch.export.Dim | str:
    """Only a cache is ever empty, which spares the tracer the model's branches for empty inputs."""
    return (
        torch.export.Dim(label, min=int(label not in (PAST, PAST_ENCODED, PAST_WIDTH)))
        if label.isidentifier()
        else label
    )
