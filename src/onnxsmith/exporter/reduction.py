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
    verify: Check | None,
    calls: Sequence[Any],
    max_drift: float | None,
) -> Check | None:
    """Verify the program, and change its precision. If it could be verified, the result is the
    check that is left: that of its drift, on the example and on each of `calls`."""
    if verify:
        verify(None)
    floats, signature = ir.clone(program.model), program.assembly.signature
    program.reduce_precision(precision)

    def check_drift(file: Path | None) -> None:
        others = (signature.tensors_of(*call_of(call)) for call in calls)
        feeds = map(program.feeds, ([item.example for item in signature.inputs], *others))
        program.drift = measure_drift(
            floats, program.model, precision, feeds, max_drift=max_drift, candidate_file=file
        )

    return check_drift if program.verification else None
