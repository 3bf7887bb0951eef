"""`onnxsmith optimize`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnxsmith import diagnostics
from onnxsmith.cli.shared import (
    ActivationsOption,
    AtolOption,
    CalibrationOption,
    CheckProviderOption,
    ExternalDataOption,
    InputsOption,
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
    print_table,
    running,
)

if TYPE_CHECKING:
    from onnxsmith.ir import Model

_TOTALS = ("all nodes", "bytes of constants")


def command(
    source: Annotated[Path, typer.Argument(help="The model to read.")],
    destination: Annotated[Path, typer.Argument(help="The file to write. It may be the source.")],
    skip: Annotated[
        list[str] | None, typer.Option(metavar="RULE", help="Leave a rule out. May be repeated.")
    ] = None,
    input_shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=1,3,?", help="Fix an input's dynamic axes. May be repeated."),
    ] = None,
    opset: Annotated[int | None, typer.Option(help="Convert to this opset, up or down.")] = None,
    inline: Annotated[bool, typer.Option(help="Inline the model's functions.")] = True,
    external_data: ExternalDataOption = False,
    target: TargetOption = "onnx",
    outputs: OutputsOption = None,
    skip_padding: SkipPaddingOption = False,
    precision: PrecisionOption = None,
    activations: ActivationsOption = None,
    calibration: CalibrationOption = None,
    keep: KeepOption = None,
    max_drift: MaxDriftOption = None,
    verify: VerifyOption = True,
    inputs: InputsOption = None,
    provider: CheckProviderOption = None,
    rtol: RtolOption = None,
    atol: AtolOption = None,
    report: ReportOption = None,
) -> None:
    """Make an ONNX model smaller and faster, and check that it computes the same."""
    from onnxsmith import ir
    from onnxsmith.deliver import deliver, was_compared
    from onnxsmith.optimizing import OptimizeJob
    from onnxsmith.options import Options
    from onnxsmith.targets import target_named
    from onnxsmith.targets.precisions import needs_preprocessor
    from onnxsmith.verifier.tolerance import Tolerance

    shapes = dict(map(_input_shape, input_shape or ()))
    with running(f"optimize {source.name}", report):
        options = Options(
            target=target_named(target),
            opset_version=opset,
            skip=skip or (),
            input_shapes=shapes,
            outputs=output_names(outputs),
            skip_padding=skip_padding,
            inline=inline,
            verify=verify,
            provider=provider,
            tolerance=Tolerance(rtol, atol),
            precision=precision,
            activations=activations,
            calibration=calibration,
            keep=keep or (),
            max_drift=max_drift,
            external_data=external_data or None,
        )
        options.check()
        with diagnostics.stage("load"):
            model = ir.load(source)
        if calibration is not None and needs_preprocessor(calibration):
            from onnxsmith.hub.calibration import calls_for_file

            options = replace(options, calibration=calls_for_file(model, source, calibration))
        before = _count("operators before", model)
        job = OptimizeJob(model, options, inputs or None, destination)
        try:
            delivery = deliver(job, options)
        finally:
            after = _count("operators after", model)
    _print_changes(before, after)
    if options.target.has_own_operators:
        print(fusions_line(model))
    for line in job.dead_work.summary():
        print(line)
    verdict = str(delivery.verification) if was_compared(delivery.verification) else "not verified"
    if delivery.drift:
        print(delivery.drift)
        verdict = f"in float, {verdict}"
    if delivery.provider_check:
        print(delivery.provider_check)
    print(f"wrote {destination}: {verdict}")


def _input_shape(text: str) -> tuple[str, list[int | None]]:
    name, _, sizes = text.rpartition("=")
    items = [item.strip() for item in sizes.split(",") if sizes]
    if not name or not all(item == "?" or item.isdecimal() for item in items):
        raise typer.BadParameter(f"{text!r} is not like NAME=1,3,?", param_hint="--input-shape")
    return name, [None if item == "?" else int(item) for item in items]


def _count(group: str, model: Model) -> dict[str, int]:
    """The figures of the table, by row. The operators go to the report too, under `group`."""
    from onnxsmith import ir

    summary = ir.summarize(model)
    for name, times in summary["operators"].items():
        diagnostics.count(group, name, times)
    totals = dict(zip(_TOTALS, (summary["nodes"], summary["weight_bytes"])))
    return summary["operators"] | totals


def _print_changes(before: dict[str, int], after: dict[str, int]) -> None:
    operators = [name for name in before | after if name not in _TOTALS]
    rows = [(name, before.get(name, 0), after.get(name, 0)) for name in (*operators, *_TOTALS)]
    cells = [(name, f"{a:,}", f"{b:,}", f"{b - a:+,}" if a != b else "") for name, a, b in rows]
    print_table(("operator", "before", "after", "change"), cells)
