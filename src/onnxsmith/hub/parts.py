"""A part is what becomes one ONNX file: a module with flat, named inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

from onnxsmith import diagnostics
from onnxsmith.diagnostics import Level
from onnxsmith.exporter import Program, export
from onnxsmith.hub.layout import data_file, graph_name
from onnxsmith.options import Options
from onnxsmith.verifier.embedding import OPTIONAL
from onnxsmith.verifier.trials import Feeds

BATCH, SEQUENCE = "batch_size", "sequence_length"
PAST, PAST_ENCODED = "past_sequence_length", "past_encoder_length"
PAST_WIDTH, PAST_WINDOW = "past_head_size", "past_window"
PROMPT_LENGTH = "prompt_length"
POINTS, BOXES = "num_points", "num_boxes"
FROM_LOOPS = ("frozen-size", "loop-state", "unsupported-write")  # codes of errors


Tensors = dict[str, torch.Tensor]
Function = Callable[[Tensors], Tensors]


@dataclass
class Example:
    inputs: Tensors = field(default_factory=dict)
    axes: dict[str, dict[int, str]] = field(default_factory=dict)

    def add(self, name: str, tensor: torch.Tensor, axes: dict[int, str]) -> None:
        self.inputs[name], self.axes[name] = tensor, axes


class Part(NamedTuple):
    file: str
    model: torch.nn.Module  # it owns the weights
    function: Function
    example: Example
    # Given what its export raised: a part that asks less of the model, if that may help.
    fallback: Callable[[Exception], Part | None] | None = None

    def export(
        self, folder: Path | None, options: Options, arguments: Mapping[str, object]
    ) -> Program:
        try:
            with diagnostics.stage(self.file):
                return self._export(folder, options, arguments)
        except Exception as error:
            if self.fallback is None or (simpler := self.fallback(error)) is None:
                raise
        return simpler.export(folder, options, arguments)

    def _export(
        self, folder: Path | None, options: Options, arguments: Mapping[str, Any]
    ) -> Program:
        shapes = {
            name: {axis: _dim(label) for axis, label in axes.items()}
            for name, axes in self.example.axes.items()
        }
        module, inputs = FlatModule(self.model, self.function), self.example.inputs
        name = graph_name(self.file, options)
        if folder:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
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


def warn_of_limit(what: str) -> None:
    diagnostics.report("model-unsupported", f"the graph is limited: {what}", level=Level.WARNING)


class FlatModule(torch.nn.Module):
    """A function of named tensors, as the module that `export` takes."""

    def __init__(self, model: torch.nn.Module, function: Function) -> None:
        super().__init__()
        self.model, self.function, self.__name__ = model, function, type(model).__name__

    def forward(self, **inputs: torch.Tensor) -> Tensors:
        return self.function(inputs)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.nn.Module]]:
        """Weights and modules keep the names that they have in the model."""
        return self.model.named_modules(*args, **kwargs)


def _dim(label: str) -> torch.export.Dim | str:
    """Few axes are ever empty, which spares the tracer the model's branches for empty inputs."""
    may_be_empty = label.startswith(("past_", OPTIONAL)) or label in (POINTS, BOXES)
    return torch.export.Dim(label, min=int(not may_be_empty)) if label.isidentifier() else label
