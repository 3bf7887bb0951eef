"""Moving the outliers of activations into the weights: SmoothQuant (Xiao and others, 2022).

All channels of an activation share one step, so a few large ones drown the rest. Such a channel is
scaled down, and its weights up, as far as makes the sum of both rounding errors least.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnxsmith.ir.tensors import Array

_STRENGTHS = (0.2, 0.35, 0.5, 0.65, 0.8, 0.95)
_INPUT_LEVELS, _WEIGHT_LEVELS = 255, 100
_LEFT_BY_FEEDBACK = 0.4  # about this share of the weights' squared error


class Smoothing(NamedTuple):
    """What to multiply each input by, and by how many times that lessens the squared error."""

    factors: Array
    gain: float


def smooth(low: Array, high: Array, energies: Array, weights: Array) -> Smoothing:
    """For inputs with these ranges and mean squares, and some rows of the weights they meet."""
    weights = np.abs(weights)
    column_energies = np.square(weights, dtype=float).sum(0)

    def squared_error(factors: Array) -> float:
        input_step = float((high * factors).max() - (low * factors).min()) / _INPUT_LEVELS
        weight_steps = (weights / factors).max(1).astype(float) / _WEIGHT_LEVELS
        of_inputs = input_step**2 * (column_energies / factors**2).sum()
        of_weights = np.square(weight_steps).sum() * (energies * factors**2).sum()
        return float(of_inputs + _LEFT_BY_FEEDBACK * of_weights)

    peaks, columns = above_usual(np.maximum(high, -low)), above_usual(np.sqrt(column_energies))
    plain = np.ones_like(peaks)
    tried = [columns**share / peaks**strength for strength in _STRENGTHS for share in (0, 0.5)]
    best = min([plain, *tried], key=squared_error)
    return Smoothing(best, squared_error(plain) / (squared_error(best) or 1))


def above_usual(sizes: Array) -> Array:
    """Each size as a multiple of the usual one, and 1 at least.

    A channel that was quiet in the calibration data need not be so on others.
    """
    usual = np.median(sizes[sizes > 0]) if sizes.any() else 1
    return np.maximum(sizes / usual, 1).astype(np.float32)
