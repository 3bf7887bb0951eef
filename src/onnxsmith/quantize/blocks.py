"""Rounding a matrix to integers, in blocks along its rows that each have a scale.

The format is that of ONNX Runtime's MatMulNBits without zero points, which is its fastest. The
runtime's own quantizer takes whole matrices and leaves each scale where the block's peak puts it.
Here a few rows are rounded at a time, and the scale is fitted to the integers.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator

import numpy as np

from onnxsmith.ir import DataType, LazyTensor, Tensor
from onnxsmith.ir.deferred import SideBySide, Transposed
from onnxsmith.ir.tensors import Array, blocks_of
from onnxsmith.quantize.feedback import Feedback
from onnxsmith.quantize.grids import Grid, block_grid, row_grid
from onnxsmith.quantize.shelf import Shelf

BLOCKS = {4: 32, 8: 64}
_BALANCED_BLOCK = 64  # about as exact as half that without balancing, and a tenth smaller
_ELEMENTS_AT_ONCE = 1 << 17  # they and their temporaries stay in the processor's cache
_ROWS_WITH_FEEDBACK = 2048  # at least, as each column then takes a turn of a Python loop

Rounded = tuple[Array, Array]  # some rows' integers, and the steps of their blocks


class Quantized:
    """The integers and scales of `rows`. Unless calibrated, they are computed while written.

    If `whole_rows`, each row is one block, as the kernels for integer activations need.
    """

    def __init__(self, rows: Tensor, bits: int, dtype: DataType, whole_rows: bool = False) -> None:
        self.rows, self.bits, self.dtype, self.shape = rows, bits, dtype, rows.shape
        self.whole_rows = whole_rows
        self.block = self.shape[1] if whole_rows else BLOCKS[bits]
        self.column_divisors: Array | None = None
        self.row_factors: Array | None = None
        self._calibrated: list[Callable[[], Rounded]] = []
        self._mean_errors: Array | None = None
        # Scales are written right after their integers, and are kept only until then.
        self._scales: list[Array] | None = None

    @property
    def count(self) -> int:
        """The blocks in a row."""
        return -(-self.shape[1] // self.block)

    def divide_columns(self, divisors: Array) -> None:
        self.column_divisors = divisors
        if not self.whole_rows and self.shape[1] % _BALANCED_BLOCK == 0:
            self.block = _BALANCED_BLOCK

    def multiply_rows(self, start: int, factors: Array) -> None:
        if self.row_factors is None:
            self.row_factors = np.ones(self.shape[0], np.float32)
        self.row_factors[start : start + len(factors)] *= factors

    def with_8_bits(self) -> Quantized:
        wider = copy.copy(self)
        wider.bits, wider.block, wider._calibrated = 8, BLOCKS[8], []
        wider._mean_errors = wider._scales = None
        return wider

    def float_rows(self) -> Iterator[Array]:
        """The matrix as it was given, a few rows at a time."""
        step = max(1, _ELEMENTS_AT_ONCE // self.shape[1])
        for chunk in self.rows.blocks():
            for start in range(0, len(chunk), step):
                yield chunk[start : start + step].astype(np.float32, copy=False)

    def calibrate(self, feedback: Feedback, mean: Array, shelf: Shelf) -> None:
        """Round now. `feedback` and `mean` describe the inputs that the divided columns meet."""
        errors = []
        for parts in _gathered(self._balanced_rows(), _ROWS_WITH_FEEDBACK):
            grid = Grid.stacked([self._grid(rows, feedback.importance) for rows in parts])
            rows = np.concatenate(parts)
            integers = feedback.round(rows, grid, self.block)
            if self.whole_rows:
                errors.append(rows @ mean - (integers.astype(np.float32) @ mean) * grid.steps[:, 0])
            self._calibrated.append(shelf.put((self._padded(integers), grid.steps)))
        self._mean_errors = np.concatenate(errors) if errors else None

    def bias_correction(self) -> Array | None:
        """What rounding takes from each result, on average."""
        if self._mean_errors is None or self.row_factors is None:
            return self._mean_errors
        return np.asarray(self._mean_errors * self.row_factors)

    def by_rows(self) -> tuple[Tensor, Tensor]:
        """Unsigned integers packed in bytes, as [rows, blocks, bytes], and their scales."""
        shape = self.shape[0], self.count, self.block * self.bits // 8
        return (
            _Streamed(lambda: map(self._packed, self._integers()), DataType.UINT8, shape),
            _Streamed(self._kept_scales, self.dtype, shape[:2]),
        )

    def by_columns(self) -> tuple[Tensor, Tensor]:
        """Signed integers and their scales, both transposed. Whole rows have a vector of scales."""
        (rows, columns), dtype = self.shape, DataType[f"INT{self.bits}"]

        def integers() -> Iterator[Array]:
            whole = np.concatenate([*self._integers()])[:, :columns]
            return (block.astype(dtype.numpy()) for block in blocks_of(whole.T))

        def scales() -> Iterator[Array]:
            whole = np.concatenate([*self._kept_scales()])
            return blocks_of(whole[:, 0] if self.whole_rows else whole.T)

        shape = (rows,) if self.whole_rows else (self.count, rows)
        return _Streamed(integers, dtype, (columns, rows)), _Streamed(scales, self.dtype, shape)

    def _balanced_rows(self) -> Iterator[Array]:
        for rows in self.float_rows():
            yield rows if self.column_divisors is None else rows / self.column_divisors

    def _padded(self, array: Array) -> Array:
        padding = -self.shape[1] % self.block
        return np.pad(array, [(0, 0), (0, padding)]) if padding else array

    def _blocks(self, rows: Array) -> Array:
        return self._padded(rows).reshape(len(rows), self.count, self.block)

    def _grid(self, rows: Array, importance: Array | None = None) -> Grid:
        if self.whole_rows:
            return row_grid(rows)
        weights = None if importance is None else self._blocks(importance[None])
        return block_grid(self._blocks(rows), self.bits, weights)

    def _nearest(self, rows: Array) -> Rounded:
        grid, blocks = self._grid(rows), self._blocks(rows)
        return grid.nearest(blocks), grid.steps

    def _rounded(self) -> Iterator[Rounded]:
        done, calibrated = 0, (read() for read in self._calibrated)
        plain = map(self._nearest, self._balanced_rows())
        for integers, steps in calibrated if self._calibrated else plain:
            if self.row_factors is not None:
                steps = steps * self.row_factors[done : done + len(steps), None]
            done += len(steps)
            yield integers, steps.astype(self.dtype.numpy())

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
        packed = unsigned if self.bits == 8 else unsigned[..., ::2] | (unsigned[..., 1::2] << 4)
        return packed.reshape(len(packed), self.count, -1)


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


def _gathered(parts: Iterator[Array], least_rows: int) -> Iterator[list[Array]]:
    gathered: list[Array] = []
    for part in parts:
        gathered.append(part)
        if sum(map(len, gathered)) >= least_rows:
            yield gathered
            gathered = []
    if gathered:
        yield gathered


class _Streamed(Tensor):
    def __init__(
        self, make: Callable[[], Iterator[Array]], dtype: DataType, shape: tuple[int, ...]
    ) -> None:
        self._make, self.dtype, self.shape = make, dtype, shape

    def blocks(self) -> Iterator[Array]:
        return self._make()

    def numpy(self) -> Array:
        return np.concatenate([*self._make()]).reshape(self.shape)
