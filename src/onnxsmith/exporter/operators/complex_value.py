"""A complex tensor inside the graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnxsmith.ir import DataType, Value
from onnxsmith.ops import op

PART_TYPES = {DataType.COMPLEX64: DataType.FLOAT, DataType.COMPLEX128: DataType.DOUBLE}


@dataclass(frozen=True)
class Complex:
    """Two real values of one type and shape."""

    real: Value
    imag: Value

    @classmethod
    def unpack(cls, pairs: Value) -> Complex:
        """From a value whose last axis holds the two parts, as at the model's edge."""
        return cls(op.Gather(pairs, 0, axis=-1), op.Gather(pairs, 1, axis=-1))

    def pack(self) -> Value:
        return op.Concat(op.Unsqueeze(self.real, [-1]), op.Unsqueeze(self.imag, [-1]), axis=-1)

    def map(self, function: Callable[[Value], Value]) -> Complex:
        return Complex(function(self.real), function(self.imag))
