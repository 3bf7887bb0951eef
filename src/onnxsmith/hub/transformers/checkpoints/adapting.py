"""A base model with its adapter merged in, and the config that describes the result."""

from __future__ import annotations

from pathlib import Path

import transformers

from onnxsmith.hub.adapters.config import Adapter
from onnxsmith.hub.adapters.merging import merge
from onnxsmith.hub.fetching import read_json, write_json


def adapt(
    model: transformers.PreTrainedModel, adapter: Adapter, folder: Path, may_drop_head: bool
) -> set[str]:
    """Returns the names of the weights that the adapter has whole. `folder` is the export's own."""
    config, text = model.config, model.config.get_text_config()
    labels, words = config.num_labels, getattr(text, "vocab_size", None)
    replaced = merge(model, adapter, may_drop_head)
    settings = read_json(folder / "config.json")
    if "architectures" in settings:
        settings["architectures"] = [type(model).__name__]
    if config.num_labels != labels:
        settings |= {"id2label": config.id2label, "label2id": config.label2id}
        settings |= {x: config.num_labels for x in ("num_labels", "num_classes") if x in settings}
    # An adapter has no place for its labels, but some come with the trained model's config.
    own = read_json(adapter.folder / "config.json")
    if len(own.get("id2label") or ()) == config.num_labels:
        settings |= {x: own[x] for x in ("id2label", "label2id", "problem_type") if x in own}
    if getattr(text, "vocab_size", None) != words:
        settings.get("text_config", settings)["vocab_size"] = text.vocab_size
    if settings != read_json(folder / "config.json"):
        write_json(folder / "config.json", settings)
    return replaced
