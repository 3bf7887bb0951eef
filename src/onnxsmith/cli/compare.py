"""`onnxsmith compare`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from onnxsmith.cli.settings import axis_sizes
from onnxsmith.cli.shared import (
    AtolOption,
    ProviderOption,
    ReportOption,
    RtolOption,
    print_table,
    running,
)
from onnxsmith.diagnostics import OnnxsmithError, Verification, VerificationError, record_subject

CANNOT_COMPARE = 2  # as for diff and cmp, where 1 says that the files differ


def command(
    reference: Annotated[Path, typer.Argument(help="The model that is taken to be right.")],
    candidate: Annotated[Path, typer.Argument(help="The model to check.")],
    inputs: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="An .npz file of inputs by name. May be repeated."),
    ] = None,
    output: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[=NAME]",
            help="Compare only this value of the reference, with that of the candidate. "
            "May be repeated.",
        ),
    ] = None,
    size: Annotated[
        list[str] | None,
        typer.Option(metavar="AXIS=N", help="Fix a dynamic axis in generated inputs."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The seed of generated inputs.")] = 0,
    provider: ProviderOption = None,
    rtol: RtolOption = None,
    atol: AtolOption = None,
    artifacts_dir: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Where to write a reproducer.")
    ] = None,
    report: ReportOption = None,
) -> None:
    """Run two models on the same inputs. Exits with 1 if they differ, and 2 if it cannot tell."""
    from onnxsmith.verifier import compare

    sizes = axis_sizes(size)
    pairs = (setting.partition("=") for setting in output or ())
    outputs = {theirs: ours or theirs for theirs, _, ours in pairs}
    try:
        with running(f"compare {reference} {candidate}", report):
            record_subject(candidate)
            verification = compare(
                reference,
                candidate,
                inputs or None,
                outputs=outputs,
                sizes=sizes,
                seed=seed,
                provider=provider,
                rtol=rtol,
                atol=atol,
                artifacts_dir=artifacts_dir,
            )
            _print_trials(verification)
            if verification.mismatch:
                raise VerificationError("models-differ", _mismatch(verification))
    except (OnnxsmithError, MemoryError) as error:
        if isinstance(error, OnnxsmithError) and error.code == "models-differ":
            raise
        print(str(error) or "memory ran out", file=sys.stderr)
        raise typer.Exit(CANNOT_COMPARE) from None
    print(verification)
    if not verification:
        raise typer.Exit(CANNOT_COMPARE)


def _print_trials(verification: Verification) -> None:
    headers = ["inputs", "output", "type", "absolute", "relative", "cosine", "labels", "result"]
    rows: list[list[str]] = []
    for trial in verification.trials:
        for found in trial.outputs:
            errors = f"{found.max_abs:.2g}", f"{found.max_rel:.2g}"
            cosine = "" if found.cosine is None else f"{found.cosine:.6f}"
            labels = "" if found.label_agreement is None else f"{found.label_agreement:.1%}"
            result = (f"ok, {found.note}" if found.note else "ok") if found.ok else "differs"
            result = "inconclusive" if found.doubt else result
            rows.append([trial.label, found.name, found.type, *errors, cosine, labels, result])
        if not trial.outputs:
            rows.append([trial.label, *[""] * 6, "skipped" if trial.ok else "fails"])
    print_table(headers, rows)


def _mismatch(verification: Verification) -> str:
    lines = [str(verification)]
    if first := verification.first_difference:
        lines.append(f"the first value that differs: {first.name!r} {first.problem}")
    if verification.reproducer:
        lines.append(f"reproducer: {verification.reproducer}")
    return "\n".join(lines)
