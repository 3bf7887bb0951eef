"""Trying some thousands of sizes at once. That finds witnesses quickly, and proves nothing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from onnxsmith.ir import SymbolicDim
from onnxsmith.ir.dims import Symbol
from onnxsmith.ir.tensors import Array
from onnxsmith.sizes import evaluation
from onnxsmith.sizes.evaluation import Columns, Sizes
from onnxsmith.sizes.scalars import Computed, Condition, Formula, comparisons, free_symbols

_MIXED_CASES = 3000
_USUAL = [*range(-2, 300), *(2**n + step for n in range(9, 21) for step in (-1, 0, 1))]


class Samples:
    """Those of many cases in which all the conditions hold. The cases lie around `hints`."""

    def __init__(self, conditions: Sequence[Condition], hints: Sizes) -> None:
        self._conditions, self._random = conditions, np.random.default_rng(0)
        self.symbols = free_symbols(*conditions)
        self._hints = {symbol: hints[symbol] for symbol in self.symbols}
        gaps = (each.gap for condition in conditions for each in comparisons(condition))
        self._edges = _edges(gaps)
        cases = self._cases()
        columns = Columns(cases.__getitem__)
        kept: Array | np.bool_ = np.bool_(True)
        for condition in conditions:
            kept = kept & columns.of(condition)
        self._columns = {symbol: column[kept] for symbol, column in cases.items()}
        self.count = int(kept.sum()) if cases else _MIXED_CASES

    def nearest(self) -> Iterator[dict[Symbol, int]]:
        """The cases, first those most like the hints. Sizes 0 and 1 are special, and come late."""
        costs = np.zeros(self.count)
        for symbol, hint in self._hints.items():
            column = self._columns[symbol]
            oddness = 50 + 1000 * (column < 2) + 2000 * (column < 1)
            costs += np.where(column == hint, 0, oddness + np.abs(column - hint))
        for row in np.argsort(costs, kind="stable"):
            case = {symbol: int(self._columns[symbol][row]) for symbol in self.symbols}
            if all(evaluation.holds(each, evaluation.at(case)) for each in self._conditions):
                yield case

    def thinned(self, most: int) -> Columns:
        """Up to `most` of the cases, with random values for the symbols that they leave open."""
        rows = np.linspace(0, self.count - 1, most).astype(int)

        def column_of(symbol: Symbol) -> Array:
            if symbol in self._columns:
                return self._columns[symbol][rows]
            return self._mixed(self._pool(symbol), most)

        return Columns(column_of)

    def _pool(self, symbol: Symbol) -> Array:
        limits = [bound for bound in (symbol.low, symbol.high) if abs(bound) < 2**40]
        pool = np.unique(np.array([*_USUAL, *self._edges, *limits], np.int64))
        return pool[(pool >= symbol.low) & (pool <= symbol.high)]

    def _mixed(self, pool: Array, count: int) -> Array:
        """Values from the whole pool, and as many small ones."""
        ends = np.where(self._random.random(count) < 0.5, min(12, len(pool)), len(pool))
        return pool[self._random.integers(ends)]

    def _cases(self) -> dict[Symbol, Array]:
        """Each symbol over its whole pool with the others at their hints, then random mixtures."""
        pools = {symbol: self._pool(symbol) for symbol in self.symbols}
        count = _MIXED_CASES if len(pools) > 1 else 0
        columns, previous = {}, np.ones(count, np.int64)
        for symbol, pool in pools.items():
            hint = min(max(self._hints[symbol], -(2**62)), 2**62)
            lines = [own if own is pool else np.full(len(own), hint) for own in pools.values()]
            kind = self._random.integers(8, size=count)
            mixed = np.select([kind < 2, kind < 7], [hint, self._mixed(pool, count)], previous)
            previous = mixed.clip(pool[0], pool[-1])
            columns[symbol] = np.concatenate([*lines, previous])
        return columns


def _edges(gaps: Iterable[SymbolicDim]) -> set[int]:
    """Numbers at which the comparisons are likely to turn: those next to their constants."""
    constants = {int(number) for number in _constants(gaps) if 1 < abs(number) < 2**40}
    return {sign * n + step for n in constants for step in (-1, 0, 1) for sign in (1, -1)}


def _constants(items: Iterable[object]) -> Iterator[float]:
    for item in items:
        if isinstance(item, SymbolicDim):
            for monomial, coefficient in item.terms:
                yield coefficient
                for atom in monomial:
                    parts = [atom.formula] if isinstance(atom, Computed) else atom.args
                    yield from _constants(parts)
        elif isinstance(item, Formula):
            yield from _constants(item.args)
        elif isinstance(item, int | float) and math.isfinite(item):
            yield item
