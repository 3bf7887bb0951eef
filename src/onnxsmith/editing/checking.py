"""Comparing an edited model, in a default session, with a function that runs its sources."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TypeAlias

from onnxsmith import diagnostics, ir
from onnxsmith.diagnostics import OnnxsmithError, Verification, VerificationError
from onnxsmith.editing.cutting import named_values
from onnxsmith.ir import Model
from onnxsmith.verifier.comparison import AnyPath, InputSets
from onnxsmith.verifier.randomness import random_outputs
from onnxsmith.verifier.running import Runtime
from onnxsmith.verifier.steps import tolerances_of
from onnxsmith.verifier.tolerance import Tolerance
from onnxsmith.verifier.trials import (
    Feeds,
    Inside,
    Runner,
    expect,
    reason,
    run_trials,
    warn_if_inconclusive,
)

GivenInputs: TypeAlias = Feeds | AnyPath | Iterable[Feeds | AnyPath]

_FIX = "give inputs that the source accepts (verify_inputs, --inputs), or turn verification off"


def loaded(model: Model, optimize: bool, role: str) -> Runtime:
    runtime = Runtime(model, optimize)
    try:
        runtime.load()
    except OnnxsmithError as error:
        raise VerificationError(
            "cannot-compare", f"{role} does not load: {reason(error)}"
        ) from None
    return runtime


def showing(model: Model, names: Iterable[str]) -> Model:
    """A copy that returns these values after its own outputs."""
    model = ir.clone(model)
    known = named_values(model)
    for name in names:
        model.graph.add_output(known[name])
    return model


def check(
    inputs: InputSets,
    reference: Runner,
    candidate: Runner,
    result: Runtime,
    tolerance: Tolerance,
    inside: Inside | None = None,
) -> Verification:
    outputs = result.model.graph.outputs
    ask = functools.partial(
        expect,
        reference=reference,
        names=[value.name or "" for value in outputs],
        tolerance=tolerance,
        tolerances=tolerances_of(tolerance, outputs),
        random=random_outputs(result.model),
    )
    empty = [position for position, value in enumerate(outputs) if 0 in (value.shape or ())]
    verification, _ = run_trials(inputs.sets, ask, candidate, inputs.enough, inside, empty)
    verification.notes += result.notes + inputs.notes
    skipped = next((trial for trial in verification.trials if trial.skipped), None)
    if skipped and inputs.enough is None:  # the user's own inputs must all be valid
        verification.unverified = f"{skipped.label} was {skipped.skipped}"
    return verification


def require_agreement(verification: Verification) -> None:
    diagnostics.record_verification(verification)
    if verification.mismatch:
        message = f"the result differs from its source, and was not written: {verification}"
        error = VerificationError("models-differ", message)
        error.verification = verification
        raise error
    if verification.unverified:
        message = f"the result cannot be verified, and was not written: {verification.unverified}"
        raise VerificationError("cannot-compare", message, fix=_FIX)
    warn_if_inconclusive(verification, "try the result on real inputs")
