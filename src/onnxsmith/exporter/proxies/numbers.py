"""Our scalars as torch's SymInt, SymFloat and SymBool.

Torch lets any object stand behind those. With ours there, sizes are the same algebra as in the
graph, SymPy is never loaded, and each question that Python asks about a size reaches the tracer.
"""

# `ScalarNode` is a `SymNode` in name only: one method of ours stands for several of torch's.
# mypy: disable-error-code="assignment, override"

from __future__ import annotations

import builtins
import functools
import math
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from onnxsmith.exporter.proxies.listener import active_listener, current_listener
from onnxsmith.exporter.torch_internals import SymNode, torch
from onnxsmith.exporter.trace.entries import Item
from onnxsmith.ir import Dim, SymbolicDim, dims
from onnxsmith.sizes import scalars
from onnxsmith.sizes.evaluation import FUNCTIONS
from onnxsmith.sizes.formulas import (
    Formulas,
    Relation,
    Rounding,
    formula,
    is_float,
    possible_errors,
)
from onnxsmith.sizes.printing import format_scalar
from onnxsmith.sizes.scalars import (
    And,
    Comparison,
    Condition,
    Formula,
    Not,
    Real,
    Scalar,
    Truth,
    conjunction,
    negation,
)

Size: TypeAlias = int | torch.SymInt
Number: TypeAlias = int | float | torch.SymInt | torch.SymFloat | torch.SymBool

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
PLAIN_EXAMPLES = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
_KINDS = {SymbolicDim: int, Formula: float, Item: float, Comparison: bool, Not: bool, And: bool}
_HUGE = 1 << 36
_WRAPPERS = {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}


def to_torch(scalar: object) -> Any:
    """A symbolic scalar as torch's number of its kind. All else stays as it is."""
    kind = _KINDS.get(type(scalar))
    return _WRAPPERS[kind](ScalarNode(scalar)) if kind else scalar


def from_torch(value: object) -> Any:
    return value.node.scalar if isinstance(value, SYMBOLIC) else value


class _Environment:
    """Answers what torch would ask of a ShapeEnv, without ever assuming anything."""

    def evaluate_sym_node(
        self, node: ScalarNode, *_: object, fallback_value: bool | None = None, **__: object
    ) -> bool:
        return node.guard_bool() if fallback_value is None else node.known_or(fallback_value)

    def _maybe_evaluate_static(self, scalar: object, **_: object) -> object:
        return None if type(scalar) in _KINDS else scalar


