"""Python numbers that depend on the inputs: ints are dims, floats formulas and bools conditions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from onnxsmith.ir import Dim, SymbolicDim, dims
from onnxsmith.ir.dims import Symbol

# Each function of a formula: its ONNX operator, and how NumPy computes it.
FUNCTIONS: dict[str, tuple[str, Callable[..., Any]]] = {
    "float": ("Identity", np.float64),
    "truediv": ("Div", np.true_divide),
    "min": ("Min", np.minimum),
    "max": ("Max", np.maximum),
    "eq": ("Equal", np.equal),
    "ge": ("GreaterOrEqual", np.greater_equal),
    "gt": ("Greater", np.greater),
    **{name: (name.title(), getattr(operator, name)) for name in ("add", "sub", "mul", "neg")},
    **{
        name: (name.title(), getattr(np, name))
        for name in (
            *("pow", "abs", "floor", "ceil", "round", "sqrt", "exp", "log"),
            *("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan"),
        )
    },
}
_DIM_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floordiv": lambda a, b: a // np.where(b == 0, 1, b),
    "min": np.minimum,
    "max": np.maximum,
    "broadcast": lambda a, b: np.where(a == 1, b, a),
}


@dataclass(frozen=True)
class Formula:
    """One of `FUNCTIONS`, in double precision, or the "item" of a recorded tensor."""

    name: str
    args: tuple[Any, ...]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.args))})"


@dataclass(frozen=True)
class Condition:
    """`dim == 0`, `dim >= 0`, or the "not" or the "and" of other conditions."""

    kind: str
    args: tuple[Any, ...]

    def __str__(self) -> str:
        return self._text(False)

    def _text(self, negated: bool) -> str:
        if self.kind == "not":
            return self.args[0]._text(not negated)
        if self.kind == "and":
            parts = [arg._text(negated) for arg in self.args]
            return (" or " if negated else " and ").join(
                f"({part})" if " or " in part or " and " in part else part for part in parts
            )
        terms = self.args[0].terms
        left = sum((dims.product(a.dim for a in m) * c for m, c in terms if m and c > 0), 0)
        sign = {"==": "!=", ">=": "<"}[self.kind] if negated else self.kind
        return f"{left} {sign} {left - self.args[0]}"


Truth: TypeAlias = bool | Condition
Scalar: TypeAlias = Dim | float | Formula | Truth


def is_zero(dim: Dim) -> Truth:
    if (known := dims.equal(dim, 0)) is not None:
        return known
    low, high = dims.bounds(dim)
    if low == 0 or high == 0:  # one spelling for n == 0 and n < 1
        return is_nonnegative(-dim if low == 0 else dim)
    return Condition("==", (-dim if _leads_negative(dim) else dim,))


def is_nonnegative(dim: Dim) -> Truth:
    if (known := dims.less_equal(0, dim)) is not None:
        return known
    if _leads_negative(dim):
        return negation(Condition(">=", (-dim - 1,)))
    return Condition(">=", (dim,))


def negation(truth: Truth) -> Truth:
    if isinstance(truth, bool):
        return not truth
    return truth.args[0] if truth.kind == "not" else Condition("not", (truth,))


def conjunction(*truths: Truth) -> Truth:
    parts = tuple(dict.fromkeys(truth for truth in truths if truth is not True))
    if any(part is False or negation(part) in parts for part in parts):
        return False
    return Condition("and", parts) if len(parts) > 1 else parts[0] if parts else True


def as_dim(truth: Truth) -> Dim:
    """1 where the condition holds, else 0."""
    if isinstance(truth, bool):
        return int(truth)
    if truth.kind == "not":
        return 1 - as_dim(truth.args[0])
    if truth.kind == "and":
        return dims.minimum(*map(as_dim, truth.args))
    dim = truth.args[0]
    return dims.minimum(1, dims.maximum(0, 1 + (dim if truth.kind == ">=" else -dim * dim)))


def leaves(scalar: Any) -> Iterator[Any]:
    """The symbols, and the recorded tensors, that a scalar is written with."""
    if isinstance(scalar, SymbolicDim):
        yield from scalar.symbols
    elif isinstance(scalar, Formula) and scalar.name == "item":
        yield scalar.args[0]
    elif isinstance(scalar, Formula | Condition):
        for arg in scalar.args:
            yield from leaves(arg)


def evaluate(scalar: Any, value_of: Callable[[Any], Any]) -> Any:
    """The scalar's value, given those of its leaves. They may be arrays of many cases."""
    if isinstance(scalar, SymbolicDim):
        total = 0
        for monomial, term in scalar.terms:
            for atom in monomial:
                if isinstance(atom, Symbol):
                    term = term * value_of(atom)
                else:
                    args = [evaluate(arg, value_of) for arg in atom.args]
                    term = term * functools.reduce(_DIM_FUNCTIONS[atom.name], args)
            total = total + term
        return total
    if not isinstance(scalar, Formula | Condition):
        return scalar
    if isinstance(scalar, Formula) and scalar.name == "item":
        return value_of(scalar.args[0])
    args = [evaluate(arg, value_of) for arg in scalar.args]
    if isinstance(scalar, Formula):
        with np.errstate(all="ignore"):
            return FUNCTIONS[scalar.name][1](*map(np.float64, args))
    if scalar.kind == "and":
        return functools.reduce(np.logical_and, args)
    if scalar.kind == "not":
        return np.logical_not(args[0])
    return args[0] == 0 if scalar.kind == "==" else args[0] >= 0


def number(scalar: Any, value_of: Callable[[Any], Any]) -> Any:
    """As `evaluate`, for one case, as a Python number."""
    with np.errstate(over="ignore"):  # sampled sizes can be huge
        value = evaluate(scalar, value_of)
    return value.item() if isinstance(value, np.generic | np.ndarray) else value


def _leads_negative(dim: Dim) -> bool:
    return isinstance(dim, SymbolicDim) and dim.terms[-1][1] < 0
