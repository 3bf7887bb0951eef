"""`onnxsmith export`."""

from __future__ import annotations

import glob
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from onnxsmith.cli.grouping import HUB, TORCHSCRIPT
from onnxsmith.cli.shared import (
    ActivationsOption,
    AtolOption,
    CalibrationOption,
    CheckProviderOption,
    KeepOption,
    MaxDriftOption,
    OutputsOption,
    PrecisionOption,
    ReportOption,
    RtolOption,
    SkipPaddingOption,
    TargetOption,
    VerifyOption,
    fusions_line,
    output_names,
    running,
)

if TYPE_CHECKING:
    from onnxsmith.exporter import Program
    from onnxsmith.ir import Value

_SOURCES = (
    "A Hugging Face model id or folder, package.module:factory, file.py:factory, a .pt2, or a "
    "TorchScript file, which may be followed by :submodule or :method."
)
_OWN_SOURCE = r"(\.(pt2?|pth|jit|torchscript)|..:[\w.]+)$"


def command(
    source: Annotated[str, typer.Argument(help=_SOURCES)],
    destination: Annotated[
        Path, typer.Argument(help="The folder for a Hugging Face model, or else the .onnx file.")
    ],
    opset: Annotated[int | None, typer.Option(help="The opset version; 20 by default.")] = None,
    dynamic: Annotated[
        list[str] | None,
        typer.Option(metavar="INPUT:AXIS=NAME", help="A dynamic axis, such as x:0=batch."),
    ] = None,
    example: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE",
            help="An argument, such as x=f32[1,3], x=x.npy or rate=16000.",
            rich_help_panel=TORCHSCRIPT,
        ),
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(
            help="Another task than the model's, such as feature-extraction.", rich_help_panel=HUB
        ),
    ] = None,
    revision: Annotated[
        str | None, typer.Option(help="A branch, tag or commit of the hub.", rich_help_panel=HUB)
    ] = None,
    subfolder: Annotated[
        str | None,
        typer.Option(
            help="Where the model is, within its repository or folder.", rich_help_panel=HUB
        ),
    ] = None,
    trust_remote_code: Annotated[
        bool,
        typer.Option(
            "--trust-remote-code",
            help="Run the code that comes with the model.",
            rich_help_panel=HUB,
        ),
    ] = False,
    last_logits: Annotated[
        bool,
        typer.Option(
            "--last-logits", help="Keep only the last position's logits.", rich_help_panel=HUB
        ),
    ] = False,
    stream: Annotated[
        bool | None,
        typer.Option(
            help="Leave the weights on disk; the default above two billion.", rich_help_panel=HUB
        ),
    ] = None,
    external_data: Annotated[
        bool | None, typer.Option(help="Put the weights beside the graph; the default above 2 GB.")
    ] = None,
    target: TargetOption = "onnx",
    outputs: OutputsOption = None,
    skip_padding: SkipPaddingOption = False,
    precision: PrecisionOption = None,
    activations: ActivationsOption = None,
    calibration: CalibrationOption = None,
    keep: KeepOption = None,
    max_drift: MaxDriftOption = None,
    verify: VerifyOption = True,
    provider: CheckProviderOption = None,
    rtol: RtolOption = None,
    atol: AtolOption = None,
    report: ReportOption = None,
) -> None:
    """Export a Hugging Face or PyTorch model to ONNX."""
    options = _given(
        opset_version=opset,
        target=None if target == "onnx" else target,  # a factory may name its own
        outputs=output_names(outputs),
        skip_padding=skip_padding or None,
        precision=precision,
        activations=activations,
        calibration=calibration,
        keep=keep,
        max_drift=max_drift,
        verify=verify,
        provider=provider,
        external_data=external_data,
        dynamic_axes=_axes(dynamic) if dynamic else None,
        rtol=rtol,
        atol=atol,
    )
    for_hub = _given(
        task=task,
        revision=revision,
        subfolder=subfolder,
        stream=stream,
        trust_remote_code=trust_remote_code or None,
        last_logits=last_logits or None,
    )
    is_own = Path(source).is_file() or (
        not Path(source).is_dir() and re.search(_OWN_SOURCE, source)
    )
    if example and not is_own:
        raise typer.BadParameter("it is only for a TorchScript file", param_hint="--example")
    if is_own and for_hub:
        option = "--" + next(iter(for_hub)).replace("_", "-")
        raise typer.BadParameter("it is only for Hugging Face models", param_hint=option)
    with running(f"onnxsmith export {source}", report) as context:
        if is_own:
            lines = _export_own(source, _arguments(example or []), destination, options)
        else:
            lines = _export_pretrained(source, destination, options | for_hub)
    seconds = sum(stage.seconds for stage in context.stages if not stage.depth)
    typer.echo("\n".join(lines) + f", in {seconds:.1f} s")


