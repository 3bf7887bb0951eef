"""Finding sizes that satisfy conditions, by trying some thousands of them at once."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnxsmith.exporter.trace.record import Record
from onnxsmith.ir import SymbolicDim
from onnxsmith.ir.dims import Symbol
from onnxsmith.ir.tensors import Array
from onnxsmith.sizes import scalars
from onnxsmith.sizes.scalars import Condition, Formula

_RANDOM_CASES = 12_000
_KEPT_CASES = 1_500
_ROOT_CASES = 600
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
    """Many values of the symbols for which all the conditions hold, in no particular order.

    `witnesses` are sizes known to matter, since some branch turns at them.
    """

    def __init__(
        self,
        record: Record,
        conditions: Sequence[Condition],
        hints: Mapping[Symbol, int],
        witnesses: Sequence[Mapping[Symbol, int]] = (),
    ) -> None:
        self._conditions, self._witnesses = conditions, witnesses
        self._alike: dict[bytes, list[Any]] = {}  # scalars that only the edges tell apart
        self._record, self._random = record, np.random.default_rng(0)
        self._fingerprints: dict[Any, Any] = {}
        found = (symbol for condition in conditions for symbol in free_symbols(record, condition))
        self.symbols = list(dict.fromkeys(found))
        self._edges = _edges(conditions, record)
        self._columns = self._with_roots(self._cases([hints[symbol] for symbol in self.symbols]))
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
            self._fingerprints[scalar] = self._fingerprint(scalar)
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

    def _fingerprint(self, scalar: Any) -> Any:
        if not all(isinstance(leaf, Symbol) for leaf in scalars.leaves(scalar)):
            return (scalar,)
        values = np.atleast_1d(self.values(scalar))
        if (values == values[0]).all() and self._agree_at_edges(scalar, values[0].item()):
            return values[0].item()
        alike = self._alike.setdefault(values.tobytes(), [])
        if (twin := next((x for x in alike if self._agree_at_edges(scalar, x)), None)) is None:
            alike.append(twin := scalar)
        return (twin,)

    def _column(self, symbol: Symbol) -> Any:
        if symbol not in self._columns:
            if formula := derivation(self._record, symbol):
                self._columns[symbol] = _as_ints(self.values(formula))
            else:
                self._columns[symbol] = self._random.choice(self._pool(symbol), self.count)
        return self._columns[symbol]

    def _on(self, scalar: Any, columns: Mapping[Symbol, Array]) -> Any:
        def column(symbol: Symbol) -> Array:
            formula = derivation(self._record, symbol)
            return _as_ints(self._on(formula, columns)) if formula else columns[symbol]

        return scalars.evaluate(scalar, column)

    def _agree_at_edges(self, first: Any, second: Any) -> bool:
        """The cases suit the conditions. This tries those at which the two scalars may part."""
        own = [symbol for item in (first, second) for symbol in free_symbols(self._record, item)]
        if not (symbols := list(dict.fromkeys([*own, *self.symbols]))):
            return True
        spread = np.linspace(0, self.count - 1, 6).astype(int)
        anchors = np.stack([self._column(symbol)[spread] for symbol in symbols], 1)
        edges = np.array(sorted(_edges([first, second], self._record)), np.int64)
        seen = [[witness.get(symbol, 2) for symbol in symbols] for witness in self._witnesses]
        blocks = [anchors, known := np.array(seen, np.int64).reshape(-1, len(symbols))]
        for axis, symbol in enumerate(symbols):
            turns = np.concatenate([edges, known[:, axis]]) if symbol in own else edges[:0]
            for rows, values in ((anchors, turns), (known, anchors[:, axis])):
                blocks.append(block := np.repeat(rows, len(values), 0))
                block[:, axis] = np.tile(values, len(rows))
        columns = dict(zip(symbols, np.concatenate(blocks).T))
        differ = self._on(first, columns) != self._on(second, columns)
        for symbol, column in columns.items():
            differ = differ & (symbol.low <= column) & (column <= symbol.high)
        for condition in self._conditions:
            differ = differ & self._on(condition, columns) if differ.any() else differ
        return not differ.any()

    def _with_roots(self, cases: dict[Symbol, Array]) -> dict[Symbol, Array]:
        """Add cases, found by bisection, at which comparisons with large numbers turn."""
        rows = {symbol: np.resize(column[::-1], _ROOT_CASES) for symbol, column in cases.items()}
        gaps = [
            gap
            for gap in dict.fromkeys(_gaps(self._conditions))
            if any(abs(number) > 100 for number in _constants([gap], self._record))
            and (len(cases) > 1 or not _is_bound(gap))
        ]
        for gap in gaps:
            symbols = list(dict.fromkeys(free_symbols(self._record, gap)))
            moved = self._random.integers(len(symbols) + 1, size=_ROOT_CASES)  # or none of them

            def at(size: Array, symbols: Any = symbols, moved: Array = moved) -> Any:
                for index, symbol in enumerate(symbols):
                    inside = size.clip(max(symbol.low, 0), min(symbol.high, 2**40))
                    rows[symbol] = np.where(moved == index, inside, rows[symbol]).astype(np.int64)
                return rows

            size = np.zeros(_ROOT_CASES, np.int64)
            start = self._on(gap, at(size)) >= 0
            for bit in reversed(range(20)):
                size += (1 << bit) * ((self._on(gap, at(size + (1 << bit))) >= 0) == start)
            at(size + self._random.integers(2, size=_ROOT_CASES))
        return {s: np.concatenate([cases[s], rows[s]]) for s in cases} if gaps else cases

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


def _is_bound(gap: SymbolicDim) -> bool:
    """Whether the dim is one symbol, or its negative, and a number."""
    terms = [(monomial, factor) for monomial, factor in gap.terms if monomial]
    return (
        len(terms) == 1 and len(m := terms[0][0]) == 1 and not m[0].args and abs(terms[0][1]) == 1
    )


def _gaps(conditions: Sequence[Condition]) -> Iterator[SymbolicDim]:
    """The dims that the conditions compare with 0."""
    for condition in conditions:
        yield from _gaps(condition.args) if condition.kind in ("and", "not") else condition.args


def bounds_one_symbol(condition: Condition) -> bool:
    return len(set(scalars.leaves(condition))) == 1 and all(map(_is_bound, _gaps([condition])))


def _as_ints(values: Array) -> Array:
    return np.nan_to_num(values).clip(-(2**62), 2**62).astype(np.int64)


def _edges(conditions: Sequence[Any], record: Record) -> set[int]:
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
