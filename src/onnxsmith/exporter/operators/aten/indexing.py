"""Reading and writing through index tensors and masks: `x[i, :, mask]`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from onnxsmith.exporter.operators.registry import Scalar, aten, decomposes, lowers
from onnxsmith.exporter.operators.support.axes import (
    at_least_1d,
    concatenated,
    flat,
    flatten,
    moved,
    narrowed,
    positions,
    replaced,
    unsqueezed,
)
from onnxsmith.exporter.operators.support.broadcasting import (
    broadcast_shape,
    broadcast_tensors,
    broadcast_to,
)
from onnxsmith.exporter.operators.support.constants import element
from onnxsmith.exporter.operators.support.dtypes import cast, dtype_of
from onnxsmith.exporter.operators.support.padding import pad_constant
from onnxsmith.exporter.operators.support.shapes import axis_of, rank, reshape, shape
from onnxsmith.exporter.operators.tracing import current_tracer
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.exporter.trace.entries import OpCall, Ref
from onnxsmith.ir import DataType, Dim, Value, dims
from onnxsmith.ops import op

INT64 = DataType.INT64


class Selection(NamedTuple):
    """Integer indices for some axes."""

    axes: list[int]
    indices: list[Value]

    @classmethod
    def of(cls, given: Sequence[Value | None]) -> Selection:
        found, axis = cls([], []), 0
        for item in given:
            if item is not None and is_mask(item):
                places = op.NonZero(item)
                indices = [op.Gather(places, row) for row in range(rank(item))]
            else:
                indices = [] if item is None else [cast(item, INT64)]
            found.axes.extend(range(axis, axis + len(indices)))
            found.indices.extend(indices)
            axis += 1 if item is None else len(indices)
        return found

    @property
    def place(self) -> int:
        """Where the indices' own axes go in the result: first, unless the indexed ones adjoin."""
        return self.axes[0] if self.axes[-1] - self.axes[0] < len(self.axes) else 0

    def leading(self, x: Value) -> Value:
        return moved(x, self.axes, range(len(self.axes)))

    def coordinates(self) -> Value:
        return concatenated([unsqueezed(i, [-1]) for i in broadcast_tensors(self.indices)], -1)


def is_mask(index: Value) -> bool:
    return index.dtype in (DataType.BOOL, DataType.UINT8)


def only_mask(indices: Sequence[Value | None]) -> tuple[int, Value] | None:
    """The first axis and the mask, if the indices hold just a mask."""
    (axis, first), *others = [(i, x) for i, x in enumerate(indices) if x is not None]
    return (axis, cast(first, DataType.BOOL)) if not others and is_mask(first) else None


def true_positions(mask: Value) -> Value:
    """Where the flattened mask is set."""
    return op.Squeeze(op.NonZero(flat(mask)), [0])


@decomposes(aten.index.Tensor)
def count_masks_first(
    x: torch.Tensor, indices: Sequence[torch.Tensor | None], *rest: torch.Tensor | bool
) -> torch.Tensor:
    """A mask beside other indices broadcasts by its count, which the tracer must see as a size."""
    masks = [i is not None and i.dtype in (torch.bool, torch.uint8) for i in indices]
    if not any(masks) or sum(i is not None for i in indices) == 1:
        return NotImplemented
    parts = [aten.nonzero_numpy(i) if mask else [i] for i, mask in zip(indices, masks)]
    return (aten.index_put if rest else aten.index)(x, [i for part in parts for i in part], *rest)


@decomposes(aten.index_put)
def put_at_masks(
    x: torch.Tensor,
    indices: Sequence[torch.Tensor | None],
    source: torch.Tensor,
    accumulate: bool = False,
) -> torch.Tensor:
    """`x[mask] = y[mask]` is `where(mask, y, x)`, in which no size depends on data."""
    memory, mask = current_tracer().memory, indices[0]
    if not accumulate and len(indices) == 1 and mask is not None and mask.dtype == torch.bool:
        match memory.read(source).producer:
            case OpCall(operator=aten.index.Tensor, args=(Ref() as y, [taken])) if (
                taken is memory.read(mask)
                and (y.meta.dtype, y.meta.dims) == (x.dtype, memory.read(x).meta.dims)
            ):
                spread = mask[(..., *[None] * (x.ndim - mask.ndim))]
                return x.clone().copy_(torch.where(spread, memory.wrap(y), x))
    return count_masks_first(x, indices, source, accumulate)


