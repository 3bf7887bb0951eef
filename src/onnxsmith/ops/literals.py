"""The one place that decides which element type a Python literal takes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from onnxsmith import ir
from onnxsmith.diagnostics import BuildError
from onnxsmith.ir import DataType
from onnxsmith.ir.backend import Operand
from onnxsmith.ops.schemas import OpSignature

_NATURAL = {bool: DataType.BOOL, int: DataType.INT64, float: DataType.FLOAT}
_NATURAL |= {str: DataType.STRING, bytes: DataType.STRING, ir.SymbolicDim: DataType.INT64}


def literal_type(known: OpSignature | None, inputs: Sequence[object], position: int) -> Any:
    """The type for the literal `inputs[position]`, or the operand of unknown type to cast it like.

    Arrays keep their type. Python numbers take that of a tensor with the same type variable.
    """
    data = inputs[position]
    if own := own_type(data):
        return own
    if known is None or not known.inputs:
        return _natural_type([data])
    parameter = known.input(position)
    peers = [data]
    if parameter.type_variable is not None:
        variable = parameter.type_variable
        peers = [x for i, x in enumerate(inputs) if known.input(i).type_variable == variable]
    if typed := next(filter(None, map(own_type, peers)), None):
        return typed
    if len(parameter.dtypes) == 1:
        return min(parameter.dtypes)
    for peer in peers:
        if isinstance(peer, Operand):
            return peer
    natural = _natural_type(peers)
    choices = (natural, DataType.INT64, DataType.FLOAT, *sorted(parameter.dtypes))
    return next((dtype for dtype in choices if dtype in parameter.dtypes), natural)


def literal_tensor(data: object, dtype: DataType | None) -> ir.Tensor:
    """A constant of `dtype`. Rounding a float to a shorter float is the only loss allowed."""
    try:
        with np.errstate(invalid="ignore"):
            made = ir.tensor(data, dtype)
        exact = made.dtype.is_integer() or made.dtype == DataType.BOOL
        if not exact or own_type(data) or np.array_equal(made.numpy(), np.asarray(data)):
            return made
    except (TypeError, ValueError, KeyError, OverflowError):
        pass
    raise BuildError("type-mismatch", f"{data!r:.60} is not a tensor of type {dtype}")


def exact_type(data: object) -> DataType | None:
    """DOUBLE for floats that FLOAT would round: they may be cast to a type that holds them."""
    with np.errstate(over="ignore"):
        rounded = any(type(x) is float and abs(float(np.float32(x)) - x) > 0 for x in _leaves(data))
    return DataType.DOUBLE if rounded else None


def own_type(data: object) -> DataType | None:
    """The element type of an array or a tensor. A Python number has none."""
    if isinstance(data, np.ndarray | np.generic):
        return DataType.from_numpy(data.dtype)
    dtype = getattr(data, "dtype", None)
    return dtype if isinstance(dtype, DataType) else None


def _natural_type(literals: Sequence[object]) -> DataType:
    found = {own_type(leaf) or _NATURAL.get(type(leaf)) for leaf in _leaves(literals)}
    order = (DataType.STRING, DataType.DOUBLE, DataType.FLOAT, DataType.INT64, DataType.BOOL)
    return next((dtype for dtype in (*order, *found) if dtype and dtype in found), DataType.INT64)


def _leaves(data: object) -> Iterator[object]:
    if isinstance(data, list | tuple | range):
        for item in data:
            yield from _leaves(item)
    else:
        yield data
