"""`onnxsmith explain`."""

from __future__ import annotations

from typing import Annotated

import typer

from onnxsmith.cli.shared import print_table
from onnxsmith.diagnostics import catalog


def command(
    code: Annotated[str | None, typer.Argument(help="The word in a diagnostic's brackets.")] = None,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print every explanation as one Markdown page.")
    ] = False,
) -> None:
    """Explain a diagnostic code, or list them all."""
    if code:
        print(catalog.explain(code))
    elif markdown:
        print(catalog.markdown())
    else:
        print_table(["code", "meaning"], [(c, e.title) for c, e in catalog.entries().items()])