class ScalarNode(SymNode):
    shape_env = _Environment()
    hint = _hint = fx_node = None

    def __init__(self, scalar: Any) -> None:
        self.scalar = self._expr = scalar
        kind = _KINDS.get(type(scalar))
        self.pytype, self.constant = kind or type(scalar), None if kind else scalar

    @property
    def expr(self) -> object:
        return self.scalar

    def str(self) -> builtins.str:
        return format_scalar(self.scalar)

    __str__ = __repr__ = str

    def _graph_repr(self) -> builtins.str:
        """What `str` and `repr` give for the number."""
        return self.formatted("")

    def formatted(self, spec: builtins.str) -> builtins.str:
        number = self.constant
        if number is None and (listener := active_listener.get()):
            number = listener.watcher.number_for_text(self.scalar)
        return self.str() if number is None else format(number, spec)

    def clone(self) -> ScalarNode:
        return self

    def has_hint(self) -> bool:
        return self.constant is not None

    def is_nested_int(self) -> bool:
        return False

    def maybe_as_int(self) -> Any:
        return self.constant

    def wrap_int(self, number: float) -> ScalarNode:
        return ScalarNode(number)

    wrap_float = wrap_bool = wrap_int

    def guard_bool(self, *_: object) -> bool:
        if self.constant is not None:
            return bool(self.constant)
        return current_listener().sizes.decide(self.scalar)

    def guard_int(self, *_: object) -> float:
        if self.constant is not None:
            return self.constant
        return current_listener().watcher.plain_number(self.scalar)

    bool_ = guard_size_oblivious = guard_bool
    int_ = guard_float = guard_int

    def known_or(self, default: bool) -> bool:
        if self.constant is not None:
            return bool(self.constant)
        return (
            listener.sizes.answer(self.scalar, default)
            if (listener := active_listener.get())
            else default
        )

    def guard_or_false(self, *_: object) -> bool:
        return self.known_or(False)

    def guard_or_true(self, *_: object) -> bool:
        return self.known_or(True)

    def statically_known_true(self, *_: object) -> bool:
        return bool(self.constant)

    def expect_true(self, *_: object) -> bool:
        if self.constant is not None:
            return bool(self.constant)
        return current_listener().sizes.expect(self.scalar)

    def sym_sum(self, nodes: Iterable[ScalarNode]) -> ScalarNode:
        return ScalarNode(sum(node.scalar for node in nodes))

    def round(self, digits: int | None = None) -> ScalarNode:
        if digits is not None:
            return ScalarNode(round(self.guard_float(), digits))
        return ScalarNode(_whole("round", self.scalar))

    def _layout_unknown(self, *_: object) -> ScalarNode:
        return ScalarNode(False)

    is_contiguous = is_non_overlapping_and_dense = _layout_unknown
    is_channels_last_contiguous_2d = is_channels_last_contiguous_3d = _layout_unknown
    is_channels_last_strides_2d = is_channels_last_strides_3d = _layout_unknown


def math_function(name: str, *args: Scalar) -> Real:
    """A function of `math`. It gives NaN or infinity for an error, which none may catch."""
    result = formula(name, *args)
    if isinstance(result, Formula) and (listener := active_listener.get()):
        for error in possible_errors(result):
            listener.watcher.check_failure(error, name)
    return result


def _arithmetic(name: str, on_dims: Callable[..., Dim]) -> Callable[..., Real]:
    return lambda *args: formula(name, *args) if is_float(*args) else on_dims(*args)


def _comparison(relation: Relation) -> Callable[[Scalar, Scalar], Truth]:
    def compare(a: Scalar, b: Scalar) -> Truth:
        listener = active_listener.get()
        return (listener.sizes.formulas if listener else Formulas()).compare(relation, a, b)

    return compare


def _whole(rounding: Rounding, value: Real) -> Dim:
    return current_listener().sizes.formulas.whole(rounding, value)


