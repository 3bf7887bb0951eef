"""`onnxsmith export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from onnxsmith.cli.shared import ReportOption, running


def command(
    source: Annotated[
        str, typer.Argument(help="package.module:factory, file.py:factory, or a .pt2 file.")
    ],
    destination: Annotated[Path, typer.Argument(help="The .onnx file to write.")],
    opset: Annotated[int | None, typer.Option(help="The opset version; 20 by default.")] = None,
    dynamic: Annotated[
        list[str] | None,
        typer.Option(metavar="INPUT:AXIS=NAME", help="A dynamic axis, such as x:0=batch."),
    ] = None,
    verify: Annotated[bool, typer.Option(help="Compare the result with PyTorch.")] = True,
    report: ReportOption = None,
) -> None:
    """Export a PyTorch model to ONNX."""
    with running("onnxsmith export", report) as context:
        from onnxsmith.exporter import export
        from onnxsmith.exporter.sources import load_source

        model, args, options = load_source(source)
        if dynamic:
            options["dynamic_axes"] = _axes(dynamic)
        if opset:
            options["opset_version"] = opset
        program = export(model, args, destination, **options | {"verify": verify})
    graph = program.model.graph
    seconds = sum(stage.seconds for stage in context.stages if not stage.depth)
    for kind, values in (("input", graph.inputs), ("output", graph.outputs)):
        for value in values:
            typer.echo(f"{kind:8}{value.name}: {value.type}")
    typer.echo(program.verification or "not verified")
    megabytes = destination.stat().st_size / 1e6
    typer.echo(f"wrote {destination}: {len(graph)} nodes, {megabytes:.1f} MB, in {seconds:.1f} s")


def _axes(entries: list[str]) -> dict[str, dict[int, str]]:
    axes: dict[str, dict[int, str]] = {}
    for entry in entries:
        place, _, label = entry.rpartition("=")
        name, _, axis = place.rpartition(":")
        if not (name and label and axis.removeprefix("-").isdecimal()):
            raise typer.BadParameter(f"{entry!r} is not INPUT:AXIS=NAME", param_hint="--dynamic")
        axes.setdefault(name, {})[int(axis)] = label
    return axes
