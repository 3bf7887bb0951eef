"""A model that generates, at a lower precision. Its drift is measured a token at a time."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from onnxsmith import diagnostics
from onnxsmith.diagnostics import Verification
from onnxsmith.exporter import Program
from onnxsmith.exporter.reduction import reduce_keeping_verdict, was_compared
from onnxsmith.exporter.tensors import to_numpy
from onnxsmith.hub.examples import random_tokens, tokenizer_of
from onnxsmith.hub.generation import Decoding
from onnxsmith.hub.loading import Checkpoint
from onnxsmith.hub.parts import Part
from onnxsmith.hub.verification import verify_decoding
from onnxsmith.ir.tensors import Array
from onnxsmith.verifier.drift import Drift, Meter, weight_bytes

TEXT = """\
The ferry left the harbour at seven, an hour before the fog lifted. Most of the passengers stayed \
below, where it was warm, and drank coffee from paper cups. "Did you lock the door?" she asked. \
"I thought you had the key," he said.
Water boils at a lower temperature on a mountain than at sea level, because the air presses on it \
less. That is why rice takes longer to cook there.
To find the largest number in a list, keep the first one, compare it with each of the others in \
turn, and replace it whenever you meet a larger one."""
_MOST_TOKENS = 128


def reduce_generator(
    checkpoint: Checkpoint,
    first: Part,
    programs: dict[str, Program],
    folder: Path,
    precision: str,
    max_drift: float | None,
    external_data: bool | None,
) -> tuple[Verification | None, Drift | None]:
    """Write float `programs` to `folder` at `precision`. If they are verified, so is their
    decoding, and then the drift is measured."""
    decoding = drift = None
    before = weight_bytes(*(program.model for program in programs.values()))
    with tempfile.TemporaryDirectory(dir=folder) as name:
        if all(map(was_compared, programs.values())):
            _save(programs, Path(name), True)
            with diagnostics.stage("verify decoding"):
                decoding = verify_decoding(checkpoint.model, first, Path(name))
        for program in programs.values():
            reduce_keeping_verdict(program, precision)
        _save(programs, folder, external_data)
        if decoding:
            with diagnostics.stage("measure drift"):
                meter, basis = _measure(checkpoint, first, Path(name), folder)
            after = weight_bytes(*(program.model for program in programs.values()))
            drift = meter.verdict(precision, max_drift, (before, after), basis)
    return decoding, drift


def _save(programs: dict[str, Program], folder: Path, external_data: bool | None) -> None:
    with diagnostics.stage("save"):
        for file, program in programs.items():
            program.save(folder / file, external_data=external_data)


def _measure(checkpoint: Checkpoint, first: Part, *folders: Path) -> tuple[Meter, str]:
    """Both models are fed the same tokens, whatever they would have chosen."""
    model, tokenizer = checkpoint.model, tokenizer_of(checkpoint)
    config = model.config.get_text_config(decoder=True)
    limits = (
        getattr(config, name, 0) for name in ("max_position_embeddings", "max_target_positions")
    )
    count = min([_MOST_TOKENS, *(limit for limit in limits if limit and limit > 0)])
    if tokenizer is None:
        ids = random_tokens(model, 1, count).numpy()
    else:
        ids = np.array([tokenizer(TEXT).input_ids[:count]])
    inputs: dict[str, Any] = {name: to_numpy(x[:1]) for name, x in first.example.inputs.items()}
    if "input_ids" in inputs:
        inputs |= {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    meter, steps = Meter(is_language=True), [_stepper(Decoding(x, inputs)) for x in folders]
    for token in ids.T:
        meter.add(steps, token[None])
    return meter, f"{ids.size} {'random tokens' if tokenizer is None else 'tokens of text'}"


def _stepper(decoding: Decoding) -> Any:
    def step(token: Array) -> list[Array]:
        return [decoding.step(token)]

    return step
