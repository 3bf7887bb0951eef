"""The exact strides of a view. Those that a traced tensor reports are right only in their order."""

from __future__ import annotations

from onnxsmith.exporter.capture.aliasing import Ask, view_strides
from onnxsmith.exporter.capture.memory import Memory
from onnxsmith.exporter.capture.shape_env import ShapeEnv
from onnxsmith.exporter.capture.stand_ins import run_on_stand_ins
from onnxsmith.exporter.nesting import flatten
from onnxsmith.exporter.operators.registry import aten
from onnxsmith.exporter.proxies.tensors import SAME_ORDER, Step, Traced
from onnxsmith.exporter.trace.entries import Meta, Ref
from onnxsmith.exporter.trace.record import contiguous_strides
from onnxsmith.ir import Dim
from onnxsmith.sizes.scalars import is_zero

_EXPANDING = {aten.expand, aten.expand_as, aten.broadcast_to, aten.broadcast_tensors}


def exact_strides(tensor: Traced, memory: Memory, shape_env: ShapeEnv, ask: Ask) -> list[Dim]:
    """`ask` decides each question about sizes that the strides depend on."""
    metas = [ref.meta for ref in memory.views_leading_to(tensor)]
    strides = list(metas[0].strides)
    for step, source, result in zip(tensor.steps, metas, metas[1:]):
        if step.operator.overloadpacket in SAME_ORDER:
            found = view_strides(source.dims, strides, result.dims, ask)
            strides = list(contiguous_strides(result.dims)) if found is None else found
        elif step.operator.overloadpacket in _EXPANDING:
            strides = _expanded(source, strides, result, ask)
        else:
            strides = _after_step(step, source, strides, shape_env)
    return strides


def _expanded(source: Meta, strides: list[Dim], result: Meta, ask: Ask) -> list[Dim]:
    """A trial cannot tell which axes repeat, as their sizes may be 1 in it."""
    added = len(result.dims) - len(source.dims)
    kept = (
        stride if old == new or not ask(is_zero(old - 1)) else 0
        for old, stride, new in zip(source.dims, strides, result.dims[added:])
    )
    return [*[0] * added, *kept]


def _after_step(step: Step, source: Meta, strides: list[Dim], shape_env: ShapeEnv) -> list[Dim]:
    """A slice's or a transpose's strides are linear in its source's, so try one axis at a time."""
    parts = []
    for axis, stride in enumerate(strides):
        unit = tuple(int(other == axis) for other in range(len(strides)))
        probe = Ref(shape_env.record.meta(source.dtype, source.dims, unit))
        args = step.arguments_for(probe)
        view = flatten(run_on_stand_ins(shape_env, step.operator, args, step.kwargs).result)[
            step.position
        ]
        parts.append([stride * factor for factor in view.stride()])
    return [sum(column) for column in zip(*parts)]
