"""NumPy's indexing and item assignment, in ONNX operators."""

from __future__ import annotations

import functools
from types import EllipsisType
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from onnxsmith import ir
from onnxsmith.diagnostics import BuildError
from onnxsmith.ir import DataType, Dim, Shape, SymbolicDim
from onnxsmith.ir.backend import Operand
from onnxsmith.ir.dims import INT64_MAX
from onnxsmith.ir.tensors import Array
from onnxsmith.ops.literals import own_type
from onnxsmith.ops.opsets import op

_INT64_MIN = -INT64_MAX - 1

Position: TypeAlias = Dim | Operand
Index: TypeAlias = Position | slice | EllipsisType | None  # one item of a key


class Indexable(Protocol):
    """A tensor of any back end."""

    @property
    def dtype(self) -> DataType | None: ...

    @property
    def shape(self) -> Shape | None: ...


class _Pick(NamedTuple):
    """An index that selects by position. An axis after `...` is negative if the rank is unknown."""

    axis: int
    item: Index
    place: int  # in the key, where neighbours differ by one


def getitem(x: Indexable, key: object) -> Indexable:
    """`x[key]`, for ints, dims, slices, `...`, None, and integer or boolean tensors."""
    if isinstance(getattr(x, "type", None), ir.SequenceType):
        return op.SequenceAt(x, key)
    items = [_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    if len(items) == 1 and _is_mask(items[0]) and _rank(items[0]) != 0:
        return op.GatherND(x, op.Transpose(op.NonZero(items[0]), perm=[1, 0]))
    placed = _placed([part for item in items for part in _unmasked(item)], _rank(x))
    if new_axes := [axis for axis, item, _ in placed if item is None]:
        x = op.Unsqueeze(x, new_axes)
    x = _sliced(x, [(axis, item) for axis, item, _ in placed if isinstance(item, slice)])
    picks = [p for p in placed if p.item is not None and not isinstance(p.item, slice)]
    for pick in picks:
        size = x.shape[pick.axis] if x.shape else None
        if type(pick.item) is int and type(size) is int and not -size <= pick.item < size:
            raise _bad(f"the index {pick.item} is out of range for an axis of size {size}")
    arrays = sum(_rank(pick.item) != 0 for pick in picks)
    adjacent = not picks or picks[-1].place - picks[0].place < len(picks)
    if arrays > 1 or (arrays and not adjacent):
        return _gathered_together(x, picks, adjacent)
    # In this order, no Gather moves an axis that a later one names.
    for pick in sorted(picks, key=lambda pick: (pick.axis < 0, -abs(pick.axis))):
        x = op.Gather(x, pick.item, axis=pick.axis)
    return x


def setitem(x: Indexable, key: object, update: object) -> Indexable:
    """A copy of `x` after `x[key] = update`."""
    if isinstance(update, Operand | np.ndarray | np.generic):
        own = own_type(update)
        if own is None or own != x.dtype:
            update = op.CastLike(update, x)
    else:
        update = op.CastLike(np.asarray(update), x) if x.dtype is None else _like(update, x.dtype)
    if isinstance(key, int | SymbolicDim | Operand) and _rank(key) == 0 and not _is_mask(key):
        row = op.Expand(update, op.Shape(x)[1:])
        return op.ScatterND(x, op.Reshape(_int64(key), [1]), row)
    # Indexing a tensor of positions tells where each element of the update goes.
    shape = op.Shape(x)
    chosen = getitem(op.Reshape(op.Range(0, op.Size(x), 1), shape), key)
    updates = op.Reshape(op.Expand(update, op.Shape(chosen)), [-1])
    flat = op.ScatterElements(op.Reshape(x, [-1]), op.Reshape(chosen, [-1]), updates)
    result = op.Reshape(flat, shape)
    if x.shape is not None and isinstance(result, ir.Value):
        result.shape = x.shape
    return result


def _like(data: object, dtype: DataType) -> Operand | Array:
    return (
        op.Cast(data, to=dtype) if isinstance(data, SymbolicDim) else np.array(data, dtype.numpy())
    )


def _item(item: object) -> Index:
    if isinstance(item, list | tuple | range):
        if any(isinstance(part, Operand | SymbolicDim) for part in item):
            return op.Identity(list(item))
        item = np.asarray(item, None if len(item) else np.int64)
    if isinstance(item, np.ndarray) and item.dtype.kind in "biu":
        return ir.constant(item, None if item.dtype.kind == "b" else DataType.INT64)
    if isinstance(item, np.integer):
        return int(item)
    if isinstance(item, Operand):
        dtype = getattr(item, "dtype", None)
        if dtype in (None, DataType.BOOL, DataType.INT32, DataType.INT64):
            return item
        if dtype.is_integer():
            return _int64(item)
    elif isinstance(item, SymbolicDim | slice | EllipsisType | None) or type(item) is int:
        return item
    raise _bad(f"{item!r:.60} is not an index")


def _unmasked(item: Index) -> list[Index]:
    """A mask stands for the coordinates of its true elements."""
    if not _is_mask(item):
        return [item]
    if not (rank := _rank(item)):
        raise _bad("a mask beside other indices needs a known rank of at least 1")
    coordinates = op.NonZero(item)
    return [op.Gather(coordinates, axis) for axis in range(rank)]


def _placed(items: list[Index], rank: int | None) -> list[_Pick]:
    """Each item with its axis, counted once the new axes are in."""
    dots = [place for place, item in enumerate(items) if item is ...]
    if len(dots) > 1:
        raise _bad("an index can hold only one `...`")
    new = sum(item is None for item in items)
    if rank is not None and (used := len(items) - len(dots) - new) > rank:
        raise _bad(f"{used} indices are too many for a tensor of rank {rank}")
    shift = (0 if rank is None else rank + new) - len(items)
    return [
        _Pick(place + shift if dots and place > dots[0] else place, item, place)
        for place, item in enumerate(items)
        if item is not ...
    ]


def _sliced(x: Indexable, slices: list[tuple[int, slice]]) -> Indexable:
    rows = [
        (*_bounds(x, axis, item), axis)
        for axis, item in slices
        if not all(bound is None for bound in (item.start, item.stop, item.step))
    ]
    if not rows:
        return x
    starts, stops, steps, axes = map(list, zip(*rows))
    unit = all(type(step) is int and step == 1 for step in steps)
    return op.Slice(x, starts, stops, axes, None if unit else steps)


def _bounds(x: Indexable, axis: int, item: slice) -> tuple[Position, Position, Position]:
    start = None if item.start is None else _int64(item.start)
    stop = None if item.stop is None else _int64(item.stop)
    step = 1 if item.step is None else _int64(item.step)
    if type(step) is int and step == 0:
        raise _bad("a slice's step cannot be zero")
    if isinstance(step, Operand):
        backward = step < 0
        first, last = op.Where(backward, -1, 0), op.Where(backward, _INT64_MIN, INT64_MAX)
    else:
        backward = step < 0
        first, last = (-1, _INT64_MIN) if backward else (0, INT64_MAX)
    stop = last if stop is None else stop
    if start is None or backward is False or (type(start) is int and start >= -1):
        return first if start is None else start, stop, step
    # Going backward from before the first element, NumPy takes nothing but ONNX takes that one.
    size = x.shape[axis] if x.shape else None
    if type(start) is int and type(size) is int and backward is True:
        return start, 0 if start < -size else stop, step
    outside = op.Less(op.Gather(op.Shape(x), axis) + start, 0)
    return start, op.Where(op.And(backward, outside), 0, stop), step


def _gathered_together(x: Indexable, picks: list[_Pick], adjacent: bool) -> Indexable:
    """Indices that broadcast. Their axes replace the picked ones if those touch, else go first."""
    axes = [pick.axis for pick in picks]
    rank = _rank(x)
    if axes != list(range(len(axes))):
        if rank is None:
            raise _bad("tensor indices on inner axes need a tensor of known rank")
        x = op.Transpose(x, perm=axes + [axis for axis in range(rank) if axis not in axes])
    indices = [_int64(pick.item) for pick in picks]
    shape = op.Shape(functools.reduce(op.Add, indices))
    columns = [op.Unsqueeze(op.Expand(index, shape), [-1]) for index in indices]
    result = op.GatherND(x, op.Concat(*columns, axis=-1))
    if not adjacent or axes[0] == 0:
        return result
    ranks = [_rank(index) for index in indices]
    if rank is None or None in ranks:
        raise _bad("tensor indices on inner axes need known ranks")
    count = max(filter(None, ranks))
    end = count + axes[0]
    order = [*range(count, end), *range(count), *range(end, count + rank - len(axes))]
    return op.Transpose(result, perm=order)


def _int64(index: object) -> Position:
    if isinstance(index, Operand):
        same = getattr(index, "dtype", None) == DataType.INT64
        return index if same else op.Cast(index, to=DataType.INT64)
    if isinstance(index, int | np.integer):
        return max(_INT64_MIN, min(int(index), INT64_MAX))
    if isinstance(index, SymbolicDim):
        return index
    if isinstance(index, np.ndarray) and index.dtype.kind in "iu":
        return ir.constant(index, DataType.INT64)
    if isinstance(index, float) and index.is_integer():
        return _int64(int(index))
    raise _bad(f"{index!r:.60} is not an index")


def _rank(x: object) -> int | None:
    return 0 if isinstance(x, int | SymbolicDim) else getattr(x, "rank", None)


def _is_mask(item: object) -> bool:
    return isinstance(item, Operand) and getattr(item, "dtype", None) == DataType.BOOL


def _bad(message: str) -> BuildError:
    return BuildError("bad-index", message)
