"""`export`: module, captured aten ops, ONNX graph, optimized graph, verified file."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from onnxsmith import diagnostics
from onnxsmith.deliver import Destination
from onnxsmith.exporter import arguments
from onnxsmith.exporter.assembly import Assembly
from onnxsmith.exporter.capture import capture
from onnxsmith.exporter.functions import chosen_modules
from onnxsmith.exporter.inputs.axes import Axes
from onnxsmith.exporter.inputs.dynamic_shapes import (
    Declared,
    read_dynamic_axes,
    read_dynamic_shapes,
    varying_axes,
)
from onnxsmith.exporter.inputs.models import declared_by, source_of
from onnxsmith.exporter.inputs.naming import named_signature
from onnxsmith.exporter.inputs.signature import ExampleCall, Signature, TorchModel
from onnxsmith.exporter.job import ExportJob, feeds_of
from onnxsmith.exporter.modes import in_mode, keep_merged_weights
from onnxsmith.exporter.program import Program
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.options import DataFile, Options
from onnxsmith.targets import target_named
from onnxsmith.verifier.tolerance import Tolerance

if TYPE_CHECKING:
    from onnxsmith.verifier.equivalence import Inputs


def export(
    model: TorchModel | torch.export.ExportedProgram,
    args: object = (),
    f: Destination = None,
    *,
    kwargs: Mapping[str, object] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset_version: int | None = None,
    dynamic_shapes: object = None,
    dynamic_axes: Mapping[str, object] | None = None,
    examples: Sequence[ExampleCall] = (),
    external_data: bool | DataFile | None = None,
    export_params: bool = True,
    keep_initializers_as_inputs: bool | None = False,
    custom_translation_table: Mapping[Any, object] | None = None,
    custom_opsets: Mapping[str, int] | None = None,
    export_modules_as_functions: bool | Collection[type] = False,
    training: torch.onnx.TrainingMode | None = None,
    input_checks: bool = True,
    optimize: bool = True,
    target: str = "onnx",
    outputs: Sequence[str] | None = None,
    skip_padding: bool = False,
    precision: str | None = None,
    activations: str | None = None,
    calibration: Iterable[ExampleCall] | str | os.PathLike[str] | None = None,
    keep: Collection[str] = (),
    max_drift: float | None = None,
    verify: bool = True,
    provider: str | None = None,
    verify_inputs: Sequence[ExampleCall] = (),
    rtol: float | None = None,
    atol: float | None = None,
    verbose: bool | None = None,
    report: bool | str | os.PathLike[str] | None = False,
    artifacts_dir: str | os.PathLike[str] | None = None,
    **torch_options: object,
) -> Program:
    """Export a module, a function or an `ExportedProgram` to ONNX, as `torch.onnx.export` does.

    The model is traced on `args` and `kwargs`, optimized, compared with PyTorch unless `verify` is
    false, and written to `f`, a path or a binary file. If anything fails, `f` is left as it was.
    `verify_inputs` holds further calls to compare, each a tuple of arguments or a dict of keywords.
    So does `examples`, and each axis that differs in them is dynamic too. `rtol` and `atol` set
    NumPy's test in place of the default tolerance.

    The model is put in eval mode, unless `training` says otherwise. With `input_checks=False`
    the file has no guards against inputs that the model rejects.

    With `target="onnxruntime"`, that runtime's own fused operators are used, and work that no
    output reads is skipped. `outputs` keeps only the named outputs, and `skip_padding` gives zeros
    for padding in place of computing it. With a `precision` of "fp16", "int8" or "int4", the float
    graph is verified, and the new one may drift from it by `max_drift` at most: the most
    sensitive layers are kept wider until it does. `calibration` holds typical calls or names an
    .npz file, `keep` names layers to leave in float, and `activations` is "dynamic", "static" or
    "float". With a `provider` of "webgpu", "cuda" or "openvino", the file is checked there too.
    """
    title = f"onnxsmith export {getattr(model, '__name__', type(model).__name__)}"
    with (
        diagnostics.reporting(
            report, artifacts_dir=artifacts_dir, title=title, verbose=verbose
        ) as context,
        ExitStack() as stack,
    ):
        arguments.check_torch_options(torch_options)
        arguments.check_names(input_names=input_names, output_names=output_names)
        arguments.check_destination(f)
        chosen_target = target_named(target)
        is_opset_named = opset_version is not None
        if opset_version is None:
            opset_version = max(arguments.DEFAULT_OPSET, chosen_target.preferred_opset(precision))
        arguments.check_opset(opset_version)
        options = Options(
            target=chosen_target,
            opset_version=opset_version,
            optimize=optimize,
            outputs=outputs,
            skip_padding=skip_padding,
            inline=not export_modules_as_functions,
            verify=verify,
            provider=provider,
            tolerance=Tolerance(rtol, atol),
            precision=precision,
            activations=activations,
            calibration=cast("Inputs | None", calibration),
            keep=keep,
            max_drift=max_drift,
            external_data=external_data,
        )
        options.check()
        custom = arguments.checked_translations(custom_translation_table)
        custom_opsets = arguments.checked_opsets(custom_opsets)
        source = source_of(model, args, kwargs)
        stack.enter_context(in_mode(source.model, arguments.checked_training(training)))
        if hasattr(dynamic_shapes, "dynamic_shapes"):  # a ShapesCollection or AdditionalInputs
            dynamic_shapes = dynamic_shapes.dynamic_shapes(*source)
        signature, weight_names = named_signature(source, input_names, dynamic_shapes)
        if calibration is not None and not isinstance(calibration, str | os.PathLike):
            options = replace(options, calibration=feeds_of(signature, calibration))
        declared, labels = _declared(model, signature, dynamic_shapes, dynamic_axes)
        for name, varying in varying_axes(signature, examples).items():
            declared[name] = varying | declared.get(name, {})
        axes = Axes(signature.inputs, declared)
        with diagnostics.stage("capture"):
            trace = capture(source.model, signature, axes, opset_version, custom, input_checks)
            can_draw = is_opset_named or opset_version <= arguments.NEWEST_RANDOM_OPSET
            if not can_draw and any(call.is_random for call in trace.calls):
                opset_version = arguments.NEWEST_RANDOM_OPSET
                options = replace(options, opset_version=opset_version)
                with diagnostics.muted():  # its notes would be the same
                    trace = capture(
                        source.model, signature, axes, opset_version, custom, input_checks
                    )
        keep_merged_weights(source.model, trace)
        assembly = Assembly(
            trace,
            signature,
            axes,
            options,
            name=getattr(source.model, "__name__", type(source.model).__name__),
            output_names=output_names or (),
            output_labels=labels,
            custom=custom,
            custom_opsets=custom_opsets,
            weight_names=weight_names,
            export_params=export_params,
            keep_initializers_as_inputs=bool(keep_initializers_as_inputs),
            input_checks=input_checks,
            functions=chosen_modules(source.model, export_modules_as_functions),
        )
        job = ExportJob(
            model=source.model,
            assembly=assembly,
            options=options,
            calls=[*examples, *verify_inputs],
            destination=f,
            artifacts_dir=artifacts_dir,
            diagnostics=context.diagnostics,
        )
        return job.run()


def _declared(
    model: object, signature: Signature, dynamic_shapes: object, dynamic_axes: object
) -> tuple[Declared, Declared]:
    """The inputs' axes and the outputs' labels. `dynamic_shapes` wins where both speak."""
    declared, labels = read_dynamic_axes(signature, {} if dynamic_axes is None else dynamic_axes)
    if dynamic_shapes is not None:
        declared |= {
            n: axes for n, axes in read_dynamic_shapes(signature, dynamic_shapes).items() if axes
        }
    if isinstance(model, torch.export.ExportedProgram):
        declared = declared_by(model, signature, declared)
    return declared, labels