@lowers(aten.index.Tensor, aten._unsafe_index)
def index(x: Value, indices: Sequence[Value | None]) -> Value:
    if found := only_mask(indices):
        axis, mask = found
        rows = flatten(x, axis, axis + rank(mask) - 1)
        return op.Gather(rows, true_positions(mask), axis=axis)
    chosen = Selection.of(indices)
    if len(chosen.axes) == 1:
        return op.Gather(x, chosen.indices[0], axis=chosen.axes[0])
    count = len(broadcast_shape(chosen.indices))
    taken = op.GatherND(chosen.leading(x), chosen.coordinates())
    return moved(taken, range(count), range(chosen.place, chosen.place + count))


@lowers(aten.masked_select)
def masked_select(x: Value, mask: Value) -> Value:
    x, mask = broadcast_tensors([x, mask])
    return index(flat(x), [flat(mask)])


@lowers(aten.masked_fill)
def masked_fill(x: Value, mask: Value, number: Scalar) -> Value:
    return op.Where(cast(mask, DataType.BOOL), element(number, dtype_of(x)), x)


@decomposes(aten.fill_diagonal_)
def fill_diagonal(x: torch.Tensor, number: float, wrap: bool = False) -> torch.Tensor:
    rows, *others = (
        torch.arange(n).view(n, *[1] * (x.ndim - 1 - i)) for i, n in enumerate(x.shape)
    )
    rows = rows % (x.shape[1] + 1) if wrap else rows
    return x.masked_fill_(functools.reduce(torch.logical_and, [rows == i for i in others]), number)


@lowers(aten.index_select)
def index_select(x: Value, dim: int, indices: Value) -> Value:
    if rank(x) == 0:
        return x
    return op.Gather(x, at_least_1d(indices), axis=axis_of(x, dim))


@lowers(aten.gather)
def gather(x: Value, dim: int, indices: Value, *, sparse_grad: bool = False) -> Value:
    if 0 in shape(indices):  # then torch takes any rank
        return reshape(narrowed(flat(x), 0, 0, 0), shape(indices))
    taken = op.GatherElements(at_least_1d(x), at_least_1d(indices), axis=axis_of(x, dim))
    return reshape(taken, shape(indices))


@lowers(aten.take_along_dim)
def take_along_dim(x: Value, indices: Value, dim: int | None) -> Value:
    if dim is None or rank(x) == 0:
        taken = op.Gather(flat(x), flat(indices))
        return taken if dim is None else reshape(taken, ())
    axis = axis_of(x, dim)
    sizes: list[Dim] = [dims.broadcast(*pair) for pair in zip(shape(x), shape(indices))]
    x, indices = (broadcast_to(v, replaced(sizes, axis, shape(v)[axis])) for v in (x, indices))
    return gather(x, axis, indices % dims.maximum(shape(x)[axis], 1))  # torch wraps them round


@lowers(aten.take)
def take(x: Value, indices: Value) -> Value:
    return op.Gather(flat(x), indices)


@lowers(aten.embedding)
def embedding(weight: Value, indices: Value, *gradient_options: Dim) -> Value:
    return op.Gather(weight, indices)


@lowers(aten.nonzero, aten.argwhere)
def nonzero(x: Value) -> Value:
    places = moved(op.NonZero(at_least_1d(x)), [0], [1])
    return narrowed(places, 1, 0, rank(x))


@lowers(aten.combinations)
def combinations(x: Value, count: int, with_replacement: bool) -> Value:
    if count <= 1:
        return unsqueezed(x, [1]) if count else narrowed(x, 0, 0, 0)
    grids = [positions(shape(x)[0], after) for after in reversed(range(count))]
    rising = [a <= b if with_replacement else a < b for a, b in itertools.pairwise(grids)]
    return op.Gather(x, nonzero(functools.reduce(op.And, rising)))


@lowers(aten.nonzero_static)
def nonzero_static(x: Value, *, size: Dim, fill_value: int) -> Value:
    return narrowed(pad_constant(nonzero(x), [0, 0, 0, size], fill_value), 0, 0, size)


@lowers(aten.nonzero_numpy, aten.where.default)
def nonzero_per_axis(x: Value) -> list[Value]:
    return Selection.of([cast(at_least_1d(x), DataType.BOOL)]).indices
