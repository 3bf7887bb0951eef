"""Exporting at a lower precision: the float graph is verified, and the new one measured."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from onnxsmith import ir
from onnxsmith.exporter.inputs.signature import call_of
from onnxsmith.exporter.program import Program
from onnxsmith.verifier import measure_drift

Check = Callable[[Path | None], None]


def reduce_program(
    program: Program,
    precision: str,
    calls: Sequence[Any],
    max_drift: float | None,
) -> Check | None:
    """Change the program's precision. If its float form was compared with PyTorch, the result is
    the check that is left: that of its drift, on the example and on each of `calls`."""
    floats, signature = ir.clone(program.model), program.assembly.signature
    is_compared = reduce_keeping_verdict(program, precision)

    def check_drift(file: Path | None) -> None:
        others = (signature.tensors_of(*call_of(call)) for call in calls)
        feeds = map(program.feeds, ([item.example for item in signature.inputs], *others))
        program.drift = measure_drift(
            floats, program.model, precision, feeds, max_drift=max_drift, candidate_file=file
        )

    return check_drift if is_compared else None


def was_compared(program: Program) -> bool:
    """An inconclusive verdict must not switch off the checks that come after it."""
    return (verification := program.verification) is not None and bool(verification.compared)


def reduce_keeping_verdict(program: Program, precision: str) -> bool:
    """For a caller that goes on to measure the drift. Returns whether it can."""
    verification = program.verification
    program.reduce_precision(precision)
    if verification is not None and verification.compared:
        verification.notes.append(f"in float, before the change to {precision}")
    program.verification = verification
    return was_compared(program)
