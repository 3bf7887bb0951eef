"""Python's operators, in ONNX operators."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from onnxsmith.ir import DataType
from onnxsmith.ir.backend import Operand
from onnxsmith.ops.indexing import getitem, setitem
from onnxsmith.ops.literals import exact_type, literal_tensor
from onnxsmith.ops.opsets import op

_DIRECT = {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "truediv": "Div",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    "matmul": "MatMul",
    "neg": "Neg",
    "abs": "Abs",
    "eq": "Equal",
}
_LOGICAL = {"and": "And", "or": "Or", "xor": "Xor", "invert": "Not"}


def apply_operator(name: str, *operands: object) -> object:
    if name in _DIRECT:
        return getattr(op, _DIRECT[name])(*operands)
    if name in _LOGICAL:
        dtype = _dtype(operands)
        prefix = "Bitwise" if dtype and dtype.is_integer() else ""
        return getattr(op, prefix + _LOGICAL[name])(*operands)
    return _COMPOSED[name](*operands)


def _dtype(operands: tuple[object, ...]) -> DataType | None:
    found = (getattr(operand, "dtype", None) for operand in operands)
    return next((dtype for dtype in found if isinstance(dtype, DataType)), None)


def _is_float(*operands: object) -> bool:
    dtype = _dtype(operands)
    return float in map(type, operands) if dtype is None else dtype.is_floating_point()


def _pow(a: object, b: object) -> Operand:
    """Pow's inputs may differ in type, so a literal must be told to follow the tensor."""
    dtype = _dtype((a, b))
    if type(a) in (int, float) and isinstance(b, Operand) and hasattr(b, "rank"):
        a = op.CastLike(np.array(a), b) if dtype is None else literal_tensor(a, dtype)
    elif type(b) is float and dtype in (None, DataType.DOUBLE) and hasattr(a, "rank"):
        b = literal_tensor(b, dtype or exact_type(b))
    return op.Pow(a, b)


def _mod(a: Operand | float, b: Operand | float) -> Operand:
    """The remainder with the divisor's sign, as in Python."""
    if not _is_float(a, b):
        return op.Mod(a, b)
    rest = op.Mod(a, b, fmod=1)
    return op.Where(op.Sign(rest) * b < 0, rest + b, rest)


def _floordiv(a: Operand | float, b: Operand | float) -> Operand:
    if _is_float(a, b):
        return op.Round((a - _mod(a, b)) / b)
    # Subtracting the remainder first can overflow, but not for a power of two or for sizes.
    is_positive = type(b) is int and b > 0
    is_power_of_two = is_positive and type(b) is int and b.bit_count() == 1
    if is_power_of_two or getattr(a, "symbolic", None) is not None:
        return (a - _mod(a, b)) / b
    quotient = op.Div(a, b)  # which rounds toward zero
    if is_positive:
        return op.Where(quotient * b > a, quotient - 1, quotient)
    return quotient - (_mod(a, b) - (a - quotient * b)) / b


_COMPOSED: dict[str, Callable[..., object]] = {
    "mod": _mod,
    "floordiv": _floordiv,
    "getitem": getitem,
    "setitem": setitem,
    "pow": _pow,
    "pos": lambda a: a,
    "lshift": lambda a, b: a * 2**b,
    "rshift": lambda a, b: a // 2**b,
    "ne": lambda a, b: op.Not(op.Equal(a, b)),
}
