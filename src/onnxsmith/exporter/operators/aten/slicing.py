"""Operators that take regular parts of a tensor, or put such parts back."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from onnxsmith.exporter.operators.registry import aten, decomposes, lowers, require_at_least
from onnxsmith.exporter.operators.support.axes import (
    at_least_1d,
    concatenated,
    flat,
    from_front,
    moved,
    narrowed,
    positions,
    unsqueezed,
    with_shape,
)
from onnxsmith.exporter.operators.support.shapes import axis_of, numel, rank, reshape, shape
from onnxsmith.exporter.torch_internals import insist, torch
from onnxsmith.ir import Dim, Value, dims
from onnxsmith.ops import op


@lowers(aten.slice.Tensor, aten.slice_copy)
def slice_axis(x: Value, dim: int, start: Dim | None, end: Dim | None, step: Dim) -> Value:
    axis = axis_of(x, dim)
    start = 0 if start is None else start
    if end is None or dims.less_equal(shape(x)[axis], end):
        end = dims.INT64_MAX
    if (start, end, step) == (0, dims.INT64_MAX, 1):
        return x
    return op.Slice(x, [start], [end], [axis], None if step == 1 else [step])


@lowers(aten.select.int, aten.select_copy)
def select(x: Value, dim: int, index: Dim) -> Value:
    return op.Gather(x, index, axis=axis_of(x, dim))


@lowers(aten.narrow.default, aten.narrow_copy)
def narrow(x: Value, dim: int, start: Dim, length: Dim) -> Value:
    axis = axis_of(x, dim)
    start = from_front(start, shape(x)[axis])
    require_at_least(shape(x)[axis], start + length, "narrow stays inside the axis")
    return narrowed(x, axis, start, length)


@lowers(aten.split_with_sizes, aten.split_with_sizes_copy, aten.unsafe_split_with_sizes)
@lowers(aten.split.sizes)
def split_with_sizes(x: Value, sizes: Sequence[Dim], dim: int) -> Sequence[Value]:
    if len(sizes) <= 1:
        return [x] * len(sizes)
    return op.Split(x, list(sizes), axis=axis_of(x, dim))


@decomposes(aten.split.Tensor, aten.unsafe_split.Tensor)
def split(x: torch.Tensor, step: int | torch.SymInt, dim: int = 0) -> Sequence[torch.Tensor]:
    """With a dynamic `step` the tracer branches on the number of parts. Else that must be fixed."""
    size, count = x.shape[dim], 1
    insist((step > 0) | (size == 0), "split_size can only be 0 on an empty axis")
    if isinstance(step, int):
        count = max(int((size + step - 1) // max(step, 1)), 1)
    while count * step < size:
        count += 1
    return _split_into(x, dim, step, count)


@decomposes(aten.chunk, aten.unsafe_chunk)
def chunk(x: torch.Tensor, count: int, dim: int = 0) -> Sequence[torch.Tensor]:
    """A short axis gives fewer parts than were asked for, which is a branch if it is dynamic."""
    insist(count > 0, "chunk expects `chunks` to be greater than 0")
    size = x.shape[dim]
    step = (size + count - 1) // count
    while count > 1 and (size > 0) & ((count - 1) * step >= size):
        count -= 1
    return _split_into(x, dim, step, count)


def _split_into(
    x: torch.Tensor, dim: int, step: int | torch.SymInt, count: int
) -> Sequence[torch.Tensor]:
    return x.split_with_sizes([*[step] * (count - 1), x.shape[dim] - step * (count - 1)], dim)


@lowers(aten.unbind.int, aten.unbind_copy)
def unbind(x: Value, dim: int) -> list[Value]:
    return [select(x, dim, index) for index in range(dims.static(shape(x)[dim]))]


@lowers(aten.tensor_split.sections)
def split_evenly(x: Value, sections: Dim, dim: int) -> Sequence[Value]:
    size, count = shape(x)[dim], dims.static(sections)
    return split_with_sizes(x, [dims.ceildiv(size - i, count) for i in range(count)], dim)


@lowers(aten.tensor_split.indices)
def split_at(x: Value, indices: Sequence[Dim], dim: int) -> list[Value]:
    return [slice_axis(x, dim, *ends, 1) for ends in zip([None, *indices], [*indices, None])]


@decomposes(aten.tensor_split.tensor_indices_or_sections)
def split_at_tensor(x: torch.Tensor, indices: torch.Tensor, dim: int = 0) -> Sequence[torch.Tensor]:
    return aten.tensor_split(x, indices.tolist(), dim) if indices.ndim else NotImplemented


@lowers(aten.diagonal.default, aten.diagonal_copy)
def diagonal(x: Value, offset: int, dim1: int, dim2: int) -> Value:
    matrices = moved(x, [dim1, dim2], [-2, -1])
    *batch, rows, columns = shape(matrices)
    row, column = max(-offset, 0), max(offset, 0)
    length = dims.maximum(dims.minimum(rows - row, columns - column), 0)
    elements = reshape(matrices, [*batch, rows * columns])
    return narrowed(elements, len(batch), row * columns + column, length, columns + 1)


@lowers(aten.unfold, aten.unfold_copy)
def unfold(x: Value, dim: int, size: Dim, step: Dim) -> Value:
    if rank(x) == 0:
        return narrowed(at_least_1d(x), 0, 0, size)
    axis = axis_of(x, dim)
    require_at_least(shape(x)[axis], size, "the axis holds one window of unfold")
    starts = positions((shape(x)[axis] - size) // step + 1, 1) * step
    return moved(op.Gather(x, starts + positions(size), axis=axis), [axis + 1], [-1])


def reach(sizes: Sequence[Dim], strides: Sequence[Dim]) -> Dim:
    """How many elements of memory lie under a view."""
    return 0 if 0 in sizes else 1 + sum((n - 1) * stride for n, stride in zip(sizes, strides))


@lowers(aten.as_strided)
def as_strided(memory: Value, sizes: Sequence[Dim], strides: Sequence[Dim], offset: None) -> Value:
    """The tracer has made the tensor a vector that starts at the offset."""
    steps = [positions(n, len(sizes) - 1 - i) * strides[i] for i, n in enumerate(sizes)]
    return op.Gather(memory, functools.reduce(op.Add, steps) if steps else 0)


@lowers(aten.tril)
def tril(x: Value, offset: Dim) -> Value:
    return op.Trilu(x, None if offset == 0 else offset, upper=0)


@lowers(aten.triu)
def triu(x: Value, offset: Dim) -> Value:
    return op.Trilu(x, None if offset == 0 else offset)


@lowers(aten.slice_scatter, promote="result")
def slice_scatter(
    x: Value, source: Value, dim: int, start: Dim | None, end: Dim | None, step: Dim
) -> Value:
    axis = axis_of(x, dim)
    size, length = shape(x)[axis], shape(source)[axis]
    if length == size:
        return source
    first = dims.minimum(dims.maximum(from_front(0 if start is None else start, size), 0), size)
    if step == 1:
        return _spliced(x, source, axis, first)
    rows = positions(length, 1) * step + first
    return moved(op.ScatterND(moved(x, [axis], [0]), rows, moved(source, [axis], [0])), [0], [axis])


@lowers(aten.select_scatter, promote="result")
def select_scatter(x: Value, source: Value, dim: int, index: Dim) -> Value:
    axis = axis_of(x, dim)
    return _spliced(x, unsqueezed(source, [axis]), axis, from_front(index, shape(x)[axis]))


def _spliced(x: Value, part: Value, axis: int, start: Dim) -> Value:
    """`x` with `part` written over it from `start` on."""
    end = start + shape(part)[axis]
    before = [] if start == 0 else [narrowed(x, axis, 0, start)]
    after = [] if end == shape(x)[axis] else [narrowed(x, axis, end, shape(x)[axis] - end)]
    whole = concatenated([*before, part, *after], axis)
    return whole if whole is part else with_shape(whole, shape(x))


@lowers(aten.diagonal_scatter, promote="result")
def diagonal_scatter(x: Value, source: Value, offset: int, dim1: int, dim2: int) -> Value:
    places = diagonal(reshape(positions(numel(x)), shape(x)), offset, dim1, dim2)
    return reshape(op.ScatterElements(flat(x), flat(places), flat(source)), shape(x))
