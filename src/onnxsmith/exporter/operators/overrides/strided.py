"""`as_strided` and `storage_offset`, which see past a tensor to the memory that it lies in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxsmith.exporter.nesting import flatten, walk
from onnxsmith.exporter.operators.aten.slicing import reach
from onnxsmith.exporter.operators.registry import aten, decomposes
from onnxsmith.exporter.operators.tracing import Tracing, current_tracer, overrides
from onnxsmith.exporter.proxies.numbers import Number, Size, from_torch, to_torch
from onnxsmith.exporter.proxies.tensors import Traced, owner
from onnxsmith.exporter.torch_internals import Tensor, torch
from onnxsmith.exporter.trace.entries import Ref
from onnxsmith.ir import Dim, dims


def _memory_order(x: Traced) -> list[int] | None:
    """The axes from slowest to fastest, if the elements fill a stretch of memory."""
    sizes, strides = x.ref.meta.dims, x.ref.meta.strides
    order = [axis for axis, size in enumerate(sizes) if size == 1 or 0 in sizes]
    step: Dim = 1
    while left := [axis for axis in range(x.ndim) if axis not in order]:
        if (axis := next((axis for axis in left if strides[axis] == step), None)) is None:
            return None
        order.insert(0, axis)
        step *= sizes[axis]
    return order


def _memory(x: Traced) -> Tensor:
    if (order := _memory_order(x)) is None:
        raise _unknown_layout()
    return x.permute(order).view(x.numel())


def _unknown_layout() -> BaseException:
    message = "as_strided is given a tensor whose layout in memory cannot be told"
    return current_tracer().error("unsupported-operator", message, "call .contiguous() first")


def _same_view(x: Traced, root: Tensor) -> Tensor:
    """The view of `root` that the steps from the root of `x` to `x` give."""

    def thawed(item: object) -> object:
        if type(item) is Ref:
            return current_tracer().memory.wrap(item)
        return root if item is ... else to_torch(item)

    for step in x.steps:
        root = flatten(step.operator(*walk(thawed, step.args), **step.kwargs))[step.position]
    return root


@overrides(torch.Tensor.storage_offset)
def _storage_offset(tracer: Tracing, function: object, tensor: Tensor) -> Number:
    if (x := tracer.memory.stand_in(tensor)).root is None or 0 in x.ref.meta.dims:
        return 0
    with tracer.tracing():
        places = torch.empty_like(owner(x), dtype=torch.int64)
        _memory(tracer.memory.stand_in(places)).copy_(torch.arange(places.numel()))
        return _same_view(x, places).reshape(-1)[:1].sum().item()


@decomposes(aten.as_strided)
def as_strided(
    tensor: Tensor, sizes: Sequence[Size], strides: Sequence[Size], offset: Size | None = None
) -> Tensor:
    """The same view of the memory as a vector, which is the one case that has a lowering."""
    tracer = current_tracer()
    if tracer.decomposing.count(aten.as_strided.default) > 1:
        return NotImplemented
    x = tracer.memory.stand_in(tensor)
    own_sizes, is_dense = x.ref.meta.dims, _memory_order(x) is not None
    if not is_dense and not all(isinstance(size, int) for size in own_sizes):
        raise _unknown_layout()  # the strides that the model was told are right only in their order
    needed = reach(*walk(from_torch, (sizes, strides)))
    if offset is None and is_dense and not dims.less_equal(dims.product(own_sizes) + 1, needed):
        return _memory(x).as_strided(sizes, strides)
    start = x.storage_offset() if offset is None else offset
    return _memory(owner(x))[start:].as_strided(sizes, strides)


@decomposes(aten.as_strided_copy)
def as_strided_copy(x: Tensor, *layout: Any) -> Tensor:
    return x.as_strided(*layout).clone()


@decomposes(aten.as_strided_scatter)
def as_strided_scatter(tensor: Tensor, source: Tensor, *layout: Any) -> Tensor:
    x = current_tracer().memory.stand_in(tensor)
    copy = _same_view(x, owner(x).clone())
    copy.as_strided(*layout).copy_(source)
    return copy
