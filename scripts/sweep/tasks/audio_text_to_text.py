"""Audio-language models, with sounds of several lengths and numbers."""

from collections.abc import Iterable

from transformers.models.auto import modeling_auto

from ..multimodal import task_for

_SEEING = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
_CLASSES = {
    name: kind
    for name, kind in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.items()
    if name not in _SEEING
}
# transformers lists these with the encoder-decoders of text.
for name in ("audioflamingo3", "musicflamingo"):
    _CLASSES[name] = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES[name]

TASK = task_for("audio-text-to-text", _CLASSES, hears=True)


def others_of(names: Iterable[str]) -> list[str]:
    """Those of another of transformers' lists that this task does not cover."""
    return [name for name in names if name not in TASK.architectures]
