"""Constant tensors. A weight is a reference to bytes, which move only when a file is written."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from onnxsmith.diagnostics import ModelFileError, format_value
from onnxsmith.ir.dtypes import DataType
from onnxsmith.ir.types import TensorType

Array = NDArray[Any]
CHUNK_BYTES = 4 << 20
_CACHED_BYTES = 1 << 20
_TILE_ROWS, _TILE_COLUMNS = 128, 384
_ELEMENTS = (str, bytes, Number, np.generic)


class Tensor(ABC):
    """An immutable array whose type and shape are known without reading it."""

    dtype: DataType
    shape: tuple[int, ...]
    # False for a meta-device weight, or one whose external data is missing.
    available = True

    @abstractmethod
    def numpy(self) -> Array:
        """The elements. This is a view where it can be, so never write to it."""

    def require_available(self) -> None:
        """Raise unless there are elements. A subclass can say better why they are missing."""
        if not self.available:
            raise ModelFileError("missing-weights", f"the elements of {self!r} are not available")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return -(-self.size * self.dtype.bitwidth // 8)

    def blocks(self) -> Iterator[Array]:
        """The elements in row-major order, as contiguous arrays of about `CHUNK_BYTES`."""
        return blocks_of(self.numpy())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({TensorType(self.dtype, self.shape)})"


class ArrayTensor(Tensor):
    """A NumPy array of any layout: in memory, mapped, or a view of torch storage."""

    def __init__(self, array: Array) -> None:
        self.dtype = DataType.from_numpy(array.dtype)
        self.shape = array.shape
        self._array = array.astype(self.dtype.numpy(), copy=False)

    def numpy(self) -> Array:
        return self._array


class LazyTensor(Tensor):
    """`function` of the arrays of `sources`, computed on each request and never kept.

    Pass `rowwise=True` if a range of the result's first axis needs only that range of each
    source, as in a cast or a scaling. It is then written in chunks, however large it is.
    """

    def __init__(
        self,
        function: Callable[..., Array],
        sources: Sequence[Tensor],
        dtype: DataType,
        shape: Sequence[int],
        *,
        rowwise: bool = False,
    ) -> None:
        self.function = function
        self.sources = tuple(sources)
        self.rowwise = rowwise
        self.dtype = dtype
        self.shape = tuple(shape)
        self.available = all(source.available for source in sources)

    def require_available(self) -> None:
        if not self.available:
            for source in self.sources:
                source.require_available()

    def numpy(self) -> Array:
        return self._compute([source.numpy() for source in self.sources])

    def blocks(self) -> Iterator[Array]:
        if not self.rowwise or self.nbytes <= CHUNK_BYTES:
            yield from super().blocks()
            return
        arrays = [source.numpy() for source in self.sources]
        rows = max(1, CHUNK_BYTES * self.shape[0] // self.nbytes)
        for start in range(0, self.shape[0], rows):
            yield from blocks_of(self._compute([array[start : start + rows] for array in arrays]))

    def _compute(self, arrays: list[Array]) -> Array:
        return np.asarray(self.function(*arrays), self.dtype.numpy())


def tensor(data: object, dtype: DataType | None = None) -> Tensor:
    """A tensor from an array or Python values. Python floats become float32, as in ONNX."""
    if isinstance(data, Tensor):
        if dtype in (None, data.dtype):
            return data
        data = data.numpy()
    elif isinstance(data, np.ndarray) and dtype is not None and _may_be_bits(data, dtype):
        raise TypeError(
            f"an array of {data.dtype} may hold the numbers or the bits of {dtype}; "
            "say which with its `astype` or its `view`"
        )
    array = np.asarray(data)
    if array.dtype.hasobject and not all(isinstance(x, _ELEMENTS) for x in array.flat):
        raise TypeError(
            f"a tensor holds numbers or strings, and not {format_value(data)}; "
            "ir.from_proto reads a TensorProto"
        )
    if dtype is None and array.dtype == np.float64 and not hasattr(data, "dtype"):
        dtype = DataType.FLOAT
    with np.errstate(over="ignore"):
        return ArrayTensor(array if dtype is None else array.astype(dtype.numpy(), copy=False))


def _may_be_bits(array: Array, dtype: DataType) -> bool:
    """Tools that lack the small floats pass their bits as unsigned integers of the same size."""
    is_small_float = dtype.is_floating_point() and dtype.numpy().type.__module__ == "ml_dtypes"
    return is_small_float and array.dtype == f"u{dtype.numpy().itemsize}"


def blocks_of(array: Array) -> Iterator[Array]:
    if _is_transposed(array):
        rows = max(_TILE_ROWS, _CACHED_BYTES // array[0].nbytes)
        for start in range(0, len(array), rows):
            yield _copy_by_tiles(array[start : start + rows])
    elif array.nbytes <= CHUNK_BYTES:
        yield np.ascontiguousarray(array)
    elif rows := CHUNK_BYTES * len(array) // array.nbytes:
        for start in range(0, len(array), rows):
            yield np.ascontiguousarray(array[start : start + rows])
    else:
        for row in array:
            yield from blocks_of(row)


def _is_transposed(array: Array) -> bool:
    return (
        array.ndim == 2
        and array.strides[0] == array.itemsize <= 8
        and not array.dtype.hasobject
        and min(array.shape) >= 32
        and array.shape[1] * array.itemsize * _TILE_ROWS <= 16 * CHUNK_BYTES
    )


def _copy_by_tiles(source: Array) -> Array:
    """A row-major copy of a column-major matrix, several times faster than NumPy's.

    A weight's stride is near a power of two, so the elements of a row all compete for one set of
    the cache. Each tile goes through a buffer whose stride is not.
    """
    words = source.view(f"u{source.itemsize}")
    rows, columns = words.shape
    result = np.empty(words.shape, words.dtype)
    buffer = np.empty((_TILE_COLUMNS, rows + 16), words.dtype)[:, :rows]
    for start in range(0, columns, _TILE_COLUMNS):
        tile = buffer[: columns - start]
        tile[...] = words[:, start : start + _TILE_COLUMNS].T
        result[:, start : start + _TILE_COLUMNS] = tile.T
    return result.view(source.dtype)
