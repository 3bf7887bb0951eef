"""Python's ints have no limit, and the graph's have 64 bits. A loop can outgrow those."""

from __future__ import annotations

import math
from collections.abc import Mapping

from onnxsmith.ir import Dim, SymbolicDim, dims
from onnxsmith.ir.dims import Symbol
from onnxsmith.sizes import scalars
from onnxsmith.sizes.scalars import Computed, Truth

# Room for the steps of a trip that the algebra does not see, such as those inside an If.
_LARGEST = 1 << 47
_OTHER_NUMBERS = 1 << 16  # taken for a size or an index that a carried int is multiplied by


def stays_in_range(following: Mapping[SymbolicDim, Dim]) -> Truth:
    """What the carried ints must meet at the start of a trip, given what each is at its end."""
    growing = {old: new for old, new in following.items() if _may_grow_fast(old, new, following)}
    carried = {symbol for old in following for symbol in old.symbols}
    limit = _LARGEST
    while limit > 1 and any(_largest(x, carried, limit) > dims.INT64_MAX for x in growing.values()):
        limit //= 2
    gaps = (gap for old in growing for gap in (limit - old, limit + old))
    return scalars.conjunction(*map(scalars.is_nonnegative, gaps))


def _may_grow_fast(old: SymbolicDim, new: Dim, carried: Mapping[SymbolicDim, Dim]) -> bool:
    """False for a counter, which adds only sizes and plain numbers."""
    return any(isinstance(x, Computed) or x.dim in carried for x in dims.symbols_of(new - old))


def _largest(dim: Dim, carried: set[Symbol], limit: int) -> int:
    """A bound on the magnitude of the dim, and of each step in computing it."""
    if not isinstance(dim, SymbolicDim):
        return abs(dim)

    def of_atom(atom: dims.Atom) -> int:
        if isinstance(atom, Symbol):
            return limit if atom in carried else _OTHER_NUMBERS
        steps = [_largest(arg, carried, limit) for arg in atom.args]
        if max(steps) <= dims.INT64_MAX and dims.divides_by_number(atom):
            return steps[0] // steps[1] + 1
        return max(steps)

    return sum(abs(factor) * math.prod(map(of_atom, atoms)) for atoms, factor in dim.terms)
