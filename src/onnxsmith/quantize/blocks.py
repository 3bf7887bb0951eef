"""Rounding a matrix to integers, in blocks along its rows that each have a scale.

The format is that of ONNX Runtime's MatMulNBits without zero points, which is its fastest. The
runtime's own quantizer takes whole matrices and leaves each scale where the block's peak puts it.
Here a few rows are rounded at a time, and the scale is then fitted to the integers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from onnxsmith.ir import DataType, LazyTensor, Tensor
from onnxsmith.ir.deferred import SideBySide, Transposed
from onnxsmith.ir.tensors import Array, blocks_of

BLOCKS = {4: 32, 8: 64}
_BALANCED_BLOCK = 64  # about as exact as half that without balancing, and a tenth smaller
_ELEMENTS_AT_ONCE = 1 << 17  # they and their temporaries stay in the processor's cache


class Quantized:
    """The integers and scales of `rows`, as tensors that are computed while they are written."""

    def __init__(self, rows: Tensor, bits: int, dtype: DataType) -> None:
        self.rows, self.bits, self.dtype, self.shape = rows, bits, dtype, rows.shape
        self.block = BLOCKS[bits]
        self._column_divisors: Array | None = None
        self._row_factors = np.ones(rows.shape[0], np.float32)
        # Scales are written right after their integers, and are kept only until then.
        self._scales: list[Array] | None = None

    @property
    def count(self) -> int:
        """The blocks in a row."""
        return -(-self.shape[1] // self.block)

    def divide_columns(self, divisors: Array) -> None:
        self._column_divisors = divisors
        if self.shape[1] % _BALANCED_BLOCK == 0:
            self.block = _BALANCED_BLOCK

    def multiply_rows(self, start: int, factors: Array) -> None:
        self._row_factors[start : start + len(factors)] *= factors

    def float_rows(self) -> Iterator[Array]:
        """The matrix as it was given, a few rows at a time."""
        step = max(1, _ELEMENTS_AT_ONCE // self.shape[1])
        for chunk in self.rows.blocks():
            for start in range(0, len(chunk), step):
                yield chunk[start : start + step].astype(np.float32, copy=False)

    def by_rows(self) -> tuple[Tensor, Tensor]:
        """Unsigned integers packed in bytes, as [rows, blocks, bytes], and their scales."""
        shape = self.shape[0], self.count, self.block * self.bits // 8
        return (
            _Streamed(lambda: map(self._packed, self._integers()), DataType.UINT8, shape),
            _Streamed(self._kept_scales, self.dtype, shape[:2]),
        )

    def by_columns(self) -> tuple[Tensor, Tensor]:
        """Signed integers and their scales, both transposed, for DequantizeLinear."""
        (rows, columns), dtype = self.shape, DataType[f"INT{self.bits}"]

        def integers() -> Iterator[Array]:
            whole = np.concatenate([*self._integers()]).reshape(rows, -1)[:, :columns]
            return (block.astype(dtype.numpy()) for block in blocks_of(whole.T))

        def scales() -> Iterator[Array]:
            return blocks_of(np.concatenate([*self._kept_scales()]).T)

        shapes = (columns, rows), (self.count, rows)
        return _Streamed(integers, dtype, shapes[0]), _Streamed(scales, self.dtype, shapes[1])

    def _rounded(self) -> Iterator[tuple[Array, Array]]:
        done = 0
        for rows in self.float_rows():
            if self._column_divisors is not None:
                rows = rows / self._column_divisors
            if padding := -self.shape[1] % self.block:
                rows = np.pad(rows, [(0, 0), (0, padding)])
            integers, scales = round_blocks(rows.reshape(-1, self.block), self.bits)
            shape = len(rows), self.count
            scales = scales.reshape(shape) * self._row_factors[done : done + len(rows), None]
            done += len(rows)
            yield integers.reshape(*shape, -1), scales.astype(self.dtype.numpy())

    def _integers(self) -> Iterator[Array]:
        kept = []
        for integers, scales in self._rounded():
            kept.append(scales)
            yield integers
        self._scales = kept

    def _kept_scales(self) -> Iterator[Array]:
        kept, self._scales = self._scales, None
        return iter(kept or (scales for _, scales in self._rounded()))

    def _packed(self, integers: Array) -> Array:
        unsigned = integers.view(np.uint8) + np.uint8(1 << (self.bits - 1))
        return unsigned if self.bits == 8 else unsigned[..., ::2] | (unsigned[..., 1::2] << 4)


def columns_of(matrix: Tensor) -> Tensor:
    """The transpose. Where the matrix is made from others, it is read from those, uncopied."""
    if isinstance(matrix, Transposed):
        return matrix.sources[0]
    if isinstance(matrix, SideBySide):
        parts = [columns_of(part) for part in matrix.sources]
        return _Streamed(
            lambda: (block for part in parts for block in part.blocks()),
            matrix.dtype,
            matrix.shape[::-1],
        )
    return LazyTensor(np.transpose, [matrix], matrix.dtype, matrix.shape[::-1])


def round_blocks(blocks: Array, bits: int) -> tuple[Array, Array]:
    """Integers, and a scale for each row of them. A row's peak gets the lowest integer."""
    lowest = -(1 << (bits - 1))
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1)
    levels = np.rint(blocks / np.where(peaks == 0, 1, peaks) * lowest)
    np.minimum(levels, -lowest - 1, out=levels)
    scales = np.vecdot(levels, blocks) / np.maximum(np.vecdot(levels, levels), 1)
    return levels.astype(np.int8), scales


class _Streamed(Tensor):
    def __init__(
        self, make: Callable[[], Iterator[Array]], dtype: DataType, shape: tuple[int, ...]
    ) -> None:
        self._make, self.dtype, self.shape = make, dtype, shape

    def blocks(self) -> Iterator[Array]:
        return self._make()

    def numpy(self) -> Array:
        return np.concatenate([*self._make()]).reshape(self.shape)
