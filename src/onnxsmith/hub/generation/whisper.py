"""The tokens with which Whisper's text starts: they name the language and the task."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
from transformers import GenerationConfig
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from onnxsmith.diagnostics import HubError
from onnxsmith.ir.tensors import Array


def opening_tokens(
    settings: GenerationConfig, starts: Array, first_step: Callable[[], Array]
) -> Array:
    """`starts` and what follows it. Where no language is named, the first step's logits pick it."""
    language, task = getattr(settings, "language", None), getattr(settings, "task", None)
    languages, tasks = getattr(settings, "lang_to_id", {}), getattr(settings, "task_to_id", {})
    forced: list[int | None] = []
    if language is None and task is None:
        forced = _forced_tokens(settings)
    elif not getattr(settings, "is_multilingual", True):
        raise HubError("bad-call", "the model knows only English, so it takes no language or task")

    rows = len(starts)
    columns: list[Array | list[int] | int | None] = [starts[:, 0]]
    if language is not None:
        names = [language] * rows if isinstance(language, str) else list(language)
        if len(names) != rows:
            raise HubError("bad-call", f"language has {len(names)} entries for {rows} recordings")
        columns.append([_language_token(name, languages) for name in names])
    elif languages and (not forced or forced[0] is None):
        choices = np.array(sorted(languages.values()))
        columns.append(choices[first_step()[:, choices].argmax(-1)])
        forced = forced[1:]
    columns += forced
    if task is not None and task not in tasks:
        raise HubError("bad-call", f"the model has no task {task!r}, only {sorted(tasks)}")
    if task is not None or language is not None:
        columns.append(tasks.get(task or "transcribe"))
    if (no_timestamps := getattr(settings, "no_timestamps_token_id", None)) not in forced[-1:]:
        columns.append(no_timestamps)
    return np.stack([np.broadcast_to(x, rows) for x in columns if x is not None], axis=1)


def _forced_tokens(settings: GenerationConfig) -> list[int | None]:
    """Older models list each place with its token, or with None to leave it open."""
    pairs = getattr(settings, "forced_decoder_ids", None) or []
    if [place for place, _ in pairs] != list(range(1, len(pairs) + 1)):
        raise HubError("bad-call", f"forced_decoder_ids must count places from 1 on: {pairs}")
    return [token for _, token in pairs]


def _language_token(name: str, languages: Mapping[str, int]) -> int:
    """A language is named as "French", "fr" or "<|fr|>"."""
    lower = str(name).lower()
    token = lower if lower in languages else f"<|{TO_LANGUAGE_CODE.get(lower, lower)}|>"
    if token not in languages:
        raise HubError("bad-call", f"the model has no language {name!r}")
    return languages[token]
