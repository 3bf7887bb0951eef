"""Models that speak a text in one pass, as VITS does, and the vocoders of those that need one."""

from __future__ import annotations

import numpy as np
import torch

from onnxsmith.diagnostics import HubError
from onnxsmith.hub.layout import MODEL
from onnxsmith.hub.parts import BATCH, SEQUENCE, Example, Part, Tensors
from onnxsmith.hub.tasks import SPEECH
from onnxsmith.hub.transformers.checkpoints.loading import Checkpoint
from onnxsmith.hub.transformers.inputs.examples import parameters_of
from onnxsmith.hub.transformers.inputs.preprocessors import noise
from onnxsmith.hub.transformers.one_pass.whole_models import whole_model
from onnxsmith.hub.transformers.outputs import outputs_of, require_trained

_SPECTROGRAM = "spectrogram"
_TOKENS, _FRAMES = 13, 11


def makes_sound(checkpoint: Checkpoint) -> bool:
    return checkpoint.task in SPEECH or checkpoint.model.main_input_name == _SPECTROGRAM


def synthesizer(checkpoint: Checkpoint) -> Part:
    model = checkpoint.model
    if model.main_input_name == _SPECTROGRAM:
        return _vocoder(checkpoint)
    if hasattr(model, "generate"):
        raise HubError(
            "model-unsupported",
            f"{type(model).__name__} makes its sound step by step, in a loop of its own, and only "
            "models that speak in one pass are exported",
            fix="use one such as VITS, or export its modules with onnxsmith.export",
        )
    return whole_model(checkpoint, _text_and_voice(checkpoint))


def _text_and_voice(checkpoint: Checkpoint) -> Example:
    """The tokens are random: a tokenizer may need a phonemizer, or drop every Latin letter."""
    model, example = checkpoint.model, Example()
    config = getattr(model.config, "model_config", model.config)  # where a vocoder is beside it
    ids = torch.from_numpy(np.random.default_rng(0).integers(1, config.vocab_size, (2, _TOKENS)))
    mask = torch.ones_like(ids)
    mask[-1, -2:] = 0
    example.add("input_ids", ids, {0: BATCH, 1: SEQUENCE})
    example.add("attention_mask", mask, {0: BATCH, 1: SEQUENCE})

    taken = parameters_of(model)
    has_speakers, has_languages = (
        (getattr(config, name, None) or 0) > 1 for name in ("num_speakers", "num_languages")
    )
    if has_speakers and "speaker_id" in taken:  # one for the whole batch
        example.add("speaker_id", torch.tensor([1]), {})
    for name, is_used in (("speaker_ids", has_speakers), ("lang_ids", has_languages)):
        if is_used and name in taken:
            example.add(name, torch.tensor([1, 0]), {0: BATCH})
    if (width := getattr(config, "speaker_embed_dim", None)) and "speaker_embedding" in taken:
        example.add("speaker_embedding", noise(2, width), {0: BATCH})
    return example


def _vocoder(checkpoint: Checkpoint) -> Part:
    model, example = checkpoint.model, Example()
    spectrogram = noise(2, _FRAMES, model.config.model_in_dim)
    example.add(_SPECTROGRAM, spectrogram, {0: BATCH, 1: "num_frames"})

    def vocode(inputs: Tensors) -> Tensors:
        return {"waveform": model(inputs[_SPECTROGRAM])}

    require_trained(checkpoint, outputs_of(checkpoint, vocode, example.inputs)["waveform"])
    return Part(MODEL, model, vocode, example)
