"""A language model without calibration data writes its own."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxsmith import diagnostics
from onnxsmith.diagnostics import OnnxsmithError
from onnxsmith.ir import Model
from onnxsmith.ir.tensors import Array
from onnxsmith.targets import Target
from onnxsmith.verifier.decoding import Stepper, vocabulary_size
from onnxsmith.verifier.trials import Feeds

_TEXTS, _TOKENS, _TEXTS_IN_A_CALL = 60, 96, 4
_FEWEST_TOKENS = 8


def sample_text(model: Model, first_tokens: Sequence[int], target: Target) -> list[Feeds]:
    """Calls of text that follows `first_tokens` and one random token. The draws are seeded."""
    random, size = np.random.default_rng(0), vocabulary_size(model) or 0
    # Ordinary, frequent tokens: the special ones are mostly the first or the last few.
    drawn = random.integers(size // 32, size // 4, (_TEXTS, 1))
    ids = new = np.hstack([np.tile(np.array(first_tokens, np.int64), (_TEXTS, 1)), drawn])
    with diagnostics.stage("write text to calibrate on"):
        stepper = Stepper([target.open_session(model)], {"input_ids": ids})
        while ids.shape[1] < _TOKENS:
            try:
                new = _draw(stepper.step(new), random)
            except OnnxsmithError:
                if stepper.length <= _FEWEST_TOKENS:
                    raise
                ids = ids[:, :-1]  # the model has no more positions
                break
            ids = np.hstack([ids, new])
    return [{"input_ids": part} for part in np.split(ids, _TEXTS // _TEXTS_IN_A_CALL)]


def _draw(logits: Array, random: np.random.Generator) -> Array:
    odds = logits - logits.max(-1, keepdims=True)
    totals = np.exp(odds, out=odds).cumsum(-1, np.float32)
    points = random.random((len(totals), 1), np.float32) * totals[:, -1:]
    return np.asarray((totals < points).sum(-1, np.int64, keepdims=True))
