"""What the files of a sentence-transformers folder ask for. What is not known is refused."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from onnxsmith.diagnostics import HubError
from onnxsmith.hub.fetching import Source, inside, read_json
from onnxsmith.hub.tasks import FEATURES, RANKING, SENTENCES

Json = Mapping[str, Any]

_TASK_OF_KIND = {
    "SentenceTransformer": SENTENCES,
    "SparseEncoder": SENTENCES,
    "CrossEncoder": RANKING,
}
# Early versions named this file after the architecture.
_TRANSFORMER_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# These say how text becomes tokens, which happens before the graph.
_TOKENIZING_KEYS = (
    "max_seq_length",
    "do_lower_case",
    "processing_kwargs",
    "query_length",
    "document_length",
    "unpad_inputs",
)


class Backbone(NamedTuple):
    """The transformers model: its task, the path to its result, and the feature that this is."""

    task: str
    result: tuple[str | int, ...]
    feature: str


_BACKBONES = {
    "feature-extraction": Backbone(FEATURES, ("last_hidden_state",), "token_embeddings"),
    "sequence-classification": Backbone("text-classification", ("logits",), "scores"),
    "text-generation": Backbone("text-generation", ("logits",), "causal_logits"),
    "fill-mask": Backbone("fill-mask", ("logits",), "token_embeddings"),
}


class Step(NamedTuple):
    """A module after the model. Its weights, if it has any, are in `folder`."""

    kind: str
    settings: Json
    folder: Path


@dataclass
class Pipeline:
    task: str
    backbone: Backbone
    steps: list[Step]
    settings: Json = field(default_factory=dict)  # of the whole model
    transformer_settings: Json = field(default_factory=dict)

    @property
    def uses_chat_template(self) -> bool:
        return "message" in self.transformer_settings.get("modality_config", {})


def read_pipeline(source: Source, task: str | None) -> Pipeline:
    folder = source.root
    if task and not (folder / "modules.json").is_file():
        return _default_pipeline(folder, task)
    settings = read_json(folder / "config_sentence_transformers.json")
    kind = settings.get("model_type", "SentenceTransformer")
    if kind not in _TASK_OF_KIND:
        raise unsupported(f"a {kind} model")
    if task not in (None, _TASK_OF_KIND[kind]):
        message = f"the model is a {kind}, so its task is {_TASK_OF_KIND[kind]} and not {task}"
        raise HubError("bad-call", message)
    if settings.get("max_active_dims") is not None:
        raise unsupported("the setting max_active_dims")
    first, *others = read_json(folder / "modules.json")
    if _kind(first) not in ("Transformer", "MLMTransformer"):
        raise unsupported(f"the module {first['type']}")
    stored = (read_json(source.model / name) for name in _TRANSFORMER_FILES)
    found: Json = next(filter(None, stored), {})
    default = "fill-mask" if _kind(first) == "MLMTransformer" else "feature-extraction"
    steps = []
    for module in others:
        place = inside(folder, module["path"])
        if _kind(module) == "Pooling" and not (place / "config.json").is_file():
            raise HubError("model-unreadable", f"{place} lacks the config.json of the pooling")
        steps.append(Step(_kind(module), read_json(place / "config.json"), place))
    return Pipeline(_TASK_OF_KIND[kind], _backbone(found, default), steps, settings, found)


def check_keys(kind: str, settings: Json, known: Iterable[str]) -> None:
    for key in sorted(settings.keys() - known):
        if settings[key] not in (None, {}):
            raise unsupported(f"the setting {key} of {kind}")


def unsupported(what: str) -> HubError:
    fix = "choose the task feature-extraction, and compute the rest from its result"
    return HubError("model-unsupported", f"{what} cannot be exported", fix=fix)


def _kind(module: Json) -> str:
    """The library has moved its classes between packages, and kept their names."""
    if not module["type"].startswith("sentence_transformers."):
        raise unsupported(f"the module {module['type']}")
    return module["type"].rpartition(".")[2]


def _backbone(settings: Json, default_task: str) -> Backbone:
    known = ("transformer_task", "modality_config", "module_output_name", *_TOKENIZING_KEYS)
    check_keys("Transformer", settings, known)
    if (task := settings.get("transformer_task", default_task)) not in _BACKBONES:
        raise unsupported(f"the transformer_task {task}")
    if (modalities := settings.get("modality_config")) is None:
        return _BACKBONES[task]
    if others := sorted(modalities.keys() - {"text", "message"}):
        raise unsupported(f"the modality {others[0]}")
    call = modalities.get("message") or modalities["text"]
    path = call["method_output_name"]
    if call["method"] != "forward" or not path:
        raise unsupported(f"the modality_config {call}")
    if task == "text-generation" and settings["module_output_name"] != "causal_logits":
        raise unsupported(f"the module_output_name {settings['module_output_name']} of {task}")
    path = (path,) if isinstance(path, str) else tuple(path)
    return Backbone(_BACKBONES[task].task, path, settings["module_output_name"])


def _default_pipeline(folder: Path, task: str) -> Pipeline:
    """What the library makes of a plain transformers model."""
    config = read_json(folder / "config.json")
    is_language_model = (config.get("architectures") or [""])[0].endswith("ForCausalLM")
    if task == SENTENCES:
        mode = "lasttoken" if is_language_model and config.get("is_causal", True) else "mean"
        pooling = Step("Pooling", {"pooling_mode": mode}, folder)
        return Pipeline(task, _BACKBONES["feature-extraction"], [pooling])
    if is_language_model:
        message = "the folder does not say how this language model scores a pair"
        raise HubError("model-unsupported", message, fix="save it with CrossEncoder first")
    return Pipeline(task, _BACKBONES["sequence-classification"], [])
