"""The check of a model that is one graph, and is run once."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import PreTrainedModel

from .checking import Graph, Tensors, require_close, require_informative
from .trial import Check


def same_outputs(
    model: PreTrainedModel, calls: Sequence[Tensors], names: Sequence[str] = ("logits",)
) -> Check:
    """Run the model on each of the `calls` now, and check the outputs of those `names` later."""
    results = [model(**inputs) for inputs in calls]
    require_informative(*(result[name] for result in results for name in names))

    def check(folder: Path) -> None:
        graph = Graph(folder / "model.onnx")
        for inputs, result in zip(calls, results):
            feeds = dict(inputs)
            if "input_ids" in inputs:
                feeds.setdefault("token_type_ids", torch.zeros_like(inputs["input_ids"]))
            outputs = graph.run(feeds)
            for name in names:
                got, wanted = outputs[name], result[name]
                mask = inputs.get("attention_mask")
                if mask is not None and got.shape[:2] == wanted.shape[:2] == mask.shape:
                    got, wanted = got[mask.bool()], wanted[mask.bool()]  # padding means nothing
                require_close(name, got, wanted)

    return check
