"""Models that embed two kinds of data apart, as CLIP does: a graph for each tower."""

from __future__ import annotations

import inspect
from typing import NamedTuple

import numpy as np
import torch

from onnxsmith.exporter.frontend import trace_outputs
from onnxsmith.hub.parts import BATCH, Example, FlatModule, Part, Tensors
from onnxsmith.hub.transformers.checkpoints.loading import Checkpoint
from onnxsmith.hub.transformers.one_pass.composites import Arrays, Route, Run, Split
from onnxsmith.hub.transformers.one_pass.whole_models import settings_for


class _Tower(NamedTuple):
    """transformers' names for one kind of data. Its graph is named after its module."""

    kind: str
    module: str

    @property
    def file(self) -> str:
        return f"{self.module}.onnx"

    @property
    def embeds(self) -> str:
        return f"{self.kind}_embeds"

    @property
    def method(self) -> str:
        return f"get_{self.kind}_features"


_TOWERS = (
    _Tower("text", "text_model"),
    _Tower("image", "vision_model"),
    _Tower("audio", "audio_model"),
)


def with_towers(checkpoint: Checkpoint, whole: Part) -> Split | None:
    """None unless the model gives one vector for each item of two kinds of data."""
    towers = [tower for tower in _TOWERS if hasattr(checkpoint.model, tower.method)]
    examples = {tower: _example(checkpoint, tower, whole.example) for tower in towers}
    if len(towers) < 2 or not all(example.inputs for example in examples.values()):
        return None
    outputs = trace_outputs(FlatModule(whole.model, whole.function), whole.example.inputs, set())
    if not all(x.embeds in outputs and outputs[x.embeds].blank.ndim == 2 for x in towers):
        return None
    parts = [_part(checkpoint, tower, example) for tower, example in examples.items()]
    return Split([whole, *parts], [whole.file], [_route(whole, towers)])


def _example(checkpoint: Checkpoint, tower: _Tower, whole: Example) -> Example:
    taken = inspect.signature(getattr(checkpoint.model, tower.method)).parameters
    example = Example()
    for name, axes in whole.axes.items():
        if axes.get(0) == f"{tower.kind}_{BATCH}":
            example.add(name, whole.inputs[name], axes | {0: BATCH})
    return example if taken.keys() >= example.inputs.keys() else Example()


def _part(checkpoint: Checkpoint, tower: _Tower, example: Example) -> Part:
    """The outputs are those of transformers' class for that tower.

    A tower that ends in a projection gives only its vector, so its last layer may skip the rest.
    """
    model = checkpoint.model
    method = getattr(model, tower.method)
    settings = settings_for(checkpoint, method)

    def everything(inputs: Tensors) -> Tensors:
        result = method(**inputs, **settings)
        if isinstance(result, torch.Tensor):  # as before transformers 5, and so in remote code
            return {tower.embeds: result}
        states = {x: result[x] for x in ("last_hidden_state", "pooler_output") if x in result}
        return {tower.embeds: result["pooler_output"], **states}

    def vector(inputs: Tensors) -> Tensors:
        return {tower.embeds: everything(inputs)[tower.embeds]}

    outside = {x for x, _ in model.named_parameters() if not x.startswith(f"{tower.module}.")}
    outputs = trace_outputs(FlatModule(model, vector), example.inputs, outside)
    return Part(tower.file, model, vector if outputs[tower.embeds].weights else everything, example)


def _route(whole: Part, towers: list[_Tower]) -> Route:
    """The whole model compares directions, and a tower's vector may have any length."""

    def by_model(inputs: Tensors) -> Tensors:
        outputs = whole.function(inputs)
        return {x.embeds: torch.nn.functional.normalize(outputs[x.embeds]) for x in towers}

    def by_graphs(run: Run, feeds: Arrays) -> Arrays:
        vectors = {x.embeds: run(x.file, feeds)[x.embeds] for x in towers}
        return {name: x / np.linalg.norm(x, axis=1, keepdims=True) for name, x in vectors.items()}

    return Route("the towers' embeddings", whole.example.inputs, by_model, by_graphs)
