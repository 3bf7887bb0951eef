"""Value numbering: one representative for the scalars that some facts prove equal."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from onnxsmith.ir import Dim, SymbolicDim
from onnxsmith.ir.dims import Symbol
from onnxsmith.ir.tensors import Array
from onnxsmith.sizes import evaluation, formulas, scalars
from onnxsmith.sizes.answers import Answer, Outcome, Witness
from onnxsmith.sizes.evaluation import Columns
from onnxsmith.sizes.sampling import Samples
from onnxsmith.sizes.scalars import Condition, Datum, Formula, Real, Scalar, Truth

_CASES = 300


class Numbering:
    """Samples suggest which scalars are equal where `facts` hold, and `solve` has the last word.

    `solve` answers whether a condition can hold together with the facts.
    """

    def __init__(
        self, facts: Sequence[Condition], hints: dict[Symbol, int], solve: Callable[[Truth], Answer]
    ) -> None:
        self._solve, self._hints = solve, hints
        self._samples = Samples(facts, hints)
        self._witness: Witness = {}
        if self._samples.count:
            self._columns = self._samples.thinned(_CASES)
        else:
            answer = solve(True)
            self._witness = answer if isinstance(answer, dict) else {}
            self._columns = Columns(self._around_the_witness)
        self._dims: dict[SymbolicDim, Dim] = {}
        self._by_samples: dict[bytes, list[SymbolicDim]] = {}

    def cases(self) -> Iterator[Witness]:
        """Sizes that meet the facts, first those most like the hints."""
        return iter([self._witness]) if self._witness else self._samples.nearest()

    def dim(self, dim: Dim) -> Dim:
        """The number, if the dim has just one value. Else the first dim met that equals it."""
        if not isinstance(dim, SymbolicDim):
            return dim
        if dim not in self._dims:
            self._dims[dim] = self._representative(dim)
        return self._dims[dim]

    def scalar(self, scalar: Scalar) -> Scalar:
        if isinstance(scalar, Condition):
            for value, other_side in ((True, scalars.opposite(scalar)), (False, scalar)):
                if np.all(self._columns.of(scalar) == value) and self._is_impossible(other_side):
                    return value
            return scalar
        return self._real(scalar)

    def values(self, dim: SymbolicDim, most: int) -> list[int] | None:
        """All that the dim can be, if that is proved to be `most` numbers or fewer."""
        found = set(np.atleast_1d(self._columns.of(dim)).tolist())
        for _ in range(len(found), most + 1):
            answer = self._solve(scalars.conjunction(*(_differ(dim, n) for n in sorted(found))))
            if not isinstance(answer, dict):
                return sorted(found) if answer is Outcome.IMPOSSIBLE else None
            found.add(evaluation.size(dim, evaluation.at(ChainMap(answer, self._hints))))
        return None

    def _real(self, number: Real) -> Real:
        if isinstance(number, Datum | float):
            return number
        if isinstance(number, Formula):
            return formulas.formula(number.name, *map(self._real, number.args))
        return self.dim(number)

    def _representative(self, dim: SymbolicDim) -> Dim:
        values = np.atleast_1d(self._columns.of(dim))
        first = int(values[0])
        if np.all(values == first) and self._is_impossible(_differ(dim, first)):
            return first
        alike = self._by_samples.setdefault(values.tobytes(), [])
        for other in alike:
            if self._is_impossible(_differ(dim, other)):
                return other
        alike.append(dim)
        return dim

    def _is_impossible(self, truth: Truth) -> bool:
        return self._solve(truth) is Outcome.IMPOSSIBLE

    def _around_the_witness(self, symbol: Symbol) -> Array:
        return np.array([self._witness.get(symbol, self._hints[symbol])])


def _differ(a: Dim, b: Dim) -> Truth:
    return scalars.negation(scalars.is_zero(a - b))
