"""What a function of a model returns, and whether trained weights stand behind that."""

from __future__ import annotations

from transformers import PreTrainedModel

from onnxsmith import diagnostics
from onnxsmith.diagnostics import HubError
from onnxsmith.exporter.frontend import TracedOutput, trace_outputs
from onnxsmith.hub.parts import FlatModule, Function, Part, Tensors
from onnxsmith.hub.transformers.checkpoints.loading import Checkpoint
from onnxsmith.hub.transformers.inputs.examples import parameters_of


def outputs_of(
    checkpoint: Checkpoint, function: Function, inputs: Tensors
) -> dict[str, TracedOutput]:
    """What a function of the model returns, each with the untrained weights behind it."""
    return trace_outputs(FlatModule(checkpoint.model, function), inputs, checkpoint.missing)


def require_trained(checkpoint: Checkpoint, output: TracedOutput) -> None:
    if output.weights:
        raise HubError(
            "untrained-weights",
            f"the checkpoint lacks weights that {type(checkpoint.model).__name__} needs for "
            f"{checkpoint.task}: {diagnostics.format_value(sorted(output.weights))}",
            fix="choose the task that it was trained for",
        )


def require_all_trained(checkpoint: Checkpoint, part: Part) -> None:
    if checkpoint.missing:
        for output in outputs_of(checkpoint, part.function, part.example.inputs).values():
            require_trained(checkpoint, output)


def uncached(model: PreTrainedModel) -> dict[str, bool]:
    return {"use_cache": False} if "use_cache" in parameters_of(model) else {}
