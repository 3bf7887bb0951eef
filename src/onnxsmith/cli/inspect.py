"""`onnxsmith inspect`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from onnxsmith import diagnostics
from onnxsmith.cli.settings import axis_sizes
from onnxsmith.cli.shared import ReportOption, print_table, running
from onnxsmith.diagnostics import ModelFileError
from onnxsmith.diagnostics.diagnostic import printable
from onnxsmith.diagnostics.outline import Table

_MOST_LAID_OUT = 200  # rows; folding lines to a terminal's width is too slow for more


def command(
    model: Annotated[Path, typer.Argument(help="An ONNX model of any size, or an export folder.")],
    values: Annotated[
        bool, typer.Option("--values", help="List every value and its type.")
    ] = False,
    size: Annotated[
        list[str] | None,
        typer.Option(metavar="AXIS=N", help="Count with a dynamic axis at this size."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    report: ReportOption = None,
) -> None:
    """Show a model's inputs, outputs, operators and sizes, without reading its weights."""
    from rich.filesize import decimal

    from onnxsmith.inspection import Inspection

    sizes = axis_sizes(size)
    is_folder = model.is_dir()
    with running(f"inspect {model.absolute().name}", report):
        files = _files(model) if is_folder else {}
        paths = {name: model / name for name in files if name.endswith(".onnx")}
        if is_folder and not paths:
            raise ModelFileError("file-access", f"the folder {model} holds no .onnx file")
        models = {k: Inspection(path, sizes) for k, path in (paths or {str(model): model}).items()}
        axes = {axis for each in models.values() for axis in each.axes}
        if unknown := sorted(sizes.keys() - axes):
            message = f"there is no axis {unknown[0]!r}; the dynamic axes are {sorted(axes)}"
            raise typer.BadParameter(message, param_hint="--size")
        for name, each in models.items():
            for operator, times in each.summary["operators"].items():
                diagnostics.count("operators", operator, times)
            if report:
                diagnostics.record_outline(each.outline(name))
    if as_json:
        data = {name: each.as_json(values) for name, each in models.items()}
        whole = {"models": data, "files": files} if is_folder else data[str(model)]
        print(json.dumps(whole, indent=2))
        return
    tables: list[Table] = []
    for name, each in models.items():
        tables += each.tables(name)
        if values:
            tables.append(each.values())
    if is_folder:
        tables.append(Table(("file", "size"), [(name, decimal(n)) for name, n in files.items()]))
    for number, table in enumerate(tables):
        if number:
            print()
        if len(table.rows) > _MOST_LAID_OUT:
            _print_long(table)
        else:
            print_table(*table)


def _print_long(table: Table) -> None:
    rows = [[printable(cell) for cell in row] for row in (table.headers, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


def _files(folder: Path) -> dict[str, int]:
    """The size of each file, by its path in the folder. Hidden ones are no part of an export."""
    found = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    return {
        path.as_posix(): (folder / path).stat().st_size
        for path in found
        if not any(part.startswith(".") for part in path.parts)
    }
