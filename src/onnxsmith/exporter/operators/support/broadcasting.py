"""Bringing values, or the batch axes of matrices, to one shape."""

from __future__ import annotations

from collections.abc import Sequence

from onnxsmith.exporter.operators.support.axes import unsqueezed, with_shape
from onnxsmith.exporter.operators.support.shapes import expand, rank, shape
from onnxsmith.ir import Dim, Value, dims
from onnxsmith.ops import op


def broadcast_shape(values: Sequence[Value]) -> list[Dim]:
    count = max(map(rank, values))
    padded = [(*[1] * (count - rank(x)), *shape(x)) for x in values]
    return [dims.broadcast(*sizes) for sizes in zip(*padded)]


def broadcast_to(x: Value, sizes: Sequence[Dim]) -> Value:
    old = (*[1] * (len(sizes) - rank(x)), *shape(x))
    new = tuple(before if size == -1 else size for before, size in zip(old, sizes))
    if old == new:
        return unsqueezed(x, range(len(new) - rank(x)))
    # A 1 keeps the axis as it is, so a dynamic size need not be computed.
    return with_shape(op.Expand(x, [1 if a == b else b for a, b in zip(old, new)]), new)


def broadcast_tensors(values: Sequence[Value]) -> list[Value]:
    sizes = broadcast_shape(values)
    return [broadcast_to(x, sizes) for x in values]


def batch_of(a: Value) -> tuple[Dim, ...]:
    return shape(a)[:-2]


def in_batch_with(a: Value, *others: Value) -> Value:
    """`a`, with its batch axes broadcast against those of other matrices."""
    count = max(map(rank, (a, *others))) - 2
    batches = [(*[1] * count, *batch_of(x))[rank(x) - 2 :] for x in (a, *others)]
    return expand(a, [*(dims.broadcast(*sizes) for sizes in zip(*batches)), *shape(a)[-2:]])
