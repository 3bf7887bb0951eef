"""What a Hugging Face model is calibrated on, and what its drift is measured on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch

from onnxsmith.exporter.frontend import from_numpy, to_numpy
from onnxsmith.hub.calibration import PASSAGE_TOKENS, Call, Preprocessor, first_tokens, read_raw
from onnxsmith.hub.parts import PROMPT_LENGTH, Part
from onnxsmith.hub.transformers.checkpoints.loading import Checkpoint
from onnxsmith.hub.transformers.inputs.examples import most_tokens, random_tokens, tokenizer_of
from onnxsmith.ir.tensors import Array
from onnxsmith.options import Options
from onnxsmith.targets.precisions import INTEGER_BITS, NO_CALIBRATION
from onnxsmith.verifier.decoding import TARGET_IDS

_TEXT_INPUTS = frozenset({"input_ids", "attention_mask", "token_type_ids", PROMPT_LENGTH})
_PASSAGES, _NEW_TOKENS = 4, 32


def for_whole_model(
    checkpoint: Checkpoint, part: Part, options: Options
) -> tuple[Options, list[dict[str, torch.Tensor]]]:
    """`options` with calls for its calibration, and further calls to check the model on.

    A text model without data gets our own sentences. They show where its outliers are, but they
    are too few and too plain to fix the range of an activation by.
    """
    if items := read_raw(options.calibration):
        return replace(options, calibration=_calls(checkpoint, part, items)), []
    takes_text = (
        _TEXT_INPUTS.issuperset(part.example.inputs) and checkpoint.task != "multiple-choice"
    )
    has_data = options.calibration is not None and options.calibration != NO_CALIBRATION
    if not options.precision or has_data or not takes_text or tokenizer_of(checkpoint) is None:
        return options, []
    sentences = _sentences()
    fitted, others = (_calls(checkpoint, part, sentences[start::2]) for start in (0, 1))
    if options.calibration is None and options.precision in INTEGER_BITS:
        default = "dynamic" if options.favors_integer_activations else None
        activations = options.activations or default
        options = replace(options, calibration=fitted, activations=activations)
    return options, [{name: from_numpy(x) for name, x in call.items()} for call in others]


def for_generator(checkpoint: Checkpoint, first: Part, options: Options) -> Options:
    """`options` with calls for its calibration, or the start of the text that it may write."""
    source, has_encoder = options.calibration, checkpoint.model.config.is_encoder_decoder
    if items := read_raw(source):
        source = _calls(checkpoint, first, items, continues_text=not has_encoder)
    if has_encoder and isinstance(source, list):
        source = [_with_targets(checkpoint, call) for call in source]
    tokenizer = tokenizer_of(checkpoint)
    start = [] if tokenizer is None else first_tokens(tokenizer)
    return replace(options, calibration=source, first_tokens=start)


def text_for_generator(checkpoint: Checkpoint, first: Part) -> Call:
    """Passages of our own sentences. An encoder of sound or pictures gets the example's noise."""
    ids = _passages(checkpoint)
    call = {name: to_numpy(x[:1]).repeat(len(ids), 0) for name, x in first.example.inputs.items()}
    if not checkpoint.model.config.is_encoder_decoder:
        return {"input_ids": ids}
    if "input_ids" in call:
        call |= {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return call | {TARGET_IDS: ids}


def _sentences() -> list[str]:
    return (
        files("onnxsmith.hub.transformers.decoding")
        .joinpath("sample_text.txt")
        .read_text("utf-8")
        .splitlines()
    )


def _passages(checkpoint: Checkpoint) -> Array:
    if tokenizer_of(checkpoint) is None:
        length = min(most_tokens(checkpoint.model), PASSAGE_TOKENS)
        return to_numpy(random_tokens(checkpoint.model, _PASSAGES, length))
    calls = _preprocessor(checkpoint, ["input_ids"], continues_text=True).calls(_sentences())
    return np.concatenate([call["input_ids"] for call in calls])[:_PASSAGES]


def _calls(
    checkpoint: Checkpoint,
    part: Part,
    items: Sequence[str] | Sequence[Path],
    continues_text: bool = False,
) -> list[Call]:
    calls = _preprocessor(checkpoint, list(part.example.inputs), continues_text).calls(items)
    for call in calls if PROMPT_LENGTH in part.example.inputs else ():
        call[PROMPT_LENGTH] = np.ones(len(call["input_ids"]), np.int64)
    return calls


def _preprocessor(checkpoint: Checkpoint, inputs: list[str], continues_text: bool) -> Preprocessor:
    limit, is_trusted = most_tokens(checkpoint.model), checkpoint.trust_remote_code
    return Preprocessor(checkpoint.folder, inputs, continues_text, limit, is_trusted)


def _with_targets(checkpoint: Checkpoint, call: Mapping[str, Array]) -> Mapping[str, Array]:
    """The decoder is to read what the model itself answers."""
    if not isinstance(call, Mapping) or TARGET_IDS in call:
        return call
    if checkpoint.is_streamed:  # its weights are not at hand
        ids = _passages(checkpoint)[:1].repeat(len(next(iter(call.values()))), 0)
    else:
        answer = checkpoint.model.generate(
            **{name: torch.as_tensor(x) for name, x in call.items()},
            max_new_tokens=min(_NEW_TOKENS, most_tokens(checkpoint.model) // 2),
            do_sample=False,
            num_beams=1,
            return_dict_in_generate=True,
        )
        ids = to_numpy(answer["sequences"])
    return {**call, TARGET_IDS: ids}
