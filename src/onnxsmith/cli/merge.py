"""`onnxsmith merge`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from onnxsmith.cli.edit import Names, print_result
from onnxsmith.cli.settings import settings
from onnxsmith.cli.shared import (
    AtolOption,
    ExternalDataOption,
    InputsOption,
    ReportOption,
    RtolOption,
    VerifyOption,
    running,
)


def command(
    models: Annotated[list[Path], typer.Argument(help="The models to join, in running order.")],
    destination: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")],
    connect: Annotated[
        Names,
        typer.Option(
            metavar="INPUT=OUTPUT", help="Feed an input an earlier output. May be repeated."
        ),
    ] = None,
    side_by_side: Annotated[
        bool, typer.Option("--side-by-side", help="Connect nothing, and share inputs by name.")
    ] = False,
    keep: Annotated[
        Names,
        typer.Option(metavar="OUTPUT", help="Return a connected output too. May be repeated."),
    ] = None,
    opset: Annotated[int | None, typer.Option(help="The opset; by default, their newest.")] = None,
    external_data: ExternalDataOption = False,
    verify: VerifyOption = True,
    inputs: InputsOption = None,
    rtol: RtolOption = None,
    atol: AtolOption = None,
    report: ReportOption = None,
) -> None:
    """Join models end to end or side by side, whatever their opsets."""
    from onnxsmith.editing import merge

    with running(f"merge {' '.join(path.name for path in models)}", report):
        merged = merge(
            models,
            destination,
            connect=settings(connect, "--connect", "INPUT=OUTPUT"),
            side_by_side=side_by_side,
            keep=keep or (),
            opset_version=opset,
            verify=verify,
            verify_inputs=inputs or None,
            rtol=rtol,
            atol=atol,
            external_data=external_data or None,
        )
    print_result(merged, destination)
