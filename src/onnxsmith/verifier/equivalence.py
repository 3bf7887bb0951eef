"""Whether a rewritten model still means what its original does."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from onnxsmith import diagnostics, ir, ops
from onnxsmith.diagnostics import OnnxsmithError, Trial, Verification, VerificationError
from onnxsmith.ir import Model
from onnxsmith.verifier.comparison import GENERATED_SETS, compare, given_inputs
from onnxsmith.verifier.inputs import generate_inputs
from onnxsmith.verifier.randomness import random_outputs
from onnxsmith.verifier.running import Runtime, fits_default_session
from onnxsmith.verifier.steps import Steps, tolerances_of
from onnxsmith.verifier.tolerance import Tolerance
from onnxsmith.verifier.trials import (
    Feeds,
    expect,
    is_hang_or_crash,
    reason,
    run_trials,
    warn_if_inconclusive,
)

# A dict of arrays or an .npz file, or several of those.
InputSet: TypeAlias = Feeds | str | os.PathLike[str]
Inputs: TypeAlias = InputSet | Iterable[InputSet]


def reusable(inputs: Inputs | None) -> Inputs | None:
    """The same inputs, in a form that can be read more than once."""
    if inputs is None or isinstance(inputs, Mapping | str | os.PathLike):
        return inputs
    return list(inputs)


def compare_with_original(
    original: Model, candidate: Model, inputs: Inputs | None, tolerance: Tolerance
) -> Verification:
    """As `compare`, but the runtime's own rewrites are not taken for the original's meaning.

    A default session gets some graphs wrong. So where the two models differ there, the original
    runs again with those rewrites off. If it cannot run at all on generated inputs, the result is
    `unverified`. If it hangs or crashes the runtime, that is an error.
    """
    with diagnostics.muted():
        verification = _compare_as_users_run(original, candidate, inputs, tolerance)
        if verification is None or verification.mismatch:
            as_written = _compare_as_written(original, candidate, inputs, tolerance)
            if verification is None or (as_written.compared and not as_written.mismatch):
                verification = as_written
    diagnostics.record_verification(verification)
    warn_if_inconclusive(verification, "give inputs like those that the model is meant for")
    return verification


def _compare_as_users_run(
    original: Model, candidate: Model, inputs: Inputs | None, tolerance: Tolerance
) -> Verification | None:
    try:
        return compare(original, candidate, inputs, rtol=tolerance.rtol, atol=tolerance.atol)
    except OnnxsmithError as error:
        if is_hang_or_crash(error):
            raise
        return None


def _compare_as_written(
    original: Model, candidate: Model, inputs: Inputs | None, tolerance: Tolerance
) -> Verification:
    """The candidate still runs as its users will run it."""
    original, candidate = ir.clone(original), ir.clone(candidate)
    try:
        ops.infer_shapes(original)
        theirs = Runtime(original, optimize=False)
        theirs.load()
    except OnnxsmithError as error:
        if inputs is not None or is_hang_or_crash(error):
            raise
        return Verification(unverified=reason(error))
    ops.infer_shapes(candidate)
    ours = Runtime(candidate, fits_default_session(candidate))
    ours.load()
    outputs = theirs.model.graph.outputs
    ask = functools.partial(
        expect,
        reference=theirs.run_fixed,
        names=[value.name or "" for value in outputs],
        tolerance=tolerance,
        tolerances=tolerances_of(tolerance, outputs, ours.model.graph.outputs),
        random=random_outputs(theirs.model),
    )
    enough = GENERATED_SETS if inputs is None else None
    steps = Steps(theirs.model, ours.model, False)
    try:
        sets = generate_inputs(original) if inputs is None else given_inputs(original, inputs)
        verification, _ = run_trials(sets, ask, ours.run, enough, steps.probe)
    except OnnxsmithError as error:
        if inputs is not None or is_hang_or_crash(error):
            raise
        no_inputs = Trial("generated inputs", skipped=reason(error))
        return Verification([no_inputs], unverified=reason(error))
    refused = [
        f"{trial.label} was {trial.skipped}" for trial in verification.trials if trial.skipped
    ]
    if inputs is not None and (refused or verification.unverified):
        message = refused[0] if refused else "no inputs were given"
        raise VerificationError("cannot-compare", message, fix="give inputs that the model accepts")
    verification.notes += [*ours.notes, "against the original with the runtime's rewrites off"]
    return verification
