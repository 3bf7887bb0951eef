"""`torch.autograd.grad` in forward, as when forces are taken from an energy.

The model is traced again with autograd on, so torch's own derivative formulas make the calls that
are recorded. Autograd sees one run, and so knows nothing of what the tracer joins or loops over.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxsmith.exporter.nesting import flatten
from onnxsmith.exporter.operators.tracing import Tracing, overrides
from onnxsmith.exporter.torch_internals import Tensor, torch
from onnxsmith.exporter.trace.entries import Guard, OpCall, Ref


@overrides(torch.autograd.grad)
def _gradient(
    tracer: Tracing,
    function: Callable[..., object],
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    *args: object,
    **options: object,
) -> object:
    tracer.require_autograd()
    ends, starts = (
        [
            tracer.memory.read(torch.func.debug_unwrap(x))
            for x in flatten(side)
            if isinstance(x, Tensor)
        ]
        for side in (outputs, inputs)
    )
    if tracer.memory.lost_gradient or not _is_straight(starts, ends):
        tracer.join_later()
        raise tracer.error(
            "unsupported-operator",
            "a gradient is taken through a loop, torch.cond or an ONNX node",
            "write the derivative out with torch operators",
        )
    return function(outputs, inputs, *args, **options)


@overrides(torch.Tensor.backward, torch.autograd.backward)
def _backward(
    tracer: Tracing, function: Callable[..., object], *args: object, **options: object
) -> None:
    message = "forward calls backward, which writes to the .grad of the model's weights"
    raise tracer.error("unsupported-operator", message, "use torch.autograd.grad")


def _is_straight(starts: Sequence[Ref], ends: Sequence[Ref]) -> bool:
    """Whether only plain calls lead to `ends`, since the first of `starts` was made."""
    first = min((ref.producer.serial if ref.producer else -1 for ref in starts), default=-1)
    pending, seen = list(ends), set(starts)
    while pending:
        if (ref := pending.pop()) in seen or (entry := ref.producer) is None:
            continue
        seen.add(ref)
        if entry.serial < first or not (
            ref.meta.dtype.is_floating_point or ref.meta.dtype.is_complex
        ):
            continue
        if not isinstance(entry, OpCall | Guard):
            return False
        pending += [item for item in flatten(entry.operands) if type(item) is Ref]
    return True
