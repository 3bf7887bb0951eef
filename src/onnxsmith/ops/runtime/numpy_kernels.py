"""NumPy forms of common operators, for the arguments on which NumPy and ONNX Runtime agree.

Each takes the newest spelling. It returns None, or raises, to leave a case to the runtime.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from onnxsmith.ir import DataType, Tensor
from onnxsmith.ir.attributes import constant_attribute
from onnxsmith.ir.tensors import Array

Kernel: TypeAlias = Callable[..., Array | np.generic | list[Array] | None]

_WIDENS_TO_FLOAT = (DataType.FLOAT16, DataType.BFLOAT16)


def _uniform(
    function: Callable[..., Array], kinds: str, arity: int = 2
) -> Callable[..., Array | None]:
    """`function` of operands that have one type, of one of these NumPy kinds."""

    def kernel(*arrays: Array) -> Array | None:
        if any(x.dtype != arrays[0].dtype or not _is(x, kinds) for x in arrays):
            return None
        return function(*arrays) if arity == 1 else functools.reduce(function, arrays)

    return kernel


def _is(x: Array, kinds: str) -> bool:
    return x.dtype.kind in kinds and x.dtype.type.__module__ == "numpy"


def _divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _mod(a: Array, b: Array, fmod: int = 0) -> Array | None:
    # With fmod the runtime goes through doubles, which hold only 53 bits.
    return None if fmod else _uniform(np.mod, "iu")(a, b)


def _cast(x: Array, to: int, **_: object) -> Array | None:
    source, target = DataType.from_numpy(x.dtype), DataType(to)
    if source == target:
        return x
    if source in _WIDENS_TO_FLOAT or target in _WIDENS_TO_FLOAT:
        return x.astype(target.numpy()) if DataType.FLOAT in (source, target) else None
    if not _is(x, "biuf") or not _is(np.empty(0, target.numpy()), "biuf"):
        return None
    if x.dtype.kind == "f" and target.is_integer() and x.size:
        limits = np.iinfo(target.numpy())
        if not limits.min <= x.min().item() <= x.max().item() <= limits.max:
            return None
    return x.astype(target.numpy())


def _reshape(x: Array, shape: Array, allowzero: int = 0) -> Array | None:
    sizes = [x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(shape.tolist())]
    return x.reshape(sizes) if min(sizes, default=0) >= -1 else None


def _squeeze(x: Array, axes: Array | None = None) -> Array | None:
    if axes is None:
        return x.squeeze()
    return x.squeeze(tuple(axes.tolist())) if axes.size else None


def _slice(
    x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> Array | None:
    index = [slice(None)] * x.ndim
    listed = range(len(starts)) if axes is None else axes.tolist()
    strides = [1] * len(starts) if steps is None else steps.tolist()
    for axis, start, end, step in zip(listed, starts.tolist(), ends.tolist(), strides, strict=True):
        if index[axis] != slice(None) or (step < 0 and end >= 2**31 - 1):
            return None
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


def _split(x: Array, split: Array, axis: int = 0) -> list[Array] | None:
    if split.sum() != x.shape[axis] or split.min() < 0:
        return None
    return np.split(x, np.cumsum(split)[:-1], axis)


def _range(start: Array, limit: Array, delta: Array) -> Array | None:
    bounds = [x.item() for x in (start, limit, delta)]
    exact = start.dtype.kind == "i" and max(map(abs, bounds)) < 2**52
    return np.arange(*bounds, dtype=start.dtype) if exact else None


def _fill(shape: Array, value: Tensor | None = None) -> Array:
    fill = np.float32(0) if value is None else value.numpy().reshape(())
    return np.broadcast_to(fill, shape.tolist())


def _where(condition: Array, a: Array, b: Array) -> Array | None:
    if a.dtype != b.dtype or condition.dtype != bool:
        return None
    if a.dtype.kind == "f" and np.signbit(a[a == 0]).any():  # the runtime drops that sign
        return None
    return np.where(condition, a, b)


def _reduction(function: Callable[..., Array]) -> Kernel:
    def kernel(
        x: Array, axes: Array | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Array | None:
        if x.dtype.kind != "i" or noop_with_empty_axes or not x.size:
            return None
        listed = None if axes is None else tuple(axes.tolist()) or None
        result = function(x.astype(np.float64), axis=listed, keepdims=bool(keepdims))
        limit = min(2**52, np.iinfo(x.dtype).max) / x.size
        fits = np.abs(result).max() < limit and -limit < x.min() <= x.max() < limit
        return result.astype(x.dtype) if fits else None

    return kernel


def _flatten(x: Array, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _tile(x: Array, repeats: Array) -> Array | None:
    return np.tile(x, repeats.tolist()) if len(repeats) == x.ndim else None


def _trilu(x: Array, k: Array | None = None, upper: int = 1) -> Array | None:
    return (np.triu if upper else np.tril)(x, 0 if k is None else k.item()) if x.ndim > 1 else None


KERNELS: dict[str, Kernel] = {
    "Constant": lambda **attributes: np.asarray(constant_attribute(attributes)),
    "Identity": lambda x: x,
    "Shape": lambda x, start=None, end=None: np.array(x.shape[start:end], np.int64),
    "Size": lambda x: np.int64(x.size),
    "Cast": _cast,
    "CastLike": lambda x, like, **_: _cast(x, DataType.from_numpy(like.dtype)),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes.reshape(-1).tolist())),
    "Transpose": lambda x, perm=None: x.transpose(perm or None),
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, shape.tolist())),
    "Tile": _tile,
    "Trilu": _trilu,
    "Concat": lambda *arrays, axis: np.concatenate(arrays, axis, casting="no"),
    "Split": _split,
    "Slice": _slice,
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis) if x.ndim else None,
    "Range": _range,
    "ConstantOfShape": _fill,
    "Where": _where,
    "Add": _uniform(np.add, "iuf"),
    "Sub": _uniform(np.subtract, "iuf"),
    "Mul": _uniform(np.multiply, "iuf"),
    "Div": _uniform(_divide, "iuf"),
    "Mod": _mod,
    "Min": _uniform(np.minimum, "iu"),
    "Max": _uniform(np.maximum, "iu"),
    "Neg": _uniform(np.negative, "if", 1),
    "Abs": _uniform(np.abs, "iuf", 1),
    "Floor": _uniform(np.floor, "f", 1),
    "Ceil": _uniform(np.ceil, "f", 1),
    "Sqrt": _uniform(np.sqrt, "f", 1),
    "Equal": _uniform(np.equal, "biuf"),
    "Less": _uniform(np.less, "iuf"),
    "LessOrEqual": _uniform(np.less_equal, "iuf"),
    "Greater": _uniform(np.greater, "iuf"),
    "GreaterOrEqual": _uniform(np.greater_equal, "iuf"),
    "And": _uniform(np.logical_and, "b"),
    "Or": _uniform(np.logical_or, "b"),
    "Xor": _uniform(np.logical_xor, "b"),
    "Not": _uniform(np.logical_not, "b", 1),
    "ReduceSum": _reduction(np.sum),
    "ReduceProd": _reduction(np.prod),
    "ReduceMax": _reduction(np.max),
    "ReduceMin": _reduction(np.min),
}
