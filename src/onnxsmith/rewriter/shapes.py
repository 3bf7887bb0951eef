"""Questions about shapes. Each answers yes only if that is certain."""

from __future__ import annotations

from onnxsmith.ir import Dim, Shape, Value, dims


def has_rank(value: Value | None, rank: int) -> bool:
    return value is not None and value.rank == rank


def get_dim(value: Value | None, axis: int) -> Dim | None:
    """The size along `axis`, which may be negative. None if it is unknown or out of range."""
    shape = None if value is None else value.shape
    return shape[axis] if shape is not None and -len(shape) <= axis < len(shape) else None


def same_dim(a: Dim | None, b: Dim | None) -> bool:
    """Whether two sizes are equal on every run. Unknown never equals unknown."""
    return dims.equal(a, b) is True


def same_shape(a: Value | Shape | None, b: Value | Shape | None) -> bool:
    """Whether two values or shapes have equal sizes on every run."""
    x, y = (item.shape if isinstance(item, Value) else item for item in (a, b))
    return x is not None and y is not None and len(x) == len(y) and all(map(same_dim, x, y))
