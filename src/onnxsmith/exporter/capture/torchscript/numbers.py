"""TorchScript's operations on numbers, where some are symbolic."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import TypeAlias, cast

from onnxsmith.exporter.proxies.numbers import SYMBOLIC, Number, Size, from_torch, to_torch
from onnxsmith.exporter.proxies.tensors import scalar_tensor
from onnxsmith.exporter.torch_internals import Tensor, torch
from onnxsmith.sizes import scalars
from onnxsmith.sizes.evaluation import FUNCTIONS
from onnxsmith.sizes.formulas import formula

Operation: TypeAlias = Callable[..., object]
Truth: TypeAlias = bool | torch.SymBool

_PLAIN = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def plain(value: object) -> object:
    """A symbolic number as Python's own, which takes branches or else freezes it."""
    if isinstance(value, list | tuple):
        return [*map(plain, value)] if isinstance(value, list) else tuple(map(plain, value))
    return _PLAIN[type(value)](value) if isinstance(value, SYMBOLIC) else value


def arithmetic(value: object) -> Number:
    """A symbolic bool as 0 or 1, since torch's would branch."""
    is_truth = isinstance(value, torch.SymBool)
    return to_torch(scalars.as_dim(from_torch(value))) if is_truth else cast(Number, value)


def truth_of(value: object) -> Truth:
    if isinstance(value, Tensor):
        value = (value if value.dtype == torch.bool else value != 0).item()
    return value if isinstance(value, bool | torch.SymBool) else cast(Truth, value != 0)


def as_type(value: object, kind: str | None) -> object:
    """A number, or the one element of a tensor, as TorchScript's int, float or bool."""
    if not isinstance(value, (Tensor, int, float, *SYMBOLIC)):
        return value
    if kind == "BoolType":
        return truth_of(value)
    if kind not in ("IntType", "FloatType", "NumberType"):
        return value
    number = value.item() if isinstance(value, Tensor) else value
    if kind == "NumberType":
        return number
    return (torch.sym_int if kind == "IntType" else torch.sym_float)(arithmetic(number))


def every(truths: Iterable[object]) -> Truth:
    return to_torch(scalars.conjunction(*(from_torch(truth_of(each)) for each in truths)))


def some(truths: Iterable[object]) -> Truth:
    return negated(every(map(negated, truths)))


def negated(truth: object) -> Truth:
    return torch.sym_not(truth_of(truth))


def range_length(start: Size, stop: Size, step: Size) -> Size:
    if step == 0:
        raise torch.jit.Error("range() arg 3 must not be zero")
    span, stride = (stop - start, step) if step > 0 else (start - stop, -step)
    return torch.sym_max(0, (span + stride - 1) // stride)


def _on_numbers(function: Operation) -> Operation:
    return lambda *args: function(*map(arithmetic, args))


def _on_truths(logical: Callable[[list[object]], Truth], bitwise: Operation) -> Operation:
    def combine(a: object, b: object) -> object:
        return (
            logical([a, b]) if isinstance(a, bool | torch.SymBool) else _on_tensors(bitwise)(a, b)
        )

    return combine


def _formula(name: str) -> Operation:
    return lambda *args: to_torch(formula(name, *(from_torch(arithmetic(x)) for x in args)))


def _log(x: Number, base: Number | None = None) -> object:
    log = _formula("log")
    return log(x) if base is None else operator.truediv(log(x), log(base))


def _floor_divide(a: float, b: float) -> float:
    is_whole = all(isinstance(x, int | torch.SymInt) for x in (a, b))
    return a // b if is_whole else math.floor(a / b)


def _extreme(choose: Callable[..., Number]) -> Operation:
    return lambda *args: functools.reduce(choose, map(arithmetic, args))


def total(items: Iterable[object]) -> Number:
    return functools.reduce(operator.add, map(arithmetic, items), 0)


def tensor_of(number: object) -> Tensor:
    """With the precision that TorchScript's numbers have."""
    if isinstance(number, bool | torch.SymBool):
        return scalar_tensor(number, torch.bool)
    is_whole = isinstance(number, int | torch.SymInt)
    return scalar_tensor(number, torch.int64 if is_whole else torch.float64)


def _on_tensors(function: Operation) -> Operation:
    """For what the algebra of sizes has no form of."""
    return lambda *args: function(*map(tensor_of, args))


_BY_TENSORS = ("isnan", "isinf", "isfinite", "fmod", "log1p", "expm1", "erf", "erfc", "atan2")
_OPERATORS = ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge", "abs")

# The caller converts each result to the type that the schema gives it.
OPERATIONS: dict[str, Operation] = {
    **{name: _on_tensors(getattr(torch, name)) for name in _BY_TENSORS},
    **{name: _formula(name) for name in FUNCTIONS if hasattr(math, name)},
    **{name: _on_numbers(getattr(operator, name)) for name in _OPERATORS},
    **{name: _on_numbers(getattr(math, name)) for name in ("floor", "ceil")},
    **dict.fromkeys(["Int", "Float", "Bool"], lambda number: number),
    "div": _on_numbers(operator.truediv),
    "floordiv": _on_numbers(_floor_divide),
    "remainder": _on_numbers(operator.mod),
    "pow": _on_numbers(operator.pow),
    "round": _on_numbers(round),
    "fabs": _on_numbers(abs),
    "log": _log,
    "min": _extreme(torch.sym_min),
    "max": _extreme(torch.sym_max),
    "divmod": lambda a, b: (a // b, a % b),
    "__lshift__": operator.lshift,
    "__rshift__": operator.rshift,
    "__not__": negated,
    "__and__": _on_truths(every, operator.and_),
    "__or__": _on_truths(some, operator.or_),
    "__xor__": _on_truths(lambda both: every([some(both), negated(every(both))]), operator.xor),
    "__range_length": range_length,
    "__derive_index": lambda index, start, step: start + index * step,
}