def _given(**options: object) -> dict[str, object]:
    return {name: value for name, value in options.items() if value is not None}


def _export_own(
    source: str, example: dict[str, str], destination: Path, options: dict[str, Any]
) -> list[str]:
    from onnxsmith.exporter import export
    from onnxsmith.exporter.sources import load_source

    model, args, own_options = load_source(source, example)
    return _summary(export(model, args, destination, **own_options | options), destination)


def _export_pretrained(source: str, destination: Path, options: dict[str, Any]) -> list[str]:
    from onnxsmith._collector import collector_paused

    with collector_paused():
        from onnxsmith.hub import export_pretrained
    exported = export_pretrained(source, destination, **options)
    lines = [
        line
        for name, program in exported.programs.items()
        for line in _summary(program, destination / name)
    ]
    if exported.decoding:
        lines.append(f"{exported.decoding.trials[0].label} match PyTorch")
    if exported.decoding is not None:
        for delivery in exported.deliveries.values():
            lines += [str(found) for found in (delivery.drift, delivery.provider_check) if found]
    return [*lines, f"exported for {exported.task}"]


def _summary(program: Program, file: Path) -> list[str]:
    graph, data = program.model.graph, file.parent.glob(f"{glob.escape(file.name)}[._]data*")
    megabytes = sum(path.stat().st_size for path in (file, *data) if path.exists()) / 1e6
    lines = _listed("input", graph.inputs) + _listed("output", graph.outputs)
    if program.assembly.options.target.has_own_operators:
        lines.append(fusions_line(program.model))
    lines += program.dead_work.summary()
    lines.append("not verified" if program.verification is None else str(program.verification))
    lines += [str(found) for found in (program.drift, program.provider_check) if found]
    lines.append(f"wrote {file}: {len(graph)} nodes, {megabytes:.1f} MB")
    return lines


def _listed(kind: str, values: Sequence[Value]) -> list[str]:
    """The layers of a cache share a line."""
    groups: dict[tuple[str, str], list[Value]] = {}
    for value in values:
        groups.setdefault(
            (re.sub(r"\.\d+\.", ".N.", value.name or ""), str(value.type)), []
        ).append(value)
    return [
        f"{kind:8}{name}: {type_}, {len(group)} times"
        if group[1:]
        else f"{kind:8}{group[0].name}: {type_}"
        for (name, type_), group in groups.items()
    ]


def _arguments(entries: list[str]) -> dict[str, str]:
    for entry in entries:
        if "=" not in entry:
            raise typer.BadParameter(f"{entry!r} is not NAME=VALUE", param_hint="--example")
    return dict(entry.split("=", 1) for entry in entries)


def _axes(entries: list[str]) -> dict[str, dict[int, str]]:
    axes: dict[str, dict[int, str]] = {}
    for entry in entries:
        place, _, label = entry.rpartition("=")
        name, _, axis = place.rpartition(":")
        if not (name and label and axis.removeprefix("-").isdecimal()):
            raise typer.BadParameter(f"{entry!r} is not INPUT:AXIS=NAME", param_hint="--dynamic")
        axes.setdefault(name, {})[int(axis)] = label
    return axes
