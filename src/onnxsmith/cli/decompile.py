"""`onnxsmith decompile`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from onnxsmith.cli.shared import ReportOption, running


def command(
    model: Annotated[Path, typer.Argument(help="The ONNX file.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Write the script here, with large weights in a file beside it. "
            "By default it is printed, and reads them from the model.",
        ),
    ] = None,
    report: ReportOption = None,
) -> None:
    """Turn a model into a Python script that builds it."""
    from onnxsmith.language import decompile

    with running(f"decompile {model.name}", report):
        source = decompile(model, output)
    if output is None:
        sys.stdout.buffer.write(source.encode())  # Python reads source as UTF-8, on every system
