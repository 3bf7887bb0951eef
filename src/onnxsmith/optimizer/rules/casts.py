"""Casts."""

from __future__ import annotations

from typing import Any

from onnxsmith.ir import DataType, Node, Value
from onnxsmith.ops import op
from onnxsmith.optimizer.rules.graph_queries import made_by
from onnxsmith.rewriter import rule

# For each float, the bits of its significand and of its exponent.
_FLOAT_BITS = {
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
    x: Any = node.inputs[0]
    dtype = node.outputs[0].dtype
    # Casting an 8-bit float to itself can still saturate its infinities.
    return x if x.dtype == dtype and (dtype in _PLAIN or dtype == DataType.STRING) else None


@rule.on("CastLike")
def resolve_cast_like(node: Node) -> Value | None:
    """CastLike becomes Cast once the type is known."""
    x, like = node.inputs
    return op.Cast(x, to=like.dtype, **node.attributes) if like is not None and like.dtype else None


@rule.on("Cast", since=6)
def merge_casts(node: Node) -> Value | None:
    """Two Casts in a row become one, if the first loses nothing."""
    if (inner := made_by(node.inputs[0], "Cast")) is None:
        return None
    x, middle, last = inner.inputs[0], inner.outputs[0].dtype, node.outputs[0].dtype
    if not _holds(middle, x.dtype) or last not in _PLAIN:
        return None
    # Out of range, a float does not wrap around as an integer does.
    wraps = x.dtype in _INTEGERS and middle in _FLOAT_BITS and last in _INTEGERS
    return None if wraps and not _holds(last, x.dtype) else op.Cast(x, to=last)


def _holds(wide: Any, narrow: Any) -> bool:
    """Whether every value of the type `narrow` is also one of `wide`."""
    if wide not in _PLAIN or narrow not in _PLAIN or DataType.BOOL in (wide, narrow):
        return narrow == DataType.BOOL and wide in _PLAIN
    if narrow in _FLOAT_BITS:
        return all(a >= b for a, b in zip(_FLOAT_BITS.get(wide, (0, 0)), _FLOAT_BITS[narrow]))
    bits = narrow.bitwidth - narrow.is_signed()
    if wide in _FLOAT_BITS:
        return bool(bits <= _FLOAT_BITS[wide][0])
    return bool(wide.is_signed() >= narrow.is_signed() and bits <= wide.bitwidth - wide.is_signed())


RULES = [remove_unchanged_type, resolve_cast_like, merge_casts]
