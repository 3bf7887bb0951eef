"""Our scalars as torch's SymInt, SymFloat and SymBool.

Torch lets any object stand behind those. With ours there, sizes are the same algebra as in the
graph, SymPy is never loaded, and each question that Python asks about a size reaches the tracer.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from onnxsmith.diagnostics import ExportError
from onnxsmith.exporter.torch_internals import SymNode, torch
from onnxsmith.ir import Dim, SymbolicDim, dims
from onnxsmith.sizes import scalars
from onnxsmith.sizes.scalars import Condition, Formula, conjunction, negation

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
PLAIN_TWINS = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
_WRAPPERS = {SymbolicDim: torch.SymInt, Formula: torch.SymFloat, Condition: torch.SymBool}
_KINDS = {SymbolicDim: int, Formula: float, Condition: bool}

active_tracer: ContextVar[Any] = ContextVar("active_tracer", default=None)


def current_tracer() -> Any:
    if (tracer := active_tracer.get()) is None:
        raise ExportError(
            "escaped-tensor",
            "a tensor or size from an export was used after it, or in another thread",
            fix="do not keep what forward computes in globals or closures while exporting",
        )
    return tracer


def to_torch(scalar: Any) -> Any:
    wrapper = _WRAPPERS.get(type(scalar))
    return wrapper(ScalarNode(scalar)) if wrapper else scalar


def from_torch(value: Any) -> Any:
    return value.node.scalar if isinstance(value, SYMBOLIC) else value


def formula(name: str, *args: Any) -> Any:
    made = Formula(name, tuple(scalars.as_dim(a) if isinstance(a, Condition) else a for a in args))
    return made if any(True for _ in scalars.leaves(made)) else scalars.number(made, float)


class _Environment:
    """Answers what torch would ask of a ShapeEnv, without ever assuming anything."""

    def evaluate_sym_node(
        self, node: ScalarNode, *_: Any, fallback_value: Any = None, **__: Any
    ) -> Any:
        return node.guard_bool() if fallback_value is None else node.known_or(fallback_value)

    def _maybe_evaluate_static(self, scalar: Any, **_: Any) -> Any:
        return None if type(scalar) in _KINDS else scalar


class ScalarNode(SymNode):
    shape_env = _Environment()
    hint = _hint = fx_node = None

    def __init__(self, scalar: Any) -> None:
        self.scalar = self._expr = scalar
        kind = _KINDS.get(type(scalar))
        self.pytype, self.constant = kind or type(scalar), None if kind else scalar

    @property
    def expr(self) -> Any:
        return self.scalar

    def str(self) -> Any:
        return f"{self.scalar}"

    __str__ = __repr__ = _graph_repr = str

    def clone(self) -> ScalarNode:
        return self

    def has_hint(self) -> bool:
        return self.constant is not None

    def is_nested_int(self) -> bool:
        return False

    def maybe_as_int(self) -> Any:
        return self.constant

    def wrap_int(self, number: Any) -> ScalarNode:
        return ScalarNode(number)

    wrap_float = wrap_bool = wrap_int

    def guard_bool(self, *_: Any) -> bool:
        if self.constant is not None:
            return self.constant
        return current_tracer().branches.decide(self.scalar)

    def guard_int(self, *_: Any) -> Any:
        return self.constant if self.constant is not None else current_tracer().pin(self.scalar)

    bool_ = guard_size_oblivious = guard_bool
    int_ = guard_float = guard_int

    def known_or(self, default: bool) -> bool:
        if self.constant is not None:
            return self.constant
        return tracer.answer(self.scalar, default) if (tracer := active_tracer.get()) else default

    def guard_or_false(self, *_: Any) -> bool:
        return self.known_or(False)

    def guard_or_true(self, *_: Any) -> bool:
        return self.known_or(True)

    def statically_known_true(self, *_: Any) -> bool:
        return bool(self.constant)

    def expect_true(self, *_: Any) -> bool:
        return self.constant if self.constant is not None else current_tracer().expect(self.scalar)

    def sym_sum(self, nodes: Any) -> ScalarNode:
        return ScalarNode(sum(node.scalar for node in nodes))

    def round(self, digits: int | None = None) -> ScalarNode:
        if digits is not None:
            return ScalarNode(round(self.guard_float(), digits))
        return ScalarNode(_whole("round", self.scalar))

    def _layout_unknown(self, *_: Any) -> ScalarNode:
        return ScalarNode(False)

    is_contiguous = is_non_overlapping_and_dense = _layout_unknown
    is_channels_last_contiguous_2d = is_channels_last_contiguous_3d = _layout_unknown
    is_channels_last_strides_2d = is_channels_last_strides_3d = _layout_unknown


def _is_float(*values: Any) -> bool:
    return any(isinstance(value, float | Formula) for value in values)


def _arithmetic(name: str, on_dims: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: formula(name, *args) if _is_float(*args) else on_dims(*args)


def _comparison(name: str, on_gap: Callable[[Dim], Any]) -> Callable[[Any, Any], Any]:
    def compare(a: Any, b: Any) -> Any:
        if not _is_float(a, b):
            a, b = (scalars.as_dim(x) if isinstance(x, Condition) else x for x in (a, b))
            return on_gap(a - b)
        if (left := _ratio(a)) and (right := _ratio(b)):
            return on_gap(left[0] * right[1] - right[0] * left[1])
        if not isinstance(made := formula(name, a, b), Formula):
            return made
        return scalars.is_nonnegative(current_tracer().record.symbol_for(made, 0, 1) - 1)

    return compare


def _ratio(value: Any) -> tuple[Dim, Dim] | None:
    """A float as a ratio of dims, where rounding cannot carry it across a whole number."""
    if isinstance(value, int | SymbolicDim):
        return value, 1
    if isinstance(value, float):
        return value.as_integer_ratio() if (value * 1024).is_integer() else None
    parts = [_ratio(arg) for arg in value.args] if value.name != "item" else [None]
    if not all(parts):
        return None
    (top, bottom), (other_top, other_bottom) = parts[0], parts[-1]  # type: ignore[misc]
    if not all(isinstance(n, int) and n & (n - 1) == 0 for n in (bottom, other_bottom)):
        return None  # it was rounded already
    if value.name == "truediv":
        positive = dims.less_equal(0, other_top) and other_top != 0
        return (top * other_bottom, bottom * other_top) if positive else None
    return {
        "float": (top, bottom),
        "neg": (-top, bottom),
        "mul": (top * other_top, bottom * other_bottom),
        "add": (top * other_bottom + other_top * bottom, bottom * other_bottom),
        "sub": (top * other_bottom - other_top * bottom, bottom * other_bottom),
    }.get(value.name)


def is_exact(value: Any) -> bool:
    """Whether a number is a whole one over a power of two, which any float type holds alike."""
    ratio = _ratio(value)
    return bool(ratio and isinstance(ratio[1], int) and ratio[1] & (ratio[1] - 1) == 0)


def _whole(name: str, value: Any) -> Any:
    """The "floor", "ceil", "round" or "trunc" of a float, as a dim."""
    if not isinstance(value, Formula):
        return (
            (round if name == "round" else getattr(math, name))(value)
            if _is_float(value)
            else value
        )
    ratio = _ratio(value)
    if ratio and (ratio[1] == 1 or name == "floor"):
        return ratio[0] // ratio[1]
    if ratio and name == "ceil":
        return dims.ceildiv(*ratio)
    if name == "trunc":
        if _is_nonnegative(value):
            return _whole("floor", value)
        parts = formula("max", value, 0.0), formula("max", formula("neg", value), 0.0)
        return _whole("floor", parts[0]) - _whole("floor", parts[1])
    low = 0 if _is_nonnegative(value) else -math.inf
    return current_tracer().record.symbol_for(formula(name, value), low)


def _is_nonnegative(value: Any) -> bool:
    if not isinstance(value, Formula):
        return value >= 0 if isinstance(value, float) else bool(dims.less_equal(0, value))
    if value.name == "max":
        return any(map(_is_nonnegative, value.args))
    if value.name in ("float", "add", "mul", "truediv", "pow", "min"):
        return all(map(_is_nonnegative, value.args))
    return value.name in ("sqrt", "abs", "exp")


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int):
        return base**exponent
    return _whole("round", formula("pow", base, exponent))


def _divisor(value: Any) -> Any:
    """Sizes stay simple where a branch leaves a divisor few values, as when a window shrinks."""
    if not isinstance(value, SymbolicDim) or not (tracer := active_tracer.get()):
        return value
    return tracer.split(value) if tracer.shape_env.path and not tracer.decomposing else value


def _mod(a: Any, b: Any) -> Any:
    if not _is_float(a, b):
        return a % _divisor(b)
    return formula("sub", a, formula("mul", b, formula("floor", formula("truediv", a, b))))


def _choose(condition: Any, a: Any, b: Any) -> Any:
    if isinstance(a, float | Formula | bool | Condition):
        return a if to_torch(condition) else b
    return b + scalars.as_dim(condition) * (a - b)


def _pinned(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(*(ScalarNode(arg).guard_int() for arg in args))


_equal = _comparison("eq", scalars.is_zero)
_at_least = _comparison("ge", scalars.is_nonnegative)
_greater = _comparison("gt", lambda gap: scalars.is_nonnegative(gap - 1))
_METHODS: dict[str, Callable[..., Any]] = {
    **{name: _arithmetic(name, getattr(operator, name)) for name in ("add", "sub", "mul", "neg")},
    **{name: functools.partial(_whole, name) for name in ("floor", "ceil", "trunc")},
    **{f"sym_{name}": functools.partial(formula, name) for name in scalars.FUNCTIONS},
    **dict.fromkeys(
        ["truediv", "int_truediv", "float_truediv"], functools.partial(formula, "truediv")
    ),
    **dict.fromkeys(["floordiv", "int_floordiv"], lambda a, b: a // _divisor(b)),
    **dict.fromkeys(["pow", "float_pow"], functools.partial(formula, "pow")),
    **{
        f"bitwise_{name.strip('_')}": _pinned(getattr(operator, name))
        for name in ("and_", "or_", "xor")
    },
    "pow_by_natural": _power,
    "mod": _mod,
    "pos": lambda a: a,
    "abs": _arithmetic("abs", lambda a: dims.maximum(a, -a)),
    "lshift": lambda a, b: a * _power(2, b),
    "rshift": lambda a, b: a // _power(2, b),
    "sym_min": _arithmetic("min", dims.minimum),
    "sym_max": _arithmetic("max", dims.maximum),
    "sym_log2": lambda a: formula("truediv", formula("log", a), math.log(2)),
    "is_integer": lambda a: _equal(a, formula("floor", a)),
    "eq": _equal,
    "ne": lambda a, b: negation(_equal(a, b)),
    "ge": _at_least,
    "gt": _greater,
    "le": lambda a, b: _at_least(b, a),
    "lt": lambda a, b: _greater(b, a),
    "sym_not": negation,
    "sym_and": conjunction,
    "sym_or": lambda a, b: negation(conjunction(negation(a), negation(b))),
    "sym_ite": _choose,
}


def _method(function: Callable[..., Any]) -> Callable[..., ScalarNode]:
    def method(*nodes: ScalarNode) -> ScalarNode:
        tracer = active_tracer.get()
        return ScalarNode(
            function(*[tracer.on_path(n.scalar) if tracer else n.scalar for n in nodes])
        )

    return method


for _name, _function in _METHODS.items():
    setattr(ScalarNode, _name, _method(_function))
