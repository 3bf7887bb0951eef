"""Python numbers that depend on the inputs: ints are dims, floats formulas and bools conditions."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from onnxsmith.ir import Dim, SymbolicDim, dims
from onnxsmith.ir.dims import Symbol


@dataclass(frozen=True)
class Formula:
    """One of `evaluation.FUNCTIONS`, as Python computes it: in double precision."""

    name: str
    args: tuple[Real, ...]


@dataclass(frozen=True)
class Datum(Formula):
    """A number that is read from a tensor. Nothing is known of it."""


class Computed(Symbol):
    """The symbol for a formula whose value is a whole number, such as `int(n * 0.7)`."""

    __slots__ = ("follows_from_symbols", "formula")

    def __init__(self, formula: Formula, low: float = -math.inf, high: float = math.inf) -> None:
        super().__init__("", low, high)
        self.formula = formula
        self.follows_from_symbols = all(isinstance(leaf, Symbol) for leaf in leaves(formula))


@dataclass(frozen=True)
class Comparison:
    """`gap == 0` or `gap >= 0`."""

    relation: Literal["==", ">="]
    gap: SymbolicDim


@dataclass(frozen=True)
class Not:
    condition: Comparison | And


@dataclass(frozen=True)
class And:
    parts: tuple[Condition, ...]


Condition: TypeAlias = Comparison | Not | And
Truth: TypeAlias = bool | Condition
Real: TypeAlias = Dim | float | Formula
Scalar: TypeAlias = Real | Truth
Leaf: TypeAlias = Symbol | Datum

# The scalars that are not plain numbers.
Varying: TypeAlias = SymbolicDim | Formula | Condition


def is_zero(dim: Dim) -> Truth:
    if (known := dims.equal(dim, 0)) is not None:
        return known
    low, high = dims.bounds(dim)
    if low == 0 or high == 0:  # one form for n == 0 and n < 1
        return is_nonnegative(-dim if low == 0 else dim)
    assert isinstance(dim, SymbolicDim)
    factor, constant = _common_factor(dim), dims.constant_term(dim)
    if constant % factor:
        return False
    gap = dim // (-factor if _leads_negative(dim) else factor)
    assert isinstance(gap, SymbolicDim)
    return Comparison("==", gap)


def is_nonnegative(dim: Dim) -> Truth:
    if (known := dims.less_equal(0, dim)) is not None:
        return known
    assert isinstance(dim, SymbolicDim)
    if _leads_negative(dim):
        return negation(is_nonnegative(-dim - 1))
    if (factor := _common_factor(dim)) > 1:
        return is_nonnegative(dim // factor)
    constant = dims.constant_term(dim)
    atom = dims.atom_of(dim - constant)
    if atom is not None and dims.divides_by_number(atom):  # x // b >= -c is x >= -c * b
        return is_nonnegative(atom.args[0] + constant * atom.args[1])
    return Comparison(">=", dim)


def opposite(condition: Condition) -> Condition:
    return condition.condition if isinstance(condition, Not) else Not(condition)


def negation(truth: Truth) -> Truth:
    return not truth if isinstance(truth, bool) else opposite(truth)


def conjuncts(truth: Truth) -> tuple[Truth, ...]:
    return truth.parts if isinstance(truth, And) else (truth,)


def conjunction(*truths: Truth) -> Truth:
    parts: dict[Condition, None] = {}
    for part in (part for truth in truths for part in conjuncts(truth)):
        if part is False or negation(part) in parts:
            return False
        if not isinstance(part, bool):
            parts[part] = None
    return And(tuple(parts)) if len(parts) > 1 else next(iter(parts), True)


def disjunction(*truths: Truth) -> Truth:
    return negation(conjunction(*map(negation, truths)))


def as_dim(truth: Truth) -> Dim:
    """1 where the condition holds, else 0."""
    match truth:
        case bool():
            return int(truth)
        case Not(condition):
            return 1 - as_dim(condition)
        case And(parts):
            return dims.minimum(*map(as_dim, parts))
    if truth.relation == "==":
        return dims.minimum(as_dim(is_nonnegative(truth.gap)), as_dim(is_nonnegative(-truth.gap)))
    return dims.minimum(1, dims.maximum(0, 1 + truth.gap))


def comparisons(condition: Condition) -> Iterator[Comparison]:
    match condition:
        case Not(inner):
            yield from comparisons(inner)
        case And(parts):
            for part in parts:
                yield from comparisons(part)
        case _:
            yield condition


def substitute(truth: Truth, values: dict[Symbol, Dim]) -> Truth:
    """The condition with dims in the place of symbols, and simplified again."""
    match truth:
        case bool():
            return truth
        case Not(condition):
            return negation(substitute(condition, values))
        case And(parts):
            return conjunction(*(substitute(part, values) for part in parts))
    gap = dims.substitute(truth.gap, values)
    return is_zero(gap) if truth.relation == "==" else is_nonnegative(gap)


def leaves(scalar: object) -> Iterator[Leaf]:
    """The symbols and the data that a scalar is written with. Other objects have none."""
    if isinstance(scalar, SymbolicDim):
        yield from scalar.symbols
    elif isinstance(scalar, Datum):
        yield scalar
    elif isinstance(scalar, Formula):
        for arg in scalar.args:
            yield from leaves(arg)
    elif isinstance(scalar, Condition):
        for comparison in comparisons(scalar):
            yield from comparison.gap.symbols


def derivation(symbol: Symbol) -> Formula | None:
    """The formula of a symbol that follows from other symbols, without any tensor's data."""
    is_derived = isinstance(symbol, Computed) and symbol.follows_from_symbols
    return symbol.formula if isinstance(symbol, Computed) and is_derived else None


def free_symbols(*scalars: object) -> list[Symbol]:
    """The symbols that settle the scalars: input axes, and whole numbers that come from data."""
    found: dict[Symbol, None] = {}
    for leaf in (leaf for scalar in scalars for leaf in leaves(scalar)):
        if isinstance(leaf, Symbol):
            formula = derivation(leaf)
            found.update(dict.fromkeys(free_symbols(formula) if formula else [leaf]))
    return list(found)


def _leads_negative(dim: SymbolicDim) -> bool:
    return dim.terms[-1][1] < 0


def _common_factor(dim: SymbolicDim) -> int:
    """What divides each term but the constant."""
    return math.gcd(*(coefficient for monomial, coefficient in dim.terms if monomial))
