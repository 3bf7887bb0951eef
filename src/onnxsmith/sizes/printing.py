"""Scalars as people write them: `h % 8 == 0`, where the normal form has `8*(h//8) >= h`."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable
from dataclasses import replace

from onnxsmith.ir import Dim, SymbolicDim, dims
from onnxsmith.sizes.scalars import (
    And,
    Comparison,
    Condition,
    Datum,
    Formula,
    Leaf,
    Not,
    Scalar,
    derivation,
    opposite,
)

_OPERATORS = {"add": ast.Add, "sub": ast.Sub, "mul": ast.Mult, "truediv": ast.Div, "pow": ast.Pow}
_RELATIONS = {"eq": ast.Eq, "ge": ast.GtE, "gt": ast.Gt}
# By a comparison's relation, and whether it is negated.
_SIGNS = {
    ("==", False): (ast.Eq, operator.eq),
    ("==", True): (ast.NotEq, operator.ne),
    (">=", False): (ast.GtE, operator.ge),
    (">=", True): (ast.Lt, operator.lt),
}


def format_scalar(scalar: Scalar, name_of: Callable[[Leaf], str] = str) -> str:
    """Python for the scalar. `name_of` names input axes, and what comes from data."""
    return ast.unparse(_Printer(name_of).tree(scalar))


class _Printer:
    def __init__(self, name_of: Callable[[Leaf], str]) -> None:
        self._name_of = name_of

    def tree(self, scalar: Scalar) -> ast.expr:
        if isinstance(scalar, Condition):
            return self._condition(scalar)
        if isinstance(scalar, Datum):
            return ast.Name(self._name_of(scalar))
        if isinstance(scalar, Formula):
            return self._formula(scalar)
        return self._dim(scalar) if isinstance(scalar, SymbolicDim) else ast.Constant(scalar)

    def _formula(self, formula: Formula) -> ast.expr:
        args = [self.tree(arg) for arg in formula.args]
        if formula.name in _OPERATORS:
            return ast.BinOp(args[0], _OPERATORS[formula.name](), args[1])
        if formula.name in _RELATIONS:
            return ast.Compare(args[0], [_RELATIONS[formula.name]()], [args[1]])
        if formula.name == "neg":
            return ast.UnaryOp(ast.USub(), args[0])
        return args[0] if formula.name == "float" else ast.Call(ast.Name(formula.name), args, [])

    def _condition(self, condition: Condition) -> ast.expr:
        match condition:
            case And(parts):
                return ast.BoolOp(ast.And(), [self._condition(part) for part in parts])
            case Not(And(parts)):
                return ast.BoolOp(ast.Or(), [self._condition(opposite(part)) for part in parts])
            case Not(Comparison() as comparison):
                return self._comparison(comparison, negated=True)
        assert isinstance(condition, Comparison)
        return self._comparison(condition, negated=False)

    def _comparison(self, comparison: Comparison, negated: bool) -> ast.expr:
        gap = comparison.gap
        sign, test = _SIGNS[comparison.relation, negated]
        flag = dims.atom_of(gap + 1)
        if isinstance(flag, dims.Symbol) and (flag.low, flag.high) == (0, 1) and flag.anonymous:
            return ast.UnaryOp(ast.Not(), self._atom(flag)) if negated else self._atom(flag)
        if found := self._on_remainder(gap, test):
            return found
        left: Dim = 0
        if split := _remainder_in(gap):  # it goes on the left, whole
            _, factor, rest = split
            if factor < 0 and comparison.relation == ">=":
                return self._comparison(replace(comparison, gap=_symbolic(-gap - 1)), not negated)
            if factor < 0:
                return self._comparison(replace(comparison, gap=_symbolic(-gap)), negated)
            left = gap - rest
        others = gap - left
        if isinstance(others, SymbolicDim):
            left += sum(_term(each, factor) for each, factor in others.terms if each and factor > 0)
        return ast.Compare(self.tree(left), [sign()], [self.tree(left - gap)])

    def _on_remainder(self, gap: SymbolicDim, test: Callable[[int, int], bool]) -> ast.expr | None:
        """`x % b == r` or `x % b != r`, if the comparison says just that."""
        if not (split := _remainder_in(gap)):
            return None
        atom, factor, rest = split
        whole, divisor = atom.args
        if not isinstance(rest, int) or not isinstance(divisor, int):
            return None
        # The test is linear, so the remainders that differ from the most are at an end or a root.
        telling = {0, 1, divisor - 2, divisor - 1, divisor // 2, -rest // factor}
        remainders = sorted(r for r in telling if 0 <= r < divisor)
        passing = [r for r in remainders if test(factor * r + rest, 0)]
        failing = [r for r in remainders if r not in passing]
        if len(passing) != 1 and len(failing) != 1:
            return None
        sign, (remainder,) = (ast.Eq, passing) if len(passing) == 1 else (ast.NotEq, failing)
        shift = dims.constant_term(whole)
        left = ast.BinOp(self.tree(whole - shift), ast.Mod(), ast.Constant(divisor))
        return ast.Compare(left, [sign()], [ast.Constant((remainder - shift) % divisor)])

    def _dim(self, dim: Dim) -> ast.expr:
        terms: list[tuple[int, list[ast.expr]]] = []
        while isinstance(dim, SymbolicDim) and (split := _remainder_in(dim)):
            atom, factor, dim = split
            whole, divisor = map(self.tree, atom.args)
            terms.append((factor, [ast.BinOp(whole, ast.Mod(), divisor)]))
        for monomial, factor in dim.terms if isinstance(dim, SymbolicDim) else [((), dim)]:
            if factor:
                terms.append((factor, [self._atom(atom) for atom in monomial]))
        terms.sort(key=lambda term: (term[0] < 0, not term[1]))
        total: ast.expr | None = None
        for factor, trees in terms:
            if abs(factor) != 1 or not trees:
                trees.insert(0, ast.Constant(abs(factor)))
            term = functools.reduce(lambda a, b: ast.BinOp(a, ast.Mult(), b), trees)
            if total is None:
                total = term if factor > 0 else ast.UnaryOp(ast.USub(), term)
            else:
                total = ast.BinOp(total, ast.Add() if factor > 0 else ast.Sub(), term)
        return total or ast.Constant(0)

    def _atom(self, atom: dims.Atom) -> ast.expr:
        if isinstance(atom, dims.Symbol):
            formula = derivation(atom)
            return self._formula(formula) if formula else ast.Name(self._name_of(atom))
        args = [self.tree(arg) for arg in atom.args]
        if atom.name == "floordiv":
            return ast.BinOp(args[0], ast.FloorDiv(), args[1])
        return ast.Call(ast.Name(atom.name), args, [])


def _symbolic(dim: Dim) -> SymbolicDim:
    assert isinstance(dim, SymbolicDim)
    return dim


def _term(monomial: dims.Monomial, factor: int) -> Dim:
    return dims.product(atom.dim for atom in monomial) * factor


def _remainder_in(dim: SymbolicDim) -> tuple[dims.Atom, int, Dim] | None:
    """An atom `x // b`, with the `factor` and the shorter `rest` of `factor * (x % b) + rest`."""
    for monomial, coefficient in dim.terms:
        for atom in monomial:
            if isinstance(atom, dims.Symbol) or atom.name != "floordiv":
                continue
            whole, divisor = atom.args
            factor = dims.divide_exactly(-_term(monomial, coefficient), atom.dim * divisor)
            if isinstance(factor, int):
                rest = dim - factor * (whole - atom.dim * divisor)
                if _length(rest) < _length(dim) - 1:
                    return atom, factor, rest
    return None


def _length(dim: Dim) -> int:
    return sum(bool(monomial) for monomial, _ in dim.terms) if isinstance(dim, SymbolicDim) else 0
