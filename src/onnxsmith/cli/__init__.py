"""The `onnxsmith` command. Each subcommand's module imports what it needs only when it runs."""

from __future__ import annotations

import io
import sys
import warnings
from importlib import import_module
from typing import Annotated

import typer

from onnxsmith import __version__
from onnxsmith.cli.grouping import GroupedCommand
from onnxsmith.diagnostics import OnnxsmithError, OnnxsmithWarning

COMMANDS = (
    "export",
    "optimize",
    "edit",
    "merge",
    "compare",
    "bench",
    "inspect",
    "decompile",
    "explain",
)
# These run graphs that may come from anywhere.
_ISOLATED_COMMANDS = ("optimize", "edit", "merge", "compare")

app = typer.Typer(
    help="PyTorch to ONNX, fast and never silently wrong.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for name in COMMANDS:
    app.command(name, cls=GroupedCommand)(import_module(f"onnxsmith.cli.{name}").command)


@app.callback(invoke_without_command=True)
def _options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version:
        print(f"onnxsmith {__version__}")
        raise typer.Exit
    # A command prints its warnings itself, when it ends.
    context.with_resource(warnings.catch_warnings(action="ignore", category=OnnxsmithWarning))
    if context.invoked_subcommand in _ISOLATED_COMMANDS:
        from onnxsmith.ops.runtime.isolation import isolated

        context.with_resource(isolated())


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console may lack the letters of a name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except OnnxsmithError as error:
        print(error, file=sys.stderr)
        sys.exit(1)
    except MemoryError as error:
        message = f"memory ran out: {error}" if str(error) else "memory ran out"
        print(OnnxsmithError("limit-exceeded", message), file=sys.stderr)
        sys.exit(1)
