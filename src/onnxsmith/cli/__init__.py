"""The `onnxsmith` command. Each subcommand's module imports what it needs only when it runs."""

from __future__ import annotations

import atexit
import io
import sys
from importlib import import_module
from typing import Annotated

import typer

from onnxsmith import __version__
from onnxsmith._stack import with_room
from onnxsmith.cli.shared import quick_exit
from onnxsmith.diagnostics import OnnxsmithError

COMMANDS = ("export", "optimize", "compare", "inspect", "decompile", "explain")

app = typer.Typer(
    help="PyTorch to ONNX, fast and never silently wrong.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for name in COMMANDS:
    app.command(name)(import_module(f"onnxsmith.cli.{name}").command)


@app.callback(invoke_without_command=True)
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version:
        print(f"onnxsmith {__version__}")
        raise typer.Exit


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console may lack the letters of a name
        sys.stdout.reconfigure(errors="backslashreplace")
    atexit.register(quick_exit.leave)  # before those of any library, so that it runs after them
    try:
        with_room(app)
    except OnnxsmithError as error:
        print(error, file=sys.stderr)
        sys.exit(1)
