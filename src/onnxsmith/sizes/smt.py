"""Asking Z3 whether conditions can hold. It is imported only when the algebra cannot tell."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import z3

from onnxsmith.ir import Dim, SymbolicDim, dims
from onnxsmith.ir.dims import Symbol
from onnxsmith.sizes import evaluation
from onnxsmith.sizes.answers import Answer, Outcome
from onnxsmith.sizes.monotone import monotone, steps
from onnxsmith.sizes.scalars import (
    And,
    Condition,
    Formula,
    Not,
    derivation,
    free_symbols,
    leaves,
)

# A limit on Z3's steps and not on time, so that every machine gives the same answers.
_RESOURCES = 400_000
_MOST_LEMMAS = 12
# A witness is run, so a small one is better, and one without sizes 0 and 1 is more telling.
_PREFERRED_RANGES = [(2, 1 << 6), (2, 1 << 10), (2, 1 << 13), (0, 1 << 13), (0, 1 << 20)]
_BINARY = {
    "min": "(ite (<= {0} {1}) {0} {1})",
    "max": "(ite (>= {0} {1}) {0} {1})",
    "broadcast": "(ite (= {0} 1) {1} {0})",
    # Z3 rounds down only for a positive divisor.
    "floordiv": "(ite (> {1} 0) (div {0} {1}) (ite (< {1} 0) (div (- {0}) (- {1})) {0}))",
}


def decide(conditions: Sequence[Condition]) -> Answer:
    problem = _Problem(conditions)
    answer = problem.solve()
    for low, high in _PREFERRED_RANGES if isinstance(answer, dict) else ():
        if isinstance(answer, dict) and all(low <= size <= high for size in answer.values()):
            break
        if isinstance(smaller := problem.solve(low, high), dict):
            return smaller
    return answer


class _Problem:
    """The conditions in SMT-LIB, with a constant for each atom.

    Z3 is not told how floats round. A computed symbol is a free one, unless it has few values,
    and a model that gets it wrong is refuted with a lemma.
    """

    def __init__(self, conditions: Sequence[Condition]) -> None:
        self._conditions = conditions
        self._names: dict[dims.Atom, str] = {}
        self._lines: list[str] = []
        self._context = z3.Context()  # its own, so that no earlier question bears on the answer
        for condition in conditions:
            self._assert(self._truth(condition))
        self._symbols = free_symbols(*conditions)
        for symbol in self._symbols:
            self._atom(symbol)

    def solve(self, low: float = -math.inf, high: float = math.inf) -> Answer:
        for _ in range(_MOST_LEMMAS):
            limits = [_between(self._names[symbol], low, high) for symbol in self._symbols]
            solver = z3.SimpleSolver(ctx=self._context)
            solver.set(rlimit=_RESOURCES)
            solver.from_string("\n".join([*self._lines, *(f"(assert {x})" for x in limits)]))
            verdict = solver.check()
            if verdict != z3.sat:
                return Outcome.IMPOSSIBLE if verdict == z3.unsat else Outcome.UNKNOWN
            model = solver.model()
            case = {
                symbol: model.eval(z3.Int(self._names[symbol], self._context), True).as_long()
                for symbol in self._symbols
            }
            if all(evaluation.holds(each, evaluation.at(case)) for each in self._conditions):
                return case
            self._add_lemmas(case)
        return Outcome.UNKNOWN

    def _add_lemmas(self, case: dict[Symbol, int]) -> None:
        """Say what each computed symbol really is in this case, and what follows for others."""
        value_of = evaluation.at(case)
        for atom, name in list(self._names.items()):
            if not (isinstance(atom, Symbol) and (formula := derivation(atom))):
                continue
            value = _number(evaluation.size(atom.dim, value_of))
            if function := monotone(formula):
                size = evaluation.size(function.size, value_of)
                rises = function.at(function.first) <= function.at(function.last)
                term, at = self._dim(function.size), _number(size)
                for side, relation in zip((">=", "<="), (">=", "<=") if rises else ("<=", ">=")):
                    if size >= function.first:
                        inside = f"(>= {term} {_number(function.first)})"
                        premise = f"(and {inside} ({side} {term} {at}))"
                        self._assert(f"(=> {premise} ({relation} {name} {value}))")
            same = [
                f"(= {self._dim(size)} {_number(evaluation.size(size, value_of))})"
                for size in _sizes_in(formula)
            ]
            self._assert(f"(=> (and true {' '.join(same)}) (= {name} {value}))")

    def _assert(self, text: str) -> None:
        self._lines.append(f"(assert {text})")

    def _truth(self, condition: Condition) -> str:
        if isinstance(condition, Not):
            return f"(not {self._truth(condition.condition)})"
        if isinstance(condition, And):
            return f"(and {' '.join(map(self._truth, condition.parts))})"
        return f"({'=' if condition.relation == '==' else '>='} {self._dim(condition.gap)} 0)"

    def _dim(self, dim: Dim) -> str:
        if not isinstance(dim, SymbolicDim):
            return _number(dim)
        terms = [
            f"(* {_number(coefficient)} {' '.join(map(self._atom, monomial)) or 1})"
            for monomial, coefficient in dim.terms
        ]
        return f"(+ 0 {' '.join(terms)})"

    def _atom(self, atom: dims.Atom) -> str:
        if atom in self._names:
            return self._names[atom]
        name = self._names[atom] = f"a{len(self._names)}"
        self._lines.append(f"(declare-const {name} Int)")
        if isinstance(atom, Symbol):
            self._define_symbol(atom, name)
        elif dims.divides_by_number(atom):
            whole, divisor = map(self._dim, atom.args)
            self._assert(f"(<= 0 (- {whole} (* {divisor} {name})) (- {divisor} 1))")
        else:
            value = functools.reduce(_BINARY[atom.name].format, map(self._dim, atom.args))
            self._assert(f"(= {name} {value})")
        return name

    def _define_symbol(self, symbol: Symbol, name: str) -> None:
        low, high = max(symbol.low, -dims.INT64_MAX - 1), min(symbol.high, dims.INT64_MAX)
        self._assert(_between(name, low, high))
        formula = derivation(symbol)
        function = monotone(formula) if formula else None
        if function and (table := steps(function)):
            size = self._dim(function.size)
            ends = [*(start - 1 for start, _ in table[1:]), function.last]
            for (start, value), end in zip(table, ends):
                whole = _number(evaluation.as_whole(symbol, value))
                self._assert(f"(=> {_between(size, start, end)} (= {name} {whole}))")


def _sizes_in(formula: Formula) -> list[SymbolicDim]:
    return [leaf.dim for leaf in leaves(formula) if isinstance(leaf, Symbol)]


def _number(number: int) -> str:
    return str(number) if number >= 0 else f"(- {-number})"


def _between(term: str, low: float, high: float) -> str:
    if math.isinf(low):
        return "true"
    return f"(<= {_number(int(low))} {term} {_number(int(high))})"
