"""Several steps of decoding, against one run of the model on the whole text.

The export has compared each graph with the module that was traced. This reference has no cache at
all, so it also shows whether that module handles its cache as the model means it to. Where
transformers' own `generate` differs from that run, users are told, and `generate` is the reference.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from transformers import GenerationMixin, LogitsProcessorList, PreTrainedModel

from onnxsmith import diagnostics, ops
from onnxsmith.diagnostics import Level, Trial, Verification, VerificationError
from onnxsmith.exporter.frontend import DispatchMode, isolated, to_numpy, variants
from onnxsmith.hub.generation.decoding import Decoding
from onnxsmith.hub.layout import Graphs
from onnxsmith.hub.parts import Part, Tensors
from onnxsmith.hub.transformers.inputs.examples import most_tokens, random_tokens
from onnxsmith.hub.transformers.outputs import uncached
from onnxsmith.ir.tensors import Array
from onnxsmith.verifier.decoding import TARGET_IDS, positions
from onnxsmith.verifier.mapping import mapped_session
from onnxsmith.verifier.providers import LONG_AXIS, require_agreement
from onnxsmith.verifier.running import DEFAULT_SESSION_BYTES, NO_DEFAULT_SESSION
from onnxsmith.verifier.tolerance import Tolerance
from onnxsmith.verifier.trials import Expected, warn_if_inconclusive

# Where each step ends: a prompt, single tokens, then several at once.
_ENDS = (4, 5, 6, 8)
# The logits after the first so many tokens, for each count.
_Reference = Callable[[PreTrainedModel, Tensors, Sequence[int]], list[torch.Tensor]]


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

    load = _loader(model, provider)
    has_cache = True  # until the graph is loaded

    def stepwise(ends: Sequence[int], feeds: dict[str, Array]) -> list[Array]:
        nonlocal has_cache
        decoding = Decoding(graphs, feeds, load)
        has_cache = decoding.has_cache
        pieces = (np.split(x.numpy(), ends[:-1], axis=1) for x in (ids, mask))
        return list(map(decoding.step, *pieces))

    def expect(reference: _Reference, ends: Sequence[int], label: str = "") -> Expected:
        def run(tensors: list[torch.Tensor], mode: DispatchMode | None = None) -> list[Array]:
            with isolated(), mode or torch.no_grad():
                logits = reference(model, dict(zip(inputs, tensors)), ends)
            return list(map(to_numpy, logits))

        tensors = list(inputs.values())
        return Expected(
            f"{len(ends)} steps of decoding{label}",
            {name: to_numpy(tensor) for name, tensor in inputs.items()},
            run(tensors),
            [f"logits of step {step}" for step in range(1, len(ends) + 1)],
            lambda: variants(run, tensors),
            tolerance,
        )

    singly = range(ends[0], ends[-1] + 1)

    def odd_generate(use_cache: bool, consequence: str) -> Expected | None:
        """What `generate` computes, if it runs and differs from the run on the whole text."""
        reference = functools.partial(_generated, use_cache=use_cache)
        try:
            expected = expect(reference, singly, ", against generate")
        except Exception:
            return None
        if (own := expect(_whole_text, singly).compare(expected.outputs)).ok:
            return None
        found = next(output for output in own.outputs if not output.ok)
        diagnostics.report(
            "generate-differs",
            f"transformers' generate({use_cache=}) differs from its own run on the whole text "
            f"({found.name} {found.problem}), {consequence}",
            level=Level.WARNING,
        )
        return expected

    trial = expect(_whole_text, ends).check(functools.partial(stepwise, ends))
    # Also if a step fails: some models take several tokens only at first.
    if not trial.ok and (odd := odd_generate(has_cache, "so the graph must follow generate")):
        trial = odd.check(functools.partial(stepwise, singly))
    if not has_cache and not provider and trial.ok:
        odd_generate(True, "and the graph follows generate(use_cache=False)")
    return _verdict(model, [trial], provider)


def judge_decoding(
    model: PreTrainedModel,
    expected: Sequence[Expected],
    stepwise: Callable[[dict[str, Array], Callable[[Path], ops.Session]], list[Array]],
    provider: str | None,
) -> Verification:
    """Raise unless `stepwise` gives what is expected, with sessions that it is told how to load."""
    load = _loader(model, provider)
    trials = [each.check(lambda feeds: stepwise(feeds, load)) for each in expected]
    return _verdict(model, trials, provider)


def _fits_default_session(model: PreTrainedModel) -> bool:
    weights = list(model.parameters())
    is_streamed = any(hasattr(weight, "onnx_weight") for weight in weights)
    return not is_streamed and sum(x.nbytes for x in weights) <= DEFAULT_SESSION_BYTES


def _loader(model: PreTrainedModel, provider: str | None) -> Callable[[Path], ops.Session]:
    optimize = _fits_default_session(model)
    return functools.partial(mapped_session, optimize=optimize, provider=provider)


def _verdict(model: PreTrainedModel, trials: list[Trial], provider: str | None) -> Verification:
    verification = Verification(trials)
    if not _fits_default_session(model) and not provider:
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


def _whole_text(model: PreTrainedModel, inputs: Tensors, ends: Sequence[int]) -> list[torch.Tensor]:
    logits = model(**inputs, **uncached(model)).logits
    return [logits[:, end - 1] for end in ends]


def _generated(
    model: PreTrainedModel, inputs: Tensors, ends: Sequence[int], use_cache: bool
) -> list[torch.Tensor]:
    """The logits that `generate` computes after a prompt, when it has to choose these tokens."""
    if model.config.is_encoder_decoder:
        ids = inputs[TARGET_IDS]
        prompt = inputs | {TARGET_IDS: ids[:, : ends[0]], "decoder_start_token_id": ids[:, 0]}
    else:
        ids = inputs["input_ids"]
        prompt = {name: x[:, : ends[0]] for name, x in inputs.items() if name != "position_ids"}

    def choose(so_far: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        token = ids[:, min(so_far.shape[1], ids.shape[1] - 1), None]
        return torch.zeros_like(scores).scatter(1, token, 1.0)

    result = GenerationMixin.generate(
        model,
        **prompt,
        logits_processor=LogitsProcessorList([choose]),
        max_new_tokens=len(ends),
        do_sample=False,
        num_beams=1,
        num_return_sequences=1,
        eos_token_id=None,
        use_cache=use_cache,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return list(result.logits)
