"""`onnxsmith edit`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnxsmith.cli.settings import axis_sizes, settings
from onnxsmith.cli.shared import (
    AtolOption,
    ExternalDataOption,
    InputsOption,
    ReportOption,
    RtolOption,
    VerifyOption,
    print_table,
    running,
)

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from onnxsmith.editing import Edited

Names = list[str] | None


def command(
    source: Annotated[Path, typer.Argument(help="The model to read.")],
    destination: Annotated[Path, typer.Argument(help="The file to write. It may be the source.")],
    start: Annotated[
        Names, typer.Option("--from", metavar="VALUE", help="Make an inner value an input.")
    ] = None,
    end: Annotated[
        Names, typer.Option("--to", metavar="VALUE", help="Return this, in place of the outputs.")
    ] = None,
    drop: Annotated[
        Names, typer.Option(metavar="NAME", help="Remove an output, or an unused input.")
    ] = None,
    rename: Annotated[
        Names, typer.Option(metavar="OLD=NEW", help="Rename an input or an output.")
    ] = None,
    size: Annotated[
        Names, typer.Option(metavar="AXIS=N", help="Fix an axis: batch=1, or x[0]=1.")
    ] = None,
    dynamic: Annotated[
        Names,
        typer.Option(
            metavar="AXIS=NAME", help="Make x[0]=batch dynamic, or [0]=batch in every input."
        ),
    ] = None,
    pin: Annotated[
        Names, typer.Option(metavar="INPUT=VALUE", help="Fix an input to JSON or a .npy file.")
    ] = None,
    dtype: Annotated[
        Names, typer.Option(metavar="NAME=TYPE", help="Change an input's or an output's type.")
    ] = None,
    external_data: ExternalDataOption = False,
    verify: VerifyOption = True,
    inputs: InputsOption = None,
    rtol: RtolOption = None,
    atol: AtolOption = None,
    report: ReportOption = None,
) -> None:
    """Cut a model, or change its inputs and outputs. Each edit may be repeated."""
    from onnxsmith.editing import edit

    pins = {name: _array(text) for name, text in settings(pin, "--pin", "INPUT=VALUE").items()}
    with running(f"edit {source.name}", report):
        edited = edit(
            source,
            destination,
            inputs=start or (),
            outputs=end or None,
            drop=drop or (),
            rename=settings(rename, "--rename", "OLD=NEW"),
            sizes=axis_sizes(size),
            dynamic=settings(dynamic, "--dynamic", "AXIS=NAME"),
            pin=pins,
            dtypes=settings(dtype, "--dtype", "NAME=TYPE"),
            verify=verify,
            verify_inputs=inputs or None,
            rtol=rtol,
            atol=atol,
            external_data=external_data or None,
        )
    print_result(edited, destination)


def _array(text: str) -> ArrayLike:
    import numpy as np

    try:
        return np.load(text, allow_pickle=False) if text.endswith(".npy") else json.loads(text)
    except (OSError, ValueError, EOFError) as error:
        message = f"{text!r} is neither JSON nor a .npy file: {error}"
        raise typer.BadParameter(message, param_hint="--pin") from None


def print_result(edited: Edited, destination: Path) -> None:
    graph = edited.model.graph
    rows = [("input", x.name, x.type) for x in graph.inputs if x.default is None]
    rows += [("output", x.name, x.type) for x in graph.outputs]
    print_table(("", "name", "type"), rows)
    verdict = "not verified" if edited.verification is None else edited.verification
    print(f"wrote {destination}: {verdict}")
