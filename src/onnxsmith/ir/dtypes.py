"""Element types."""

from __future__ import annotations

import enum
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike


class DataType(enum.IntEnum):
    """The element types of ONNX, with the numbers that `TensorProto` gives them."""

    UNDEFINED = 0
    FLOAT = 1
    UINT8 = 2
    INT8 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    STRING = 8
    BOOL = 9
    FLOAT16 = 10
    DOUBLE = 11
    UINT32 = 12
    UINT64 = 13
    COMPLEX64 = 14
    COMPLEX128 = 15
    BFLOAT16 = 16
    FLOAT8E4M3FN = 17
    FLOAT8E4M3FNUZ = 18
    FLOAT8E5M2 = 19
    FLOAT8E5M2FNUZ = 20
    UINT4 = 21
    INT4 = 22
    FLOAT4E2M1 = 23
    FLOAT8E8M0 = 24
    UINT2 = 25
    INT2 = 26
    FLOAT6E2M3 = 27
    FLOAT6E3M2 = 28

    @classmethod
    def from_numpy(cls, dtype: DTypeLike) -> DataType:
        dtype = np.dtype(dtype)
        return cls.STRING if dtype.kind in "OSUT" else _FROM_NUMPY[dtype.newbyteorder("=")]

    def numpy(self) -> np.dtype[Any]:
        """The NumPy type. It takes a whole byte for the types that ONNX packs more tightly."""
        return _FACTS[self][0]

    def short_name(self) -> str:
        return _FACTS[self][2]

    @property
    def bitwidth(self) -> int:
        return _FACTS[self][1]

    def is_floating_point(self) -> bool:
        return self in _FLOATS

    def is_integer(self) -> bool:
        return self in _INTEGERS

    def is_signed(self) -> bool:
        return self in _SIGNED

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__


_ROWS: dict[str, tuple[type, int, str]] = {
    "UNDEFINED": (np.void, 0, "?"),
    "STRING": (object, 0, "str"),
    "BOOL": (np.bool_, 8, "bool"),
    "FLOAT16": (np.float16, 16, "f16"),
    "BFLOAT16": (ml_dtypes.bfloat16, 16, "bf16"),
    "FLOAT": (np.float32, 32, "f32"),
    "DOUBLE": (np.float64, 64, "f64"),
    "COMPLEX64": (np.complex64, 64, "c64"),
    "COMPLEX128": (np.complex128, 128, "c128"),
    "FLOAT8E4M3FN": (ml_dtypes.float8_e4m3fn, 8, "f8e4m3fn"),
    "FLOAT8E4M3FNUZ": (ml_dtypes.float8_e4m3fnuz, 8, "f8e4m3fnuz"),
    "FLOAT8E5M2": (ml_dtypes.float8_e5m2, 8, "f8e5m2"),
    "FLOAT8E5M2FNUZ": (ml_dtypes.float8_e5m2fnuz, 8, "f8e5m2fnuz"),
    "FLOAT8E8M0": (ml_dtypes.float8_e8m0fnu, 8, "f8e8m0"),
    "FLOAT6E2M3": (ml_dtypes.float6_e2m3fn, 6, "f6e2m3"),
    "FLOAT6E3M2": (ml_dtypes.float6_e3m2fn, 6, "f6e3m2"),
    "FLOAT4E2M1": (ml_dtypes.float4_e2m1fn, 4, "f4e2m1"),
    **{
        f"{kind}{bits}".upper(): (
            getattr(ml_dtypes if bits < 8 else np, f"{kind}{bits}"),
            bits,
            f"{kind[0]}{bits}",
        )
        for kind in ("int", "uint")
        for bits in (2, 4, 8, 16, 32, 64)
    },
}
_FACTS = {DataType[name]: (np.dtype(row[0]), *row[1:]) for name, row in _ROWS.items()}
_FROM_NUMPY: dict[object, DataType] = {facts[0]: dtype for dtype, facts in _FACTS.items()}
_FLOATS = frozenset(dtype for dtype in DataType if "FLOAT" in dtype.name) | {DataType.DOUBLE}
_INTEGERS = frozenset(dtype for dtype in DataType if "INT" in dtype.name)
_SIGNED = frozenset(dtype for dtype in DataType if not dtype.name.startswith(("U", "BOOL", "STR")))
