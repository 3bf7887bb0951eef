"""Turning symbolic sizes into tensors. Each is computed once, from the shape that it came from."""

from __future__ import annotations

import functools
import itertools
from collections import ChainMap
from collections.abc import Sequence

from onnxsmith import ir
from onnxsmith.diagnostics import BuildError
from onnxsmith.ir import DataType, Dim, SymbolicDim, Value, dims
from onnxsmith.ops.opsets import op


class SizeTensors:
    """The sizes that one builder can compute. A subgraph's also sees those of its parent."""

    def __init__(self, parent: SizeTensors | None = None) -> None:
        self._sources: ChainMap[SymbolicDim, tuple[Value, int | None]] = (
            parent._sources.new_child() if parent else ChainMap()
        )
        self._made: ChainMap[Dim | tuple[Dim, ...], Value] = (
            parent._made.new_child() if parent else ChainMap()
        )

    def learn(self, value: Value) -> None:
        """Note that the symbolic sizes of `value` can be read from its shape."""
        for axis, dim in enumerate(value.shape or ()):
            if type(dim) is SymbolicDim and dim not in self._sources:
                self.learn_axis(dim, value, axis)

    def learn_axis(self, dim: SymbolicDim, value: Value, axis: int) -> None:
        self._sources[dim] = value, axis

    def define(self, dim: SymbolicDim, scalar: Value) -> None:
        """Note that the int64 scalar `scalar` holds `dim`."""
        self._sources[dim] = scalar, None
        self._made[dim] = scalar

    def can_compute(self, dim: Dim) -> bool:
        if dim in self._sources:
            return True
        return all(s.dim in self._sources or self._solved(s) for s in dims.symbols_of(dim))

    def scalar(self, dim: Dim) -> Value:
        if isinstance(dim, int):
            return ir.constant(dim, DataType.INT64)
        if dim not in self._made:
            self._made[dim] = op.Squeeze(self.vector([dim]))
            self._made[dim].symbolic = (dim,)
        return self._made[dim]

    def vector(self, sizes: Sequence[Dim]) -> Value:
        key = tuple(sizes)
        if key not in self._made:
            made = self._made[key] = self._vector(key)
            made.symbolic = key
        return self._made[key]

    def _vector(self, sizes: tuple[Dim, ...]) -> Value:
        if all(isinstance(dim, int) for dim in sizes):
            return ir.constant(sizes, DataType.INT64)
        if isinstance(sizes[0], SymbolicDim) and sizes[0] in self._sources:
            value, axis = self._sources[sizes[0]]
            if axis is None:
                if len(sizes) == 1:
                    return op.Unsqueeze(value, [0])
            # The value's shape may have been given better names since its size was noted.
            elif (value.shape or ())[axis + 1 : (end := axis + len(sizes))] == sizes[1:]:
                return op.Shape(value, start=axis or None, end=None if end == value.rank else end)
        if len(sizes) == 1 and isinstance(sizes[0], SymbolicDim):
            return self._computed(sizes[0])
        pieces: list[Value] = []
        for is_static, run in itertools.groupby(sizes, lambda dim: isinstance(dim, int)):
            group = list(run)
            pieces += [self.vector(group)] if is_static else map(self._one, group)
        return op.Concat(*pieces, axis=0)

    def _one(self, dim: Dim) -> Value:
        return self.vector([dim])

    def _computed(self, dim: SymbolicDim) -> Value:
        if (atom := dim.atom) is not None:
            return self._atom(atom)
        if len(dim.terms) == 1:
            monomial, coefficient = dim.terms[0]
            last = monomial[-1].dim if coefficient == 1 else coefficient
            return self._one(dim // last) * self._one(last)
        monomial, coefficient = min(dim.terms, key=lambda term: (term[1] > 0, bool(term[0])))
        term = dims.product(atom.dim for atom in monomial) * coefficient
        if coefficient < 0:
            return self._one(dim - term) - self._one(-term)
        return self._one(dim - term) + self._one(term)

    def _atom(self, atom: dims.Atom) -> Value:
        if isinstance(atom, dims.Symbol):
            if (solved := self._solved(atom)) is None:
                raise BuildError("size-unavailable", f"no value's shape gives the size {atom}")
            whole, rest, scale = solved
            part = self._one(whole) - self._one(rest) if rest != 0 else self._one(whole)
            return part if scale == 1 else part / self._one(scale)
        args = [self._one(arg) for arg in atom.args]
        if atom.name == "floordiv":  # ONNX's Div rounds toward zero
            positive = all(dims.less_equal(0, arg) for arg in atom.args)
            return args[0] / args[1] if positive else args[0] // args[1]
        if atom.name == "broadcast":
            return functools.reduce(lambda a, b: op.Where(op.Equal(a, 1), b, a), args)
        return op.Min(*args) if atom.name == "min" else op.Max(*args)

    def _solved(self, symbol: dims.Symbol) -> tuple[SymbolicDim, Dim, int] | None:
        """A known size of the form `scale * symbol + rest`, whose rest is known too."""
        for whole in self._sources:
            if scale := dict(whole.terms).get((symbol,)):
                rest = whole - scale * symbol.dim
                if all(other.dim in self._sources for other in dims.symbols_of(rest)):
                    return whole, rest, scale
        return None
