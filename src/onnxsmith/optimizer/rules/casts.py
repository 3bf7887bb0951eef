"""Casts."""

from __future__ import annotations

from typing import Any

from onnxsmith.ir import DataType, Node, Value
from onnxsmith.ops import op
from onnxsmith.optimizer.rules.graph_queries import operand
from onnxsmith.rewriter import rule

# For each float, the bits of its significand and of its exponent.
_FLOAT_BITS: dict[int, tuple[int, int]] = {
    DataType.BFLOAT16: (8, 8),
    DataType.FLOAT16: (11, 5),
    DataType.FLOAT: (24, 8),
    DataType.DOUBLE: (53, 11),
}
_INTEGERS = {dtype for dtype in DataType if dtype.is_integer() and dtype.bitwidth >= 8}
_PLAIN = {DataType.BOOL, *_FLOAT_BITS, *_INTEGERS}


@rule.on("Cast", "CastLike")
def remove_unchanged_type(node: Node) -> Value | None:
    """A cast to the type that x has is x."""
    x = operand(node, 0)
    dtype = node.outputs[0].dtype
    # Casting an 8-bit float to itself can still saturate its infinities.
    return x if x.dtype == dtype and (dtype in _PLAIN or dtype == DataType.STRING) else None


@rule(lambda x, like, **options: op.CastLike(x, like, **options))
def resolve_cast_like(x: Value, like: Value, options: dict[str, Any]) -> Value | None:
    """CastLike becomes Cast once the type is known."""
    return op.Cast(x, to=like.dtype, **options) if like.dtype else None


@rule(lambda x, middle, last: op.Cast(op.Cast(x, to=middle), to=last), since=6)
def merge_casts(x: Value, middle: int, last: int) -> Value | None:
    """Two Casts in a row become one, if the first loses nothing."""
    if not _holds(middle, x.dtype) or last not in _PLAIN:
        return None
    # Out of range, a float does not wrap around as an integer does.
    wraps = x.dtype in _INTEGERS and middle in _FLOAT_BITS and last in _INTEGERS
    return None if wraps and not _holds(last, x.dtype) else op.Cast(x, to=last)


def _holds(wide: int, narrow: DataType | None) -> bool:
    """Whether every value of the type `narrow` is also one of `wide`."""
    if wide not in _PLAIN or narrow is None or narrow not in _PLAIN:
        return False
    wide = DataType(wide)
    if DataType.BOOL in (wide, narrow):
        return narrow == DataType.BOOL
    if narrow in _FLOAT_BITS:
        return all(a >= b for a, b in zip(_FLOAT_BITS.get(wide, (0, 0)), _FLOAT_BITS[narrow]))
    if wide in _FLOAT_BITS:
        return _magnitude_bits(narrow) <= _FLOAT_BITS[wide][0]
    keeps_sign = wide.is_signed() or not narrow.is_signed()
    return keeps_sign and _magnitude_bits(narrow) <= _magnitude_bits(wide)


def _magnitude_bits(integer: DataType) -> int:
    return integer.bitwidth - 1 if integer.is_signed() else integer.bitwidth


RULES = [remove_unchanged_type, resolve_cast_like, merge_casts]
