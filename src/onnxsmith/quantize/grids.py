"""The integers that weights and activations are rounded to, and the steps between them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxsmith.ir.tensors import Array

# The runtime's fastest kernel multiplies unsigned inputs by signed weights. On an x86 without VNNI
# it adds the products of two neighbouring weights in 16 bits, and saturates. That cannot happen
# while the two sum to 128 at most, since 255 * 128 < 2**15. It costs half a bit, not a whole one.
LARGEST_PAIR = 128
_LARGEST = 127
_TINY = 1e-30
# Where a block's peak may go, on a grid that ends at -8. Clipping it makes the other steps finer.
_PEAKS_OF_4_BITS = (-8, -7.4, -8.7, -9.5)


class Grid(NamedTuple):
    """For a matrix: the step of each block in each row, and the limits of each integer."""

    steps: Array
    low: Array
    high: Array

    @classmethod
    def stacked(cls, grids: Sequence[Grid]) -> Grid:
        """That of all their rows. A limit that is one number holds for all."""
        return cls(*(np.concatenate(parts) if parts[0].ndim else parts[0] for parts in zip(*grids)))

    def nearest(self, blocks: Array) -> Array:
        """`blocks` is the matrix as [rows, blocks, elements]."""
        levels = np.rint(blocks * reciprocal(self.steps)[..., None]).reshape(len(blocks), -1)
        return np.clip(levels, self.low, self.high, out=levels).astype(np.int8)


class Range(NamedTuple):
    """The scale and the zero point of unsigned 8-bit activations."""

    scale: np.float32
    zero_point: np.uint8

    @classmethod
    def covering(cls, low: Array, high: Array) -> Range:
        least, most = min(float(low.min()), 0.0), max(float(high.max()), 0.0)
        scale = (most - least) / 255 if most - least > _TINY else 1.0
        return cls(np.float32(scale), np.uint8(round(-least / scale)))


def reciprocal(steps: Array) -> Array:
    """A block of zeros may have a step of 0."""
    return np.divide(1, steps, out=np.zeros_like(steps), where=np.abs(steps) > _TINY)


def row_grid(rows: Array, least_steps: Array | float = _TINY) -> Grid:
    """One positive step for each row, on which no pair of neighbours can saturate the kernel."""
    even, odd = rows[:, : rows.shape[1] - 1 : 2], rows[:, 1::2]
    pairs = np.abs(even + odd).max(1, initial=0) / LARGEST_PAIR
    steps = np.maximum(np.abs(rows).max(1) / _LARGEST, pairs)
    steps = np.maximum(np.where(steps == 0, 1, steps), least_steps).astype(np.float32)[:, None]
    # Each of a pair may move as far as the other, up to their limit.
    centres = np.rint(rows / steps)
    half_gaps = np.rint((even - odd) / (2 * steps))
    centres[:, : rows.shape[1] - 1 : 2], centres[:, 1::2] = half_gaps, -half_gaps
    low = np.maximum(centres - LARGEST_PAIR // 2, -_LARGEST)
    return Grid(steps, low, np.minimum(centres + LARGEST_PAIR // 2, _LARGEST))


def block_grid(blocks: Array, bits: int, importance: Array | None = None) -> Grid:
    """Steps for [rows, blocks, elements], which at 8 bits are positive.

    At 4 bits a step has the sign that gives a block's peak the lowest integer, so that all 16
    serve, and is fitted to the integers. With the `importance` of each column, several are tried.
    """
    low, high = np.float32(-8 if bits == 4 else -_LARGEST), np.float32(2 ** (bits - 1) - 1)
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(-1)[..., None], -1)
    if bits == 8:
        steps = np.where(peaks == 0, 1, np.abs(peaks) / _LARGEST)[..., 0]
        return Grid(steps, np.asarray(low), np.asarray(high))
    shares = blocks * reciprocal(peaks)
    steps, best = np.zeros_like(peaks[..., 0]), np.zeros_like(peaks[..., 0])
    for level in _PEAKS_OF_4_BITS[: 1 if importance is None else None]:
        levels = np.clip(np.rint(shares * level), low, high)
        weighted = levels if importance is None else levels * importance
        overlap = np.vecdot(weighted, blocks)
        fitted = overlap * reciprocal(np.vecdot(weighted, levels))
        explained = fitted * overlap
        steps, best = np.where(explained >= best, fitted, steps), np.maximum(explained, best)
    return Grid(steps, np.asarray(low), np.asarray(high))
