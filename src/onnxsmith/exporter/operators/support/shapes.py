"""The sizes of a value, and giving it others."""

from __future__ import annotations

from collections.abc import Sequence

from onnxsmith.exporter.operators.registry import Scalar, Unsupported
from onnxsmith.exporter.operators.support.dtypes import cast
from onnxsmith.ir import DataType, Dim, Value, dims
from onnxsmith.ops import current_builder, op
from onnxsmith.ops.inference.facts import unify


def shape(x: Value) -> tuple[Dim, ...]:
    """The sizes of `x`. Arithmetic works on them, and operators take them as inputs."""
    if x.shape is None or None in x.shape:
        raise Unsupported("the shape of an intermediate value is unknown")
    return x.shape  # type: ignore[return-value]


def rank(x: Value) -> int:
    return len(shape(x))


def numel(x: Value) -> Dim:
    return dims.product(shape(x))


def axis_of(x: Value, dim: int) -> int:
    """A torch `dim` counted from the front. Torch lets a scalar have dim 0 or -1."""
    return dim % max(rank(x), 1)


def full(sizes: Sequence[Dim], fill: Scalar, dtype: DataType | None) -> Value:
    return expand(cast(fill, dtype), sizes)


def expand(x: Value, sizes: Sequence[Dim]) -> Value:
    return x if x.shape == tuple(sizes) else op.Expand(x, list(sizes))


def reshape(x: Value, sizes: Sequence[Dim]) -> Value:
    """`x` with exactly these sizes, none of them -1, in the form that needs the fewest nodes."""
    old, new = shape(x), tuple(sizes)
    if old == new:
        return x
    # Reshape reads 0 as "as before" and -1 as "what is left", which it cannot find beside a 0.
    kept = [not isinstance(d, int) and old[i : i + 1] == (d,) for i, d in enumerate(new)]
    unknown = [d for d in new if not isinstance(d, int)]
    if 0 not in new and sum(kept) == len(unknown):
        result = op.Reshape(x, [0 if keep else d for d, keep in zip(new, kept)])
    elif 0 not in new and len(unknown) == 1:
        result = op.Reshape(x, [d if isinstance(d, int) else -1 for d in new])
    elif current_builder().opset_version < 14 and 0 not in new:
        result = op.Reshape(x, list(new))
    else:
        result = op.Reshape(x, list(new), allowzero=1)
    unify(dims.product(old), dims.product(new))
    result.shape = new
    return result
