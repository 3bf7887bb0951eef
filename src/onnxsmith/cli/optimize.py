"""`onnxsmith optimize`."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from onnxsmith import diagnostics
from onnxsmith.cli.shared import (
    AtolOption,
    MaxDriftOption,
    PrecisionOption,
    ReportOption,
    RtolOption,
    TargetOption,
    fusions_line,
    print_table,
    running,
)
from onnxsmith.diagnostics import Level, OnnxsmithError, VerificationError

if TYPE_CHECKING:
    from onnxsmith.ir import Model
    from onnxsmith.verifier.tolerance import Tolerance

_UNVERIFIED = "not verified"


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
    external_data: Annotated[
        bool, typer.Option("--external-data", help="Put the weights beside the file at any size.")
    ] = False,
    target: TargetOption = "onnx",
    precision: PrecisionOption = None,
    max_drift: MaxDriftOption = None,
    verify: Annotated[bool, typer.Option(help="Check the result against the original.")] = True,
    inputs: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE.npz", help="Check on these inputs, not on generated ones."),
    ] = None,
    rtol: RtolOption = None,
    atol: AtolOption = None,
    report: ReportOption = None,
) -> None:
    """Make an ONNX model smaller and faster, and check that it computes the same."""
    from onnxsmith import ir
    from onnxsmith.optimizer import optimize
    from onnxsmith.optimizer.deployment import check_deployment
    from onnxsmith.optimizer.interface import fix_input_shapes
    from onnxsmith.verifier.tolerance import Tolerance

    shapes = dict(map(_input_shape, input_shape or ()))
    options: dict[str, Any] = {
        "skip": skip or (),
        "input_shapes": shapes,
        "opset_version": opset,
        "inline": inline,
        "target": target,
    }
    with running(f"optimize {source.name}", report):
        check_deployment(target, precision, opset, max_drift, inline=inline)
        tolerance = Tolerance(rtol, atol)
        with diagnostics.stage("load"):
            original = ir.load(source)
            fix_input_shapes(original.graph, shapes)
        with diagnostics.stage("optimize"):
            model = optimize(ir.clone(original), **options)
        verdict, drift = _UNVERIFIED, None
        if precision:
            from onnxsmith.optimizer.precision import reduce_precision
            from onnxsmith.verifier import measure_drift

            verdict = _verify(original, model, inputs, options, tolerance) if verify else verdict
            reduce_precision(model, precision, target)
        before, after = ir.summarize(original), ir.summarize(model)
        for group, summary in (("operators before", before), ("operators after", after)):
            for name, times in summary["operators"].items():
                diagnostics.count(group, name, times)
        with (
            diagnostics.stage("save"),
            ir.staged(model, destination, external_data=external_data or None) as trial,
        ):
            if verify and not precision:
                verdict = _verify(original, trial, inputs, options, tolerance)
            elif precision and verdict != _UNVERIFIED:
                drift = measure_drift(
                    original,
                    model,
                    precision,
                    inputs or None,
                    max_drift=max_drift,
                    candidate_file=trial,
                )
    _print_changes(before, after)
    if target != "onnx":
        print(fusions_line(model))
    if drift:
        print(drift)
        verdict = f"in float, {verdict}"
    print(f"wrote {destination}: {verdict}")


def _input_shape(text: str) -> tuple[str, list[int | None]]:
    name, _, sizes = text.rpartition("=")
    items = [item.strip() for item in sizes.split(",") if sizes]
    if not name or not all(item == "?" or item.isdecimal() for item in items):
        raise typer.BadParameter(f"{text!r} is not like NAME=1,3,?", param_hint="--input-shape")
    return name, [None if item == "?" else int(item) for item in items]


def _verify(
    original: Model,
    trial: Path | Model,
    inputs: list[Path] | None,
    options: dict[str, Any],
    tolerance: Tolerance,
) -> str:
    from onnxsmith.verifier import bisect_optimizer, compare

    check = partial(
        compare, original, inputs=inputs or None, rtol=tolerance.rtol, atol=tolerance.atol
    )
    try:
        with diagnostics.stage("verify"):
            verification = check(trial)
    except OnnxsmithError as error:
        if inputs or _runs(original):
            raise
        reason = f"the original could not be run: {error.diagnostics[0].message}"
        fix = "if it needs particular inputs, give them with --inputs"
        advice = error.diagnostics[0].fix if error.code == "no-kernel" else fix
        diagnostics.report("original-not-runnable", reason, level=Level.WARNING, fix=advice)
        return _UNVERIFIED
    if verification.mismatch:
        with diagnostics.stage("find the rule at fault"), diagnostics.muted():
            culprit = bisect_optimizer(original, lambda model: not check(model).mismatch, **options)
        rule = culprit and culprit.rule
        raise VerificationError(
            "models-differ",
            f"the result differs from the original, and was not written: {verification}",
            fix=f"the rule {rule} causes this: add --skip {rule}" if rule else None,
        )
    return str(verification)


def _runs(model: Model) -> bool:
    from onnxsmith.verifier import compare

    try:
        with diagnostics.muted():
            compare(model, model)
    except OnnxsmithError:
        return False
    return True


def _print_changes(before: dict[str, Any], after: dict[str, Any]) -> None:
    old, new = before["operators"], after["operators"]
    rows = [(name, old.get(name, 0), new.get(name, 0)) for name in {**old, **new}]
    rows.append(("all nodes", before["nodes"], after["nodes"]))
    rows.append(("bytes of constants", before["weight_bytes"], after["weight_bytes"]))
    cells = [(name, f"{a:,}", f"{b:,}", f"{b - a:+,}" if a != b else "") for name, a, b in rows]
    print_table(("operator", "before", "after", "change"), cells)