def _product(a: Dim, b: Dim) -> Dim:
    """Sizes alone stay within an int64. With a huge factor, as in a hash, they need not."""
    for factor, other in ((a, b), (b, a)):
        if isinstance(factor, int) and abs(factor) >= _HUGE and (listener := active_listener.get()):
            listener.sizes.limit(dims.maximum(other, -other), 2**62 // abs(factor))
    return a * b


def _power(base: Any, exponent: Any) -> Any:
    """Python's power has no limit. The graph's is an int64, and on the way there a float64."""
    sizes = current_listener().sizes
    if isinstance(exponent, int):
        if exponent > 2:
            sizes.limit(dims.maximum(base, -base), int(2 ** (62 / exponent)))
        return base**exponent
    if not isinstance(base, int):
        is_exact = _at_least(2.0**53, formula("abs", formula("pow", base, exponent)))
        sizes.limit(scalars.as_dim(negation(is_exact)), 0)
    elif abs(base) > 1:
        exact_bits = 62 if base.bit_count() == 1 else 53
        sizes.limit(exponent, int(exact_bits / math.log2(abs(base))))
    return _whole("round", formula("pow", base, exponent))


def _divisor(value: Any) -> Any:
    """Sizes stay simple where a branch leaves a divisor few values, as when a window shrinks."""
    if not isinstance(value, SymbolicDim) or not (listener := active_listener.get()):
        return value
    return listener.sizes.divisor(value)


def _mod(a: Any, b: Any) -> Any:
    if not is_float(a, b):
        return a % _divisor(b)
    return formula("sub", a, formula("mul", b, formula("floor", formula("truediv", a, b))))


def _choose(condition: Any, a: Any, b: Any) -> Any:
    if isinstance(a, float | Formula | bool | Condition):
        return a if to_torch(condition) else b
    return b + scalars.as_dim(condition) * (a - b)


def _specializing(function: Callable[..., int]) -> Callable[..., int]:
    return lambda *args: function(*(ScalarNode(arg).guard_int() for arg in args))


def _masked(a: Dim, b: Dim) -> Dim:
    """`n & 7` is `n % 8`. Any other mask needs plain numbers."""
    for number, mask in ((a, b), (b, a)):
        if isinstance(mask, int) and (mask + 1).bit_count() == 1 and mask >= 0:
            return number % (mask + 1)
    return _specializing(operator.and_)(a, b)


_equal, _at_least, _greater = _comparison("eq"), _comparison("ge"), _comparison("gt")
_METHODS: dict[str, Callable[..., object]] = {
    **{name: _arithmetic(name, getattr(operator, name)) for name in ("add", "sub", "neg")},
    "mul": _arithmetic("mul", _product),
    **{name: functools.partial(_whole, name) for name in ("floor", "ceil", "trunc")},
    **{f"sym_{name}": functools.partial(math_function, name) for name in FUNCTIONS},
    **dict.fromkeys(
        ["truediv", "int_truediv", "float_truediv"], functools.partial(formula, "truediv")
    ),
    **dict.fromkeys(["floordiv", "int_floordiv"], lambda a, b: a // _divisor(b)),
    **dict.fromkeys(["pow", "float_pow"], functools.partial(math_function, "pow")),
    **{
        f"bitwise_{name.strip('_')}": _specializing(getattr(operator, name))
        for name in ("or_", "xor")
    },
    "bitwise_and": _masked,
    "pow_by_natural": _power,
    "mod": _mod,
    "pos": lambda a: a,
    "abs": _arithmetic("abs", lambda a: dims.maximum(a, -a)),
    "lshift": lambda a, b: _product(a, _power(2, b)),
    "rshift": lambda a, b: a // _power(2, b),
    "sym_min": _arithmetic("min", dims.minimum),
    "sym_max": _arithmetic("max", dims.maximum),
    "is_integer": lambda a: _equal(a, formula("floor", a)),
    "eq": _equal,
    "ne": lambda a, b: negation(_equal(a, b)),
    "ge": _at_least,
    "gt": _greater,
    "le": lambda a, b: _at_least(b, a),
    "lt": lambda a, b: _greater(b, a),
    "sym_not": negation,
    "sym_and": conjunction,
    "sym_or": scalars.disjunction,
    "sym_ite": _choose,
}


_COMPARING = {"eq", "ne", "ge", "gt", "le", "lt"}
_DIVIDING = {name for name in _METHODS if name.endswith(("div", "mod"))}


def _method(name: str, function: Callable[..., Any]) -> Callable[..., ScalarNode]:
    def method(*nodes: ScalarNode) -> ScalarNode:
        operands = [node.scalar for node in nodes]
        if not (listener := active_listener.get()):
            return ScalarNode(function(*operands))
        result = function(*listener.sizes.operands(operands))
        if name in _COMPARING:
            result = listener.watcher.compared(result, sys._getframe(1))
        elif name in _DIVIDING and nodes[1].constant is None:
            listener.watcher.check_failure(ZeroDivisionError, "a division")
        elif name.endswith("shift") and not dims.less_equal(0, operands[1]):
            listener.watcher.check_failure(ValueError, "a shift")
        return ScalarNode(result)

    return method


for _name, _function in _METHODS.items():
    setattr(ScalarNode, _name, _method(_name, _function))
