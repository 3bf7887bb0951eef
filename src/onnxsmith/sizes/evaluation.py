"""The value of a scalar: exactly as Python has it for one case, or quickly for many."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from onnxsmith.ir import Dim, SymbolicDim, dims
from onnxsmith.ir.dims import Symbol
from onnxsmith.ir.tensors import Array
from onnxsmith.sizes.scalars import (
    And,
    Comparison,
    Datum,
    Formula,
    Leaf,
    Not,
    Real,
    Scalar,
    Truth,
    derivation,
)

Sizes: TypeAlias = Mapping[Symbol, int]
LeafValues: TypeAlias = Callable[[Leaf], float]


class Function(NamedTuple):
    exact: Callable[..., float]
    on_arrays: Callable[..., Array]


_IN_MATH = ["sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh"]
_IN_MATH += ["asin", "acos", "atan", "floor", "ceil", "pow"]
_IN_OPERATOR = ["add", "sub", "mul", "truediv", "neg", "abs", "eq", "ge", "gt"]
FUNCTIONS: dict[str, Function] = {
    "float": Function(float, np.asarray),
    "round": Function(round, np.round),
    "min": Function(min, np.minimum),
    "max": Function(max, np.maximum),
    **{name: Function(getattr(math, name), getattr(np, name)) for name in _IN_MATH},
    **{name: Function(getattr(operator, name), getattr(operator, name)) for name in _IN_OPERATOR},
}

# Python rejects a divisor of 0, so any value will do for it, as long as the solver has the same.
_ATOMS: dict[str, Callable[[int, int], int]] = {
    "floordiv": lambda a, b: a // (b or 1),
    "min": min,
    "max": max,
    "broadcast": lambda a, b: b if a == 1 else a,
}
_ATOMS_ON_ARRAYS: dict[str, Callable[[Array, Array], Array]] = {
    "floordiv": lambda a, b: a // np.where(b == 0, 1, b),
    "min": np.minimum,
    "max": np.maximum,
    "broadcast": lambda a, b: np.where(a == 1, b, a),
}


def apply(name: str, *args: float) -> float:
    """A function's value. Where Python would raise, it is infinite or NaN."""
    try:
        return float(FUNCTIONS[name].exact(*args))
    except OverflowError:
        return math.copysign(math.inf, args[0]) if name != "pow" else math.inf
    except (ValueError, ZeroDivisionError):
        return math.nan


def as_whole(symbol: Symbol, value: float) -> int:
    """The value of a computed symbol's formula, as a number that the symbol can have."""
    value = 0 if math.isnan(value) else value
    return int(min(max(value, symbol.low, -dims.INT64_MAX), symbol.high, dims.INT64_MAX))


def size(dim: Dim, value_of: LeafValues) -> int:
    if not isinstance(dim, SymbolicDim):
        return dim
    total = 0
    for monomial, term in dim.terms:
        for atom in monomial:
            if not isinstance(atom, Symbol):
                args = [size(arg, value_of) for arg in atom.args]
                term *= functools.reduce(_ATOMS[atom.name], args)
            elif formula := derivation(atom):
                term *= as_whole(atom, real(formula, value_of))
            else:
                term *= int(value_of(atom))
        total += term
    return total


def real(number: Real, value_of: LeafValues) -> float:
    if isinstance(number, Datum):
        return value_of(number)
    if isinstance(number, Formula):
        return apply(number.name, *(real(arg, value_of) for arg in number.args))
    return size(number, value_of) if isinstance(number, SymbolicDim) else number


def holds(truth: Truth, value_of: LeafValues) -> bool:
    match truth:
        case Not(condition):
            return not holds(condition, value_of)
        case And(parts):
            return all(holds(part, value_of) for part in parts)
        case Comparison(relation, gap):
            return size(gap, value_of) == 0 if relation == "==" else size(gap, value_of) >= 0
    return truth


def number(scalar: Scalar, value_of: LeafValues) -> float:
    """The int, float or bool that a scalar is, given the values of its leaves."""
    if isinstance(scalar, Comparison | Not | And):
        return holds(scalar, value_of)
    return real(scalar, value_of)


def at(sizes: Sizes) -> LeafValues:
    """The values of leaves at these sizes. A float from data is taken for 1."""
    return lambda leaf: sizes[leaf] if isinstance(leaf, Symbol) else 1.0


class Columns:
    """Values in many cases at once. They may overflow, so they suggest and never prove."""

    def __init__(self, column_of: Callable[[Symbol], Array]) -> None:
        self._column_of = column_of
        self._atoms: dict[dims.Atom, Array] = {}

    def of(self, scalar: Scalar) -> Array:
        with np.errstate(all="ignore"):
            return self._values(scalar)

    def _values(self, scalar: Scalar) -> Array:
        match scalar:
            case SymbolicDim():
                total = np.zeros((), np.int64)
                for monomial, coefficient in scalar.terms:
                    factors = map(self._atom, monomial)
                    total = total + math.prod(factors, start=self._values(coefficient))
                return total
            case Datum():
                return np.ones(())
            case Formula(name, args):
                floats = [self._values(arg).astype(np.float64) for arg in args]
                return np.asarray(FUNCTIONS[name].on_arrays(*floats))
            case Not(condition):
                return np.logical_not(self._values(condition))
            case And(parts):
                return functools.reduce(np.logical_and, map(self._values, parts))
            case Comparison(relation, gap):
                return self._values(gap) == 0 if relation == "==" else self._values(gap) >= 0
            case int():
                return np.asarray(min(max(scalar, -dims.INT64_MAX), dims.INT64_MAX))
        return np.asarray(scalar)

    def _atom(self, atom: dims.Atom) -> Array:
        if atom not in self._atoms:
            if not isinstance(atom, Symbol):
                args = map(self._values, atom.args)
                self._atoms[atom] = functools.reduce(_ATOMS_ON_ARRAYS[atom.name], args)
            elif formula := derivation(atom):
                values = np.nan_to_num(self._values(formula).astype(np.float64))
                inside = values.clip(max(atom.low, -(2**62)), min(atom.high, 2**62))
                self._atoms[atom] = inside.astype(np.int64)
            else:
                self._atoms[atom] = self._column_of(atom)
        return self._atoms[atom]
