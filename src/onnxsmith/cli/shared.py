"""What the commands have in common: `--report`, the progress display and tables."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnxsmith.cli.grouping import CHECKS, PRECISION, SPEED
from onnxsmith.cli.progress import showing_progress
from onnxsmith.diagnostics import Context, Level, reporting
from onnxsmith.diagnostics.diagnostic import printable

if TYPE_CHECKING:
    from onnxsmith.ir import Model

ReportOption = Annotated[
    Path | None,
    typer.Option(
        "--report", metavar="FILE", help="Write a .html or .sarif report, on failure too."
    ),
]
TargetOption = Annotated[
    str,
    typer.Option(
        metavar="onnx|onnxruntime|web", help="Where the model is to run.", rich_help_panel=SPEED
    ),
]
OutputsOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME,NAME", help="Keep only these outputs. May be repeated.", rich_help_panel=SPEED
    ),
]
SkipPaddingOption = Annotated[
    bool,
    typer.Option(
        "--skip-padding",
        help="Give zeros for padding, in place of computing it.",
        rich_help_panel=SPEED,
    ),
]
PrecisionOption = Annotated[
    str | None,
    typer.Option(
        metavar="fp16|int8|int4",
        help="Store the weights with fewer bits.",
        rich_help_panel=PRECISION,
    ),
]
ProviderOption = Annotated[
    str | None, typer.Option(metavar="webgpu|cuda|openvino", help="Where to run the model.")
]
CheckProviderOption = Annotated[
    str | None,
    typer.Option(metavar="webgpu|cuda|openvino", help="Verify there too.", rich_help_panel=CHECKS),
]
ActivationsOption = Annotated[
    str | None,
    typer.Option(
        metavar="dynamic|static|float",
        help="At int8: how layers take their inputs.",
        rich_help_panel=PRECISION,
    ),
]
CalibrationOption = Annotated[
    str | None,
    typer.Option(
        metavar="PATH|sample|none",
        help="Typical inputs: a text file, a folder of images or sounds, or an .npz file.",
        rich_help_panel=PRECISION,
    ),
]
KeepOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="LAYER",
        help="Leave a layer or module in float. May be repeated.",
        rich_help_panel=PRECISION,
    ),
]
MaxDriftOption = Annotated[
    float | None,
    typer.Option(help="How far --precision may change the results.", rich_help_panel=PRECISION),
]
VerifyOption = Annotated[
    bool, typer.Option(help="Compare the result with its source.", rich_help_panel=CHECKS)
]
InputsOption = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILE.npz",
        help="Check on these inputs, not on generated ones.",
        rich_help_panel=CHECKS,
    ),
]
ExternalDataOption = Annotated[
    bool, typer.Option("--external-data", help="Put the weights beside the file at any size.")
]
RtolOption = Annotated[
    float | None, typer.Option(help="A relative tolerance of your own.", rich_help_panel=CHECKS)
]
AtolOption = Annotated[
    float | None, typer.Option(help="An absolute tolerance of your own.", rich_help_panel=CHECKS)
]


@contextmanager
def running(title: str, report: Path | None = None) -> Iterator[Context]:
    """Wrap a command's work: show its progress, write the report, and end by
    printing the notes and warnings. The context has the stage times and tallies."""
    context = Context()
    try:
        with reporting(report, title=title), showing_progress(context), context:
            yield context
    finally:
        for diagnostic in context.diagnostics:
            if diagnostic.level < Level.ERROR:  # errors are printed where they are caught
                print(diagnostic, file=sys.stderr)


def output_names(given: list[str] | None) -> list[str] | None:
    return [name for names in given for name in names.split(",")] if given else None


def fusions_line(model: Model) -> str:
    from onnxsmith.optimizer.runtime_fusions import fused_operators

    fused = ", ".join(f"{times} {name}" for name, times in fused_operators(model).items())
    return f"fused: {fused or 'nothing'}"


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a plain table to stdout. Cells are shown as they are, never read as markup."""
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(name, overflow="fold") for name in headers), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    width = None if sys.stdout.isatty() else 10_000  # piped lines are never wrapped
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)
