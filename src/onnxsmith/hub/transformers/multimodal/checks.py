"""A multimodal model's graphs, run together and compared with transformers' own `generate`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedModel

from onnxsmith import ops
from onnxsmith.diagnostics import Verification
from onnxsmith.exporter.frontend import DispatchMode, isolated, to_numpy, variants
from onnxsmith.hub.generation.decoding import Decoding
from onnxsmith.hub.generation.media import completed
from onnxsmith.hub.layout import Graphs
from onnxsmith.hub.parts import Tensors
from onnxsmith.hub.transformers.decoding.verification import judge_decoding
from onnxsmith.hub.transformers.inputs.examples import random_tokens
from onnxsmith.hub.transformers.multimodal.language_calls import not_split
from onnxsmith.hub.transformers.multimodal.modalities import Modality
from onnxsmith.ir.tensors import Array
from onnxsmith.options import Options
from onnxsmith.targets.precisions import NO_CALIBRATION, bad_option
from onnxsmith.verifier.tolerance import Tolerance
from onnxsmith.verifier.trials import Expected, Feeds

_STEPS = 3
_CHOSEN = "chosen_tokens"


@dataclass
class MultimodalChecks:
    modalities: Sequence[Modality]

    @property
    def _model(self) -> PreTrainedModel:
        return self.modalities[0].checkpoint.model

    def decode(self, graphs: Graphs, tolerance: Tolerance, provider: str | None) -> Verification:
        """Each kind of input, in a padded batch of other sizes than were traced."""

        def stepwise(feeds: dict[str, Array], load: Callable[[Path], ops.Session]) -> list[Array]:
            prompt = {name: x for name, x in feeds.items() if name != _CHOSEN}
            decoding = Decoding(graphs, self._completed(prompt), load)
            first = decoding.step(feeds["input_ids"], feeds["attention_mask"])
            return [first, *map(decoding.step, np.hsplit(feeds[_CHOSEN], _STEPS)[:-1])]

        expected = [self._expected(modality, tolerance) for modality in self.modalities]
        return judge_decoding(self._model, expected, stepwise, provider)

    def drift_calls(self) -> Sequence[Feeds]:
        calls = [modality.samples.checked for modality in self.modalities]
        return [self._completed({name: to_numpy(x) for name, x in call.items()}) for call in calls]

    def calibrated(self, options: Options) -> Options:
        if options.calibration is not None and options.calibration != NO_CALIBRATION:
            raise bad_option("a model that reads pictures or sounds takes no calibration data")
        return options

    def _completed(self, feeds: dict[str, Array]) -> dict[str, Array]:
        return completed(self._model.config, feeds, self.modalities[0].positions.ndim > 2)

    def _expected(self, modality: Modality, tolerance: Tolerance) -> Expected:
        inputs = modality.samples.checked

        def logits(tensors: list[torch.Tensor], mode: DispatchMode | None = None) -> list[Array]:
            with isolated(), mode or torch.no_grad():
                return _generated(self._model, dict(zip(inputs, tensors)))[0]

        try:
            with isolated(), torch.no_grad():
                outputs, chosen = _generated(self._model, inputs)
        except Exception as error:
            raise not_split(f"transformers fails on a batch of them with {error!r}") from error
        return Expected(
            f"{_STEPS} steps of decoding after {modality.kind} inputs",
            {name: to_numpy(tensor) for name, tensor in inputs.items()} | {_CHOSEN: chosen},
            outputs,
            [f"logits of step {step}" for step in range(1, _STEPS + 1)],
            lambda: variants(logits, list(inputs.values())),
            tolerance,
        )


def _generated(model: PreTrainedModel, inputs: Tensors) -> tuple[list[Array], Array]:
    """The logits and the tokens. It is told which to choose, so that no near tie decides that."""
    tokens = iter(random_tokens(model, len(inputs["input_ids"]), _STEPS).T)

    def choose(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(scores).scatter(1, next(tokens)[:, None], 1.0)

    result = model.generate(
        **inputs,
        max_new_tokens=_STEPS,
        do_sample=False,
        num_beams=1,
        min_new_tokens=_STEPS,
        logits_processor=[choose],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return [to_numpy(logits) for logits in result.logits], to_numpy(result.sequences[:, -_STEPS:])
