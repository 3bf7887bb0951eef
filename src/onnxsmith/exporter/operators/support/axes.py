"""Moving, cutting and numbering the axes of a value: what views and indexing are built from."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

from onnxsmith.exporter.operators.support.shapes import axis_of, numel, rank, reshape, shape
from onnxsmith.ir import Dim, Value, dims
from onnxsmith.ops import current_builder, op

Item = TypeVar("Item")


def with_shape(made: Value, sizes: Iterable[Dim]) -> Value:
    """A new node's output, with the sizes that inference cannot find or finds in a longer form."""
    made.shape = tuple(sizes)
    return made


def size_from(scalar: Value) -> Dim:
    """The size that an int64 scalar holds at run time."""
    current_builder().sizes.define(size := dims.symbol(), scalar)
    return size


def replaced(items: Sequence[Item], axis: int, *new: Item) -> tuple[Item, ...]:
    return (*items[:axis], *new, *items[axis + 1 :])


def from_front(index: Dim, size: Dim) -> Dim:
    """An index that may count from the end, counted from the front."""
    return index + size * dims.minimum(dims.maximum(-index, 0), 1)


def flat(x: Value) -> Value:
    return reshape(x, [numel(x)])


def at_least_1d(x: Value) -> Value:
    return x if rank(x) else reshape(x, [1])


def unsqueezed(x: Value, axes: Iterable[int]) -> Value:
    return op.Unsqueeze(x, added) if (added := list(axes)) else x


def permuted(x: Value, order: Iterable[int]) -> Value:
    perm = list(order)
    return x if perm == sorted(perm) else op.Transpose(x, perm=perm)


def moved(x: Value, sources: Iterable[int], targets: Iterable[int]) -> Value:
    """`x` with some axes in new places, and the others in their old order."""
    count = max(rank(x), 1)
    placed = {target % count: source % count for source, target in zip(sources, targets)}
    others = (axis for axis in range(count) if axis not in placed.values())
    return permuted(x, [placed[i] if i in placed else next(others) for i in range(count)])


def narrowed(x: Value, axis: int, start: Dim, length: Dim, step: Dim = 1) -> Value:
    """`length` elements of an axis, which is known to hold them."""
    if (start, length, step) == (0, shape(x)[axis], 1):
        return x
    taken = op.Slice(x, [start], [start + length * step], [axis], None if step == 1 else [step])
    return with_shape(taken, replaced(shape(x), axis, length))


def concatenated(parts: Sequence[Value], axis: int) -> Value:
    kept = [part for part in parts if shape(part)[axis] != 0] or parts[:1]
    return kept[0] if len(kept) == 1 else op.Concat(*kept, axis=axis)


def positions(length: Dim, axes_after: int = 0) -> Value:
    """0 to `length` - 1, laid out to broadcast along the axis that has so many after it."""
    return unsqueezed(with_shape(op.Range(0, length, 1), [length]), range(1, axes_after + 1))


def flatten(x: Value, start_dim: int, end_dim: int) -> Value:
    sizes, start, end = shape(x), axis_of(x, start_dim), axis_of(x, end_dim) + 1
    return reshape(x, [*sizes[:start], dims.product(sizes[start:end]), *sizes[end:]])


def transposed(x: Value) -> Value:
    """`x` with its last two axes swapped."""
    *batch, rows, columns = range(rank(x))
    return permuted(x, [*batch, columns, rows])
