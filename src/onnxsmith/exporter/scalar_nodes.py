"""The nodes that compute a trace's Python numbers: its sizes, formulas and conditions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, MutableMapping

import numpy as np

from onnxsmith.exporter.operators.support.dtypes import cast
from onnxsmith.ir import DataType, Dim, SymbolicDim, Value, dims
from onnxsmith.ops import current_builder, op
from onnxsmith.sizes import evaluation, formulas, scalars
from onnxsmith.sizes.monotone import monotone, steps
from onnxsmith.sizes.scalars import And, Computed, Condition, Datum, Formula, Not, Real

INT64, FLOAT, DOUBLE = DataType.INT64, DataType.FLOAT, DataType.DOUBLE
# The other functions of formulas have operators of their own names.
_OPERATORS = {
    "float": "Identity",
    "truediv": "Div",
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
}
_CORRECTLY_ROUNDED = {"add", "sub", "mul", "truediv", "sqrt", "neg", "float", "min", "max"}
_LOGARITHMS = {"log2": 2.0, "log10": 10.0}


class ScalarNodes:
    """`element` gives the tensor of rank 0 that a datum is read from. `made` keeps what the graph
    being built can see."""

    def __init__(
        self, element: Callable[[Datum], Value], made: Callable[[], MutableMapping[object, Value]]
    ) -> None:
        self._element, self._made = element, made

    def size(self, dim: Dim) -> Dim:
        """Make sure that the builder can compute the dim."""
        for symbol in dims.symbols_of(dim):
            if isinstance(symbol, Computed) and symbol not in self._made():
                self._made()[symbol] = scalar = op.Cast(self._whole(symbol), to=INT64)
                scalar.symbolic = (symbol.dim,)
                current_builder().sizes.define(symbol.dim, scalar)
        return dim

    def real(self, number: Real, dtype: DataType = DOUBLE) -> Value:
        if not isinstance(number, Formula):
            return cast(number if isinstance(number, float) else self.size(number), dtype)
        if isinstance(number, Datum):
            return cast(self._element(number), dtype)
        if (key := (number, dtype)) not in self._made():
            args = [self.real(arg, dtype) for arg in number.args]
            if number.name in _LOGARITHMS:
                self._made()[key] = _logarithm(args[0], _LOGARITHMS[number.name])
            else:
                operator = getattr(op, _OPERATORS.get(number.name, number.name.title()))
                self._made()[key] = operator(*args)
        return self._made()[key]

    def truth(self, condition: Condition) -> Value:
        if isinstance(condition, And):
            return functools.reduce(op.And, map(self.truth, condition.parts))
        comparison = condition.condition if isinstance(condition, Not) else condition
        if isinstance(comparison, And):
            opposites = map(scalars.opposite, comparison.parts)
            return functools.reduce(op.Or, map(self.truth, opposites))
        constant = dims.constant_term(comparison.gap)
        size = cast(self.size(comparison.gap - constant), INT64)
        if comparison.relation == ">=":
            return (op.Less if comparison is not condition else op.GreaterOrEqual)(size, -constant)
        equal = op.Equal(size, -constant)
        return equal if comparison is condition else op.Not(equal)

    def _whole(self, symbol: Computed) -> Value:
        formula = symbol.formula
        if isinstance(formula, Datum):
            return self._element(formula)
        if (function := monotone(formula)) and (table := steps(function)):
            starts = np.array([start for start, _ in table[1:]])
            values = np.array([evaluation.as_whole(symbol, value) for _, value in table])
            passed = op.GreaterOrEqual(cast(self.size(function.size), INT64), starts)
            return op.Gather(values, op.ReduceSum(cast(passed, INT64), keepdims=0))
        if formula.name == "floor" and (square := _under_a_root(formula.args[0])) is not None:
            return _integer_root(cast(self.size(square), INT64))
        exact = formula.name in ("eq", "ge", "gt") and all(map(self._is_float32, formula.args))
        return self.real(formula, FLOAT if exact else DOUBLE)

    def _is_float32(self, number: Real) -> bool:
        if isinstance(number, Datum):
            return self._element(number).dtype != DOUBLE
        return isinstance(number, int | float) and _fits_float32(number)

    def is_accurate_in_float32(self, number: Real, exactly: bool) -> bool:
        """Whether float32 gives the formula's rounded value, `exactly` or but for a last digit."""
        if isinstance(number, SymbolicDim) or self._is_float32(number):
            return True
        if not isinstance(number, Formula):
            return not exactly and 1e-12 < abs(number) < 1e12
        if isinstance(number, Datum):
            return False
        is_one_step = all(isinstance(x, SymbolicDim) or self._is_float32(x) for x in number.args)
        if is_one_step and number.name in _CORRECTLY_ROUNDED:
            return True
        if exactly or not _is_well_conditioned(number):
            return False
        return all(self.is_accurate_in_float32(arg, exactly) for arg in number.args)


def _fits_float32(number: float) -> bool:
    return abs(number) < 1e38 and float(np.float32(number)) == number


def _is_well_conditioned(formula: Formula) -> bool:
    """Whether the function neither cancels digits nor magnifies its arguments' rounding."""
    first, last = formula.args[0], formula.args[-1]
    if any(isinstance(leaf, Datum) for leaf in scalars.leaves(formula)):
        return False  # a product of data may leave the range of float32
    if formula.name == "add":
        return all(map(formulas.is_nonnegative, formula.args))
    if formula.name == "pow":
        return isinstance(last, int | float) and abs(last) <= 2
    if formula.name.startswith("log"):
        return isinstance(first, SymbolicDim)
    return formula.name in ("mul", "truediv", "sqrt", "neg", "abs", "float", "min", "max")


def _logarithm(x: Value, base: float) -> Value:
    """As Python's, which is exact for a power of the base."""
    rough = op.Log(x) / math.log(base)
    whole = op.Round(rough)
    return op.Where(op.Equal(op.Pow(cast(base, x.dtype), whole), x), whole, rough)


def _under_a_root(number: Real) -> SymbolicDim | None:
    if not isinstance(number, Formula):
        return None
    if number.name != "sqrt" and (number.name, number.args[-1]) != ("pow", 0.5):
        return None
    inner = number.args[0]
    inner = inner.args[0] if isinstance(inner, Formula) and inner.name == "float" else inner
    return inner if isinstance(inner, SymbolicDim) else None


def _integer_root(square: Value) -> Value:
    """One step of Newton's method from float32's root lands on the answer, or one above it."""
    guess = op.Max(cast(op.Sqrt(cast(square, FLOAT)), INT64), 1)
    root = op.Div(guess + op.Div(square, guess), 2)
    return root - cast(op.Greater(root * root, square), INT64)
