"""Calls whose number of results depends on a size. They give lists that a loop can run over."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxsmith.exporter.operators.tracing import Tracing, overrides
from onnxsmith.exporter.proxies.listener import current_listener
from onnxsmith.exporter.proxies.lists import is_dynamic
from onnxsmith.exporter.proxies.numbers import Size
from onnxsmith.exporter.torch_internals import Tensor, insist, torch, untraced

Parts = Callable[..., Sequence[Tensor]]

_FEW_CHUNKS = 4  # which the model is likelier to unpack than to loop over


def _lazily(
    tracer: Tracing,
    length: Size,
    item: Callable[[Size], object],
    unrolled: Callable[[], Sequence[object]],
) -> Sequence[object]:
    def plainly() -> Sequence[object]:
        with torch._C.DisableTorchFunction():
            return unrolled()

    return current_listener().lists.generated(length, item, plainly)


def _is_axis(tensor: Tensor, dim: object) -> bool:
    return type(dim) is int and -tensor.ndim <= dim < tensor.ndim


@overrides(torch.unbind, torch.Tensor.unbind)
def _unbind(tracer: Tracing, function: Parts, input: Tensor, dim: int = 0) -> Sequence[object]:
    if not _is_axis(input, dim) or isinstance(input.shape[dim], int):
        return function(input, dim)
    return _lazily(
        tracer, input.shape[dim], lambda row: input.select(dim, row), lambda: function(input, dim)
    )


@overrides(torch.split, torch.Tensor.split)
def _split(
    tracer: Tracing,
    function: Parts,
    tensor: Tensor,
    split_size_or_sections: Size | Sequence[Size],
    dim: int = 0,
) -> Sequence[object]:
    def unrolled() -> Sequence[Tensor]:
        return function(tensor, sizes if isinstance(sizes, int | torch.SymInt) else [*sizes], dim)

    sizes = split_size_or_sections
    if _is_axis(tensor, dim) and is_dynamic(sizes):
        with tracer.overriding():
            lengths = torch.tensor(sizes, dtype=torch.int64)
            starts = lengths.cumsum(0) - lengths
            total = tracer.number_in(lengths.sum())
        insist(total == tensor.shape[dim], "the sizes of split add up to that of the axis")
        return _lazily(
            tracer,
            lengths.shape[0],
            lambda i: torch.ops.aten.narrow.default(
                tensor, dim, starts[i].item(), lengths[i].item()
            ),
            unrolled,
        )
    if not (_is_axis(tensor, dim) and isinstance(sizes, int | torch.SymInt)):
        return function(tensor, sizes, dim)
    return _in_steps(tracer, tensor, dim, sizes, 1, unrolled)


@overrides(torch.chunk, torch.Tensor.chunk)
def _chunk(
    tracer: Tracing, function: Parts, input: Tensor, chunks: Size, dim: int = 0
) -> Sequence[object]:
    def unrolled() -> Sequence[Tensor]:
        return function(input, chunks, dim)

    is_few = isinstance(chunks, int) and chunks <= _FEW_CHUNKS
    if is_few or not _is_axis(input, dim) or not isinstance(chunks, int | torch.SymInt):
        return unrolled()
    insist(chunks > 0, "chunk expects `chunks` to be greater than 0")
    step = (input.shape[dim] + chunks - 1) // chunks
    return _in_steps(tracer, input, dim, step, chunks, unrolled)


def _in_steps(
    tracer: Tracing,
    tensor: Tensor,
    dim: int,
    step: Size,
    if_empty: Size,
    unrolled: Callable[[], Sequence[Tensor]],
) -> Sequence[object]:
    """Parts of size `step`, but for the last. An empty axis gives `if_empty` parts."""
    size = tensor.shape[dim]
    if isinstance(step, int) and (isinstance(size, int) or step <= 0):
        return unrolled()
    insist((step > 0) | (size == 0), "split_size can only be 0 on an empty axis")
    count = (size + step - 1) // torch.sym_max(step, 1)
    is_empty = 1 - torch.sym_min(size, 1)
    count = torch.sym_max(
        count, 1 if type(if_empty) is int and if_empty == 1 else is_empty * if_empty
    )

    def part(index: Size) -> Tensor:
        return torch.ops.aten.slice.Tensor(tensor, dim, index * step, (index + 1) * step)

    return _lazily(tracer, count, part, unrolled)


@overrides(torch.Tensor.tolist)
def _tolist(tracer: Tracing, function: Callable[..., object], tensor: Tensor) -> object:
    if (value := tracer.memory.value_of(tensor)) is not None:
        with untraced():
            return value.tolist()
    if not tensor.ndim:
        return tracer.hand_over(tensor.item())
    copy = tracer.memory.wrap(tracer.memory.read(tensor))  # later writes do not reach a list

    def row(index: Size) -> object:
        return _tolist(tracer, function, copy.select(0, index))

    length = tensor.shape[0]
    return current_listener().lists.generated(length, row, lambda: [*map(row, range(length))])
