"""`onnxsmith compare`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from onnxsmith.cli.shared import AtolOption, ReportOption, RtolOption, print_table, running
from onnxsmith.diagnostics import Verification, VerificationError


def command(
    reference: Annotated[Path, typer.Argument(help="The model that is taken to be right.")],
    candidate: Annotated[Path, typer.Argument(help="The model to check.")],
    inputs: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="An .npz file of inputs by name. May be repeated."),
    ] = None,
    size: Annotated[
        list[str] | None,
        typer.Option(metavar="AXIS=N", help="Fix a dynamic axis in generated inputs."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The seed of generated inputs.")] = 0,
    rtol: RtolOption = None,
    atol: AtolOption = None,
    artifacts_dir: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Where to write a reproducer.")
    ] = None,
    report: ReportOption = None,
) -> None:
    """Run two models on the same inputs. Exits with 1 unless their outputs agree."""
    from onnxsmith.verifier import compare

    sizes = dict(map(axis_size, size or ()))
    with running(f"compare {reference} {candidate}", report):
        verification = compare(
            reference,
            candidate,
            inputs or None,
            sizes=sizes,
            seed=seed,
            rtol=rtol,
            atol=atol,
            artifacts_dir=artifacts_dir,
        )
        if verification.mismatch:
            _print_trials(verification)
            raise VerificationError("models-differ", _mismatch(verification))
    _print_trials(verification)
    print(verification)
    if not verification:
        raise typer.Exit(1)


def axis_size(setting: str) -> tuple[str, int]:
    axis, _, number = setting.rpartition("=")
    if not axis or not number.isdecimal():
        raise typer.BadParameter(f"{setting!r} is not AXIS=N", param_hint="--size")
    return axis, int(number)


def _print_trials(verification: Verification) -> None:
    rows: list[list[str]] = []
    for trial in verification.trials:
        for found in trial.outputs:
            errors = f"{found.max_abs:.2g}", f"{found.max_rel:.2g}"
            result = (f"ok, {found.note}" if found.note else "ok") if found.ok else "differs"
            result = "inconclusive" if found.doubt else result
            rows.append([trial.label, found.name, found.type, *errors, result])
        if not trial.outputs:
            rows.append([trial.label, "", "", "", "", "skipped" if trial.ok else "fails"])
    print_table(["inputs", "output", "type", "absolute", "relative", "result"], rows)


def _mismatch(verification: Verification) -> str:
    lines = [str(verification)]
    if first := verification.first_difference:
        lines.append(f"the first value that differs: {first.name!r} {first.problem}")
    if verification.reproducer:
        lines.append(f"reproducer: {verification.reproducer}")
    return "\n".join(lines)
