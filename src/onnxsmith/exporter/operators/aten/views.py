"""Operators that give the same elements another shape or order of axes."""

from __future__ import annotations

from collections.abc import Sequence

from onnxsmith.exporter.operators.registry import Unsupported, aten, lowers
from onnxsmith.exporter.operators.support.axes import (
    flat,
    flatten,
    moved,
    permuted,
    replaced,
    unsqueezed,
)
from onnxsmith.exporter.operators.support.broadcasting import broadcast_tensors, broadcast_to
from onnxsmith.exporter.operators.support.shapes import axis_of, numel, rank, reshape, shape
from onnxsmith.ir import Dim, Value, dims
from onnxsmith.ops import op


@lowers(aten.clone, aten.contiguous, aten.alias, aten.alias_copy, aten.detach, aten.detach_copy)
def identity(x: Value) -> Value:
    return x


def _resolved(sizes: Sequence[Dim], total: Dim) -> list[Dim]:
    """`sizes` with a -1 replaced by what is left of `total` elements."""
    known = dims.product(size for size in sizes if size != -1)
    return [total // known if size == -1 else size for size in sizes]


@lowers(aten.view.default, aten.view_copy.default, aten.reshape, aten._unsafe_view)
@lowers(aten._reshape_copy, aten._reshape_alias)
def view(x: Value, sizes: Sequence[Dim], strides: Sequence[Dim] | None = None) -> Value:
    return reshape(x, _resolved(sizes, numel(x)))


@lowers(aten.view_as, aten.reshape_as)
def view_as(x: Value, other: Value) -> Value:
    return reshape(x, shape(other))


lowers(aten.ravel)(flat)


lowers(aten.flatten.using_ints)(flatten)


@lowers(aten.unflatten.int)
def unflatten(x: Value, dim: int, sizes: Sequence[Dim]) -> Value:
    axis = axis_of(x, dim)
    return reshape(x, replaced(shape(x), axis, *_resolved(sizes, shape(x)[axis])))


@lowers(aten.squeeze, aten.squeeze_copy)
def squeeze(x: Value, dim: int | Sequence[int] | None = None) -> Value:
    listed = [dim] if isinstance(dim, int) else dim
    asked = range(rank(x)) if listed is None else [axis_of(x, d) for d in listed]
    is_one = {axis: dims.equal(size, 1) for axis, size in enumerate(shape(x)) if axis in asked}
    if None in is_one.values():
        raise Unsupported("the rank of its result depends on whether a dynamic size is 1")
    axes = [axis for axis, dropped in is_one.items() if dropped]
    return op.Squeeze(x, axes) if axes else x


@lowers(aten.unsqueeze, aten.unsqueeze_copy)
def unsqueeze(x: Value, dim: int) -> Value:
    return unsqueezed(x, [dim % (rank(x) + 1)])


@lowers(aten.permute, aten.permute_copy)
def permute(x: Value, order: Sequence[int]) -> Value:
    return permuted(x, [axis_of(x, dim) for dim in order])


@lowers(aten.transpose.int, aten.transpose_copy, aten.swapaxes, aten.swapdims)
def transpose(x: Value, first: int, second: int) -> Value:
    return moved(x, [first, second], [second, first])


@lowers(aten.t, aten.t_copy, aten.numpy_T)
def reverse_axes(x: Value) -> Value:
    return permuted(x, reversed(range(rank(x))))


@lowers(aten.mT)
def transpose_matrices(x: Value) -> Value:
    return transpose(x, -2, -1)


@lowers(aten.movedim, aten.moveaxis)
def movedim(x: Value, source: int | Sequence[int], destination: int | Sequence[int]) -> Value:
    sources = [source] if isinstance(source, int) else source
    destinations = [destination] if isinstance(destination, int) else destination
    return moved(x, sources, destinations)


@lowers(aten.expand, aten.expand_copy, aten.broadcast_to)
def expand(x: Value, sizes: Sequence[Dim], *, implicit: bool = False) -> Value:
    return broadcast_to(x, sizes)


@lowers(aten.expand_as)
def expand_as(x: Value, other: Value) -> Value:
    return broadcast_to(x, shape(other))


lowers(aten.broadcast_tensors)(broadcast_tensors)


@lowers(aten.pixel_shuffle)
def pixel_shuffle(x: Value, factor: int) -> Value:
    *batch, channels, height, width = shape(x)
    images = reshape(x, [dims.product(batch), channels, height, width])
    shuffled = op.DepthToSpace(images, blocksize=factor, mode="CRD")
    return reshape(shuffled, [*batch, *shape(shuffled)[1:]])


@lowers(aten.pixel_unshuffle)
def pixel_unshuffle(x: Value, factor: int) -> Value:
    *batch, channels, height, width = shape(x)
    rows, columns = height // factor, width // factor
    blocks = reshape(x, [*batch, channels, rows, factor, columns, factor])
    return reshape(moved(blocks, [-4, -2], [-2, -1]), [*batch, channels * factor**2, rows, columns])


@lowers(aten.channel_shuffle, aten.native_channel_shuffle)
def channel_shuffle(x: Value, groups: Dim) -> Value:
    return reshape(transpose(unflatten(x, 1, [groups, -1]), 1, 2), shape(x))
