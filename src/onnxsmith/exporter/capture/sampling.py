"""Finding sizes that satisfy conditions, by trying some thousands of them at once."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnxsmith.exporter.capture import scalars
from onnxsmith.exporter.capture.record import Record
from onnxsmith.exporter.capture.scalars import Condition, Formula
from onnxsmith.ir import SymbolicDim
from onnxsmith.ir.dims import Symbol
from onnxsmith.ir.tensors import Array

_RANDOM_CASES = 12_000
_KEPT_CASES = 1_500
_USUAL = [*range(-2, 600), *(2**n + step for n in range(10, 21) for step in (-1, 0, 1))]


def derivation(record: Record, symbol: Symbol) -> Formula | None:
    """The formula of a symbol that follows from other symbols, without any tensor's data."""
    formula = record.definitions.get(symbol)
    if isinstance(formula, Formula) and all(isinstance(x, Symbol) for x in scalars.leaves(formula)):
        return formula
    return None


def free_symbols(record: Record, scalar: Any) -> Iterator[Symbol]:
    """The symbols that settle a scalar: input axes, and numbers that come from data."""
    for leaf in scalars.leaves(scalar):
        if isinstance(leaf, Symbol):
            formula = derivation(record, leaf)
            yield from free_symbols(record, formula) if formula else (leaf,)


class Solutions:
    """Many values of the symbols for which all the conditions hold, in no particular order."""

    def __init__(
        self, record: Record, conditions: Sequence[Condition], hints: Mapping[Symbol, int]
    ) -> None:
        self._record, self._random = record, np.random.default_rng(0)
        self._fingerprints: dict[Any, Any] = {}
        found = (symbol for condition in conditions for symbol in free_symbols(record, condition))
        self.symbols = list(dict.fromkeys(found))
        self._edges = _edges(conditions, record)
        self._columns = self._cases([hints[symbol] for symbol in self.symbols])
        self.count = len(next(iter(self._columns.values()), ()))
        holds = np.ones(self.count, bool)
        for condition in conditions:
            holds &= self.values(condition)
        rows = np.flatnonzero(holds)[:: max(1, int(holds.sum()) // _KEPT_CASES)]
        self._all = {symbol: self._columns[symbol][holds] for symbol in self.symbols}
        self._columns = {symbol: column[rows] for symbol, column in self._columns.items()}
        self.count = len(rows) if self.symbols else _KEPT_CASES

    def values(self, scalar: Any) -> Any:
        return scalars.evaluate(scalar, self._column)

    def fingerprint(self, scalar: Any) -> Any:
        """The number, if the scalar has one value in all cases. Else a key for its values."""
        if scalar not in self._fingerprints:
            if all(isinstance(leaf, Symbol) for leaf in scalars.leaves(scalar)):
                values = np.atleast_1d(self.values(scalar))
                fixed = (values == values[0]).all()
                self._fingerprints[scalar] = values[0].item() if fixed else values.tobytes()
            else:
                self._fingerprints[scalar] = scalar
        return self._fingerprints[scalar]

    def nearest(self, hints: Mapping[Symbol, int]) -> Iterator[dict[Symbol, int]]:
        """The cases, first those most like `hints`. Sizes 0 and 1 are special, and come late."""
        cost = sum(
            (column != hints[symbol]) * (1000 * (column < 2) + 2000 * (column < 1) + 50)
            + np.abs(column - hints[symbol])
            for symbol, column in self._all.items()
        )
        for row in np.argsort(cost, kind="stable") if self.symbols else ():
            yield {symbol: int(column[row]) for symbol, column in self._all.items()}

    def _column(self, symbol: Symbol) -> Any:
        if symbol not in self._columns:
            if formula := derivation(self._record, symbol):
                values = np.nan_to_num(self.values(formula)).clip(-(2**62), 2**62)
                self._columns[symbol] = values.astype(np.int64)
            else:
                self._columns[symbol] = self._random.choice(self._pool(symbol), self.count)
        return self._columns[symbol]

    def _pool(self, symbol: Symbol) -> Array:
        limits = [bound for bound in (symbol.low, symbol.high) if math.isfinite(bound)]
        pool = np.unique(np.array([*_USUAL, *self._edges, *limits], np.int64))
        return pool[(pool >= symbol.low) & (pool <= symbol.high)]

    def _cases(self, hints: list[int]) -> dict[Symbol, Array]:
        """Each symbol over its whole pool with the others at their hints, then random mixtures."""
        pools = [self._pool(symbol) for symbol in self.symbols]
        count = _RANDOM_CASES if len(pools) > 1 else 0
        columns, previous = {}, np.ones(count, np.int64)
        for symbol, pool, hint in zip(self.symbols, pools, hints):
            lines = [own if own is pool else np.full(len(own), hint) for own in pools]
            small, wide = (self._random.choice(part, count) for part in (pool[:12], pool))
            kind = self._random.integers(8, size=count)
            mixed = np.select([kind < 2, kind < 5, kind < 7], [hint, small, wide], previous)
            previous = mixed.clip(pool[0], pool[-1])
            columns[symbol] = np.concatenate([*lines, previous])
        return columns


def _edges(conditions: Sequence[Condition], record: Record) -> set[int]:
    """Numbers at which the conditions are likely to turn: near their constants and products."""
    constants = {abs(int(c)) for c in _constants(conditions, record) if 1 < abs(c) < 2**40}
    pairs = itertools.permutations(sorted(constants)[-8:], 2)
    mixed = [n for a, b in pairs for n in (a * b, a * b + a, a // b) if n < 2**40]
    return {
        sign * n + step for n in (*constants, *mixed) for step in (-1, 0, 1) for sign in (1, -1)
    }


def _constants(items: Sequence[Any], record: Record) -> Iterator[float]:
    for item in items:
        if isinstance(item, SymbolicDim):
            for monomial, coefficient in item.terms:
                yield coefficient
                for atom in monomial:
                    defined = record.definitions.get(atom) if isinstance(atom, Symbol) else None
                    yield from _constants([*atom.args, defined], record)
        elif isinstance(item, Condition | Formula):
            yield from _constants(item.args, record)
        elif isinstance(item, int | float):
            yield item
