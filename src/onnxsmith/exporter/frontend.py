"""What a front end such as `hub` may use of the exporter, besides `export` and `Program`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from onnxsmith import diagnostics
from onnxsmith.exporter.arguments import DEFAULT_OPSET
from onnxsmith.exporter.capture import capture
from onnxsmith.exporter.inputs.axes import Axes
from onnxsmith.exporter.inputs.caches import slots_of
from onnxsmith.exporter.inputs.containers import Path, leaves, rebuilt
from onnxsmith.exporter.inputs.signature import Signature, TorchModel
from onnxsmith.exporter.nesting import flatten
from onnxsmith.exporter.tensors import TORCH_TYPES, data_type, from_numpy, to_numpy
from onnxsmith.exporter.torch_internals import (
    DispatchMode,
    OpOverload,
    make_wrapper,
    no_torch_function,
    schema_of,
    torch,
)
from onnxsmith.exporter.trace.entries import Ref
from onnxsmith.exporter.trace.schedule import Schedule
from onnxsmith.exporter.verification.eager import isolated
from onnxsmith.exporter.verification.sensitivity import variants

__all__ = [
    "TORCH_TYPES",
    "DispatchMode",
    "OpOverload",
    "Path",
    "TracedOutput",
    "data_type",
    "from_numpy",
    "isolated",
    "leaves",
    "make_wrapper",
    "no_torch_function",
    "rebuilt",
    "schema_of",
    "slots_of",
    "to_numpy",
    "trace_outputs",
    "variants",
]


class TracedOutput(NamedTuple):
    blank: torch.Tensor  # its type and shape, on the meta device
    weights: set[str]  # those of the watched weights that it depends on


def trace_outputs(
    model: TorchModel, inputs: Mapping[str, torch.Tensor], watched_weights: set[str]
) -> dict[str, TracedOutput]:
    """What `model(**inputs)` returns, by name. It is traced and not run, so no weight is read."""
    signature = Signature(model, (), inputs)
    with diagnostics.muted():
        trace = capture(model, signature, Axes(signature.inputs, {}), DEFAULT_OPSET, {})

    def output(ref: Ref) -> TracedOutput:
        calls = Schedule(trace.record).everything([ref]) if watched_weights else ()
        read = {x.name for call in calls for x in flatten(call.operands) if type(x) is Ref}
        sizes = [size if isinstance(size, int) else 0 for size in ref.meta.dims]
        blank = torch.empty(sizes, dtype=ref.meta.dtype, device="meta")
        return TracedOutput(blank, watched_weights & read)

    return dict(zip(trace.output_names, map(output, trace.outputs)))
