"""Whether eager PyTorch really rejects the inputs that the trace says the model raises on."""

from __future__ import annotations

import math

from onnxsmith.diagnostics import ExportError
from onnxsmith.exporter.assembly import Assembly
from onnxsmith.exporter.capture.shape_env import Hints
from onnxsmith.exporter.inputs.signature import TorchModel
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.exporter.trace.checks import Cause, Check
from onnxsmith.exporter.verification.eager import Eager
from onnxsmith.exporter.verification.sizes import Sizer
from onnxsmith.exporter.verification.values import Source
from onnxsmith.ir import Graph
from onnxsmith.sizes import scalars, solver
from onnxsmith.sizes.printing import format_scalar

_MOST_ELEMENTS = 1 << 25


def confirm_checks(model: TorchModel, assembly: Assembly, graph: Graph) -> None:
    """Raise if the model accepts sizes that break one of its supposed checks.

    A check that cannot be tried is still a guard, so the file fails there and is not wrong.
    """
    trace, axes = assembly.trace, assembly.axes
    claimed = [check for check in trace.checks if check.cause is Cause.MODEL]
    if not claimed or any(ref.weight is not None and ref.weight.is_meta for ref in trace.weights):
        return
    sizer, eager = Sizer(assembly, []), Eager(model, assembly)
    sources = list(map(Source, assembly.signature.inputs, graph.inputs))
    for check in claimed:
        others = [other.condition for other in trace.checks if other is not check]
        wanted = [*others, *axes.bounds, scalars.opposite(check.condition)]
        if not isinstance(witness := solver.solve(wanted, Hints(axes.example)), dict):
            continue
        shapes = sizer.shapes(axes.example | witness)
        if all(
            min(shape, default=0) >= 0 and math.prod(shape) <= _MOST_ELEMENTS for shape in shapes
        ):
            tensors = [source.at(shape, (), None) for source, shape in zip(sources, shapes)]
            if _accepts(eager, tensors):
                raise _untraceable(check, ", ".join(f"{s}={n}" for s, n in witness.items()))


def _accepts(eager: Eager, tensors: list[torch.Tensor]) -> bool:
    try:
        eager(tensors)
    except Exception:
        return False
    return True


def _untraceable(check: Check, sizes: str) -> ExportError:
    return ExportError(
        "forward-failed",
        f"unless {format_scalar(check.condition)}, the model raises while it is traced "
        f"({check.reason}), and yet PyTorch runs it at {sizes}",
        location=check.location,
        fix="that side needs a plain number: make the axis static, or bound it with Dim",
    )
