"""Python's operators, spelled in ONNX."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnxsmith.ir import DataType
from onnxsmith.ops.indexing import getitem, setitem
from onnxsmith.ops.opsets import op

_DIRECT = {
    **{"add": "Add", "sub": "Sub", "mul": "Mul", "truediv": "Div", "pow": "Pow"},
    **{"lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"},
    **{"matmul": "MatMul", "neg": "Neg", "abs": "Abs", "eq": "Equal"},
}
_LOGICAL = {"and": "And", "or": "Or", "xor": "Xor", "invert": "Not"}


def apply_operator(name: str, *operands: Any) -> Any:
    if name in _DIRECT:
        return getattr(op, _DIRECT[name])(*operands)
    if name in _LOGICAL:
        dtype = _dtype(operands)
        prefix = "Bitwise" if dtype and dtype.is_integer() else ""
        return getattr(op, prefix + _LOGICAL[name])(*operands)
    return _COMPOSED[name](*operands)


def _dtype(operands: tuple[Any, ...]) -> DataType | None:
    found = (getattr(operand, "dtype", None) for operand in operands)
    return next((dtype for dtype in found if isinstance(dtype, DataType)), None)


def _is_float(*operands: Any) -> bool:
    dtype = _dtype(operands)
    return dtype is not None and dtype.is_floating_point()


def _mod(a: Any, b: Any) -> Any:
    """The remainder with the divisor's sign, as in Python."""
    if not _is_float(a, b):
        return op.Mod(a, b)
    rest = op.Mod(a, b, fmod=1)
    return op.Where(op.Sign(rest) * b < 0, rest + b, rest)


def _floordiv(a: Any, b: Any) -> Any:
    exact = (a - _mod(a, b)) / b
    return op.Round(exact) if _is_float(a, b) else exact


_COMPOSED: dict[str, Callable[..., Any]] = {
    **{"mod": _mod, "floordiv": _floordiv, "getitem": getitem, "setitem": setitem},
    "ne": lambda a, b: op.Not(op.Equal(a, b)),
}
