"""Rounding with second-order error feedback: GPTQ (Frantar and others, 2022).

Inputs are correlated, so the error of one column can be made up for by those not yet rounded. With
H = X'X = L L' for sample inputs X, the error of the layer's results is |L'e|, where e is that of a
row of weights. Going from the last column to the first makes each term of it as small as can be.
"""

from __future__ import annotations

import numpy as np

from onnxsmith.ir.tensors import Array
from onnxsmith.quantize.grids import Grid, reciprocal

_COLUMNS_AT_ONCE = 32
# Correlations are trusted less where there are few samples for each column.
_LEAST_DAMPING, _DAMPING_PER_COLUMN = 0.1, 0.4


class Feedback:
    """For layers whose inputs are like the rows of `samples`, times `factors`."""

    def __init__(self, samples: Array, factors: Array) -> None:
        count, width = samples.shape
        energies = np.einsum("ij,ij->j", samples, samples, dtype=float) * factors**2
        self._order = np.argsort(energies)  # the largest inputs go first, with most left to help
        energies = energies[self._order]
        unit = np.sqrt(energies.mean()) or 1.0
        ordered = samples.take(self._order, 1)
        ordered *= (np.broadcast_to(factors, width)[self._order] / unit).astype(np.float32)
        hessian = ordered.T @ ordered
        diagonal = energies / unit**2
        damping = max(_LEAST_DAMPING, _DAMPING_PER_COLUMN * width / count)
        hessian.flat[:: width + 1] += damping * diagonal + max(np.median(diagonal) / 100, 1e-9)
        factor = np.linalg.cholesky(hessian, upper=True)
        pivots = factor.diagonal().copy()
        self._corrections = np.divide(factor, pivots[:, None], out=factor)
        # What an error in each column costs, once the others have made up for it.
        self.importance = np.empty(width, np.float32)
        self.importance[self._order] = pivots**2

    def round(self, rows: Array, grid: Grid, block: int) -> Array:
        """The integers for `rows`, whose steps each serve `block` columns."""
        order, corrections = self._order, self._corrections
        columns = rows.T[order]
        low, high = (
            limit.T[order] if limit.ndim else np.broadcast_to(limit, len(order))
            for limit in (grid.low, grid.high)
        )
        steps = np.ascontiguousarray(grid.steps.T)
        inverses = reciprocal(steps)
        errors, integers = np.empty_like(columns), np.empty(columns.shape, np.int8)
        for end in range(len(order), 0, -_COLUMNS_AT_ONCE):
            start = max(end - _COLUMNS_AT_ONCE, 0)
            wanted = columns[start:end] + corrections[start:end, end:] @ errors[end:]
            for i in reversed(range(start, end)):
                levels = wanted[i - start] + corrections[i, i + 1 : end] @ errors[i + 1 : end]
                group = order[i] // block
                levels = np.minimum(np.maximum(np.rint(levels * inverses[group]), low[i]), high[i])
                integers[order[i]] = levels
                errors[i] = columns[i] - levels * steps[group]
        return np.ascontiguousarray(integers.T)
