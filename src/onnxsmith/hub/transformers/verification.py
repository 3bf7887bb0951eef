"""Several steps of decoding, against one run of the model on the whole text.

The export has compared each graph with the module that was traced. This reference has no cache at
all, so it also shows whether that module handles its cache as the model means it to.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedModel

from onnxsmith import diagnostics, ops
from onnxsmith.diagnostics import Verification, VerificationError
from onnxsmith.exporter.frontend import DispatchMode, isolated, to_numpy, variants
from onnxsmith.hub.generation.decoding import Decoding
from onnxsmith.hub.layout import Graphs
from onnxsmith.hub.parts import Part
from onnxsmith.hub.transformers.examples import most_tokens, random_tokens
from onnxsmith.hub.transformers.outputs import uncached
from onnxsmith.ir.tensors import Array
from onnxsmith.verifier.decoding import positions
from onnxsmith.verifier.mapping import mapped_session
from onnxsmith.verifier.providers import LONG_AXIS, require_agreement
from onnxsmith.verifier.running import DEFAULT_SESSION_BYTES, NO_DEFAULT_SESSION
from onnxsmith.verifier.tolerance import Tolerance
from onnxsmith.verifier.trials import Expected, warn_if_inconclusive

# Where each step ends: a prompt, single tokens, then several at once.
_ENDS = (4, 5, 6, 8)


def verify_decoding(
    model: PreTrainedModel,
    first: Part,
    graphs: Graphs,
    tolerance: Tolerance,
    provider: str | None = None,
) -> Verification:
    """`first` is the part that takes the model's own inputs: its encoder, if it has one."""
    ends = _ENDS
    if provider:  # there GroupQueryAttention refuses that last kind of step for a batch
        prompt = max(min(LONG_AXIS, most_tokens(model) - 3), _ENDS[0])
        ends = (prompt, prompt + 1, prompt + 2, prompt + 3)
    ids = random_tokens(model, 2, ends[-1])
    mask = torch.ones_like(ids)
    if model.config.is_encoder_decoder:
        inputs = first.example.inputs | {"decoder_input_ids": ids}
    else:
        mask[0, :2] = "attention_mask" not in first.example.inputs
        inputs = {"input_ids": ids, "attention_mask": mask}
        inputs["position_ids"] = torch.from_numpy(positions(mask.numpy()))
        inputs = {name: x for name, x in inputs.items() if name in first.example.inputs}

    def whole(tensors: list[torch.Tensor], mode: DispatchMode | None = None) -> list[Array]:
        with isolated(), mode or torch.no_grad():
            logits = model(**dict(zip(inputs, tensors)), **uncached(model)).logits
        return [to_numpy(logits[:, end - 1]) for end in ends]

    def stepwise(feeds: dict[str, Array], load: Callable[[Path], ops.Session]) -> list[Array]:
        decoding = Decoding(graphs, feeds, load)
        pieces = (np.split(x.numpy(), ends[:-1], axis=1) for x in (ids, mask))
        return list(map(decoding.step, *pieces))

    tensors = list(inputs.values())
    expected = Expected(
        f"{len(ends)} steps of decoding",
        {name: to_numpy(tensor) for name, tensor in inputs.items()},
        whole(tensors),
        [f"logits of step {step}" for step in range(1, len(ends) + 1)],
        lambda: variants(whole, tensors),
        tolerance,
    )
    return judge_decoding(model, [expected], stepwise, provider)


def judge_decoding(
    model: PreTrainedModel,
    expected: Sequence[Expected],
    stepwise: Callable[[dict[str, Array], Callable[[Path], ops.Session]], list[Array]],
    provider: str | None,
) -> Verification:
    """Raise unless `stepwise` gives what is expected, with sessions that it is told how to load."""
    weights = list(model.parameters())
    is_streamed = any(hasattr(weight, "onnx_weight") for weight in weights)
    optimize = not is_streamed and sum(x.nbytes for x in weights) <= DEFAULT_SESSION_BYTES
    load = functools.partial(mapped_session, optimize=optimize, provider=provider)
    verification = Verification([x.check(lambda feeds: stepwise(feeds, load)) for x in expected])
    if not optimize and not provider:
        verification.notes.append(NO_DEFAULT_SESSION)
    diagnostics.record_verification(verification)
    warn_if_inconclusive(verification, "compare the generated text with the model's own")
    if provider:
        require_agreement(provider, verification)
    if verification.mismatch:
        error = VerificationError("decoding-differs", str(verification))
        error.verification = verification
        raise error
    return verification
