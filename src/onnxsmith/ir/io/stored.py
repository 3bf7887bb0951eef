"""Tensors as ONNX stores them: in a `TensorProto`, in a region of a file, or sparsely."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
from onnx import TensorProto, helper

from onnxsmith.diagnostics import GraphError, ModelFileError
from onnxsmith.ir.dtypes import DataType
from onnxsmith.ir.io.mapped import Region
from onnxsmith.ir.io.packing import pack, unpack
from onnxsmith.ir.limits import MAX_RANK, MAX_TENSOR_ELEMENTS
from onnxsmith.ir.tensors import Array, Tensor, blocks_of

_KEPT_ELEMENTS = 1024


class StoredTensor(Tensor):
    """A `TensorProto`, decoded on request. If there is a `region`, it holds the elements."""

    def __init__(self, proto: TensorProto, region: Region | None = None) -> None:
        self.proto = proto
        self.region = region
        self.dtype = element_type(proto.data_type)
        self.shape = checked_shape(proto.dims[:], proto.name)
        self.available = region is not None or proto.data_location != TensorProto.EXTERNAL
        self._kept: Array | None = None
        if not self.dtype:
            raise GraphError("invalid-model", f"the tensor {proto.name!r} has no element type")

    def numpy(self) -> Array:
        if self._kept is not None:
            return self._kept
        array = unpack(self._raw(), self.dtype, self.shape) if self.is_raw() else self._typed()
        if array.size <= _KEPT_ELEMENTS:
            # A copy is aligned, and holds no file open.
            self._kept = array = array.copy()
        array.flags.writeable = False
        return array

    def require_available(self) -> None:
        if not self.available:
            file = {entry.key: entry.value for entry in self.proto.external_data}.get("location")
            raise ModelFileError(
                "missing-weights",
                f"the tensor {self.proto.name!r} lies in the file {file!r}, which was not found",
                fix="put that file beside the model, and load the model by its path",
            )

    def is_raw(self) -> bool:
        return self.proto.data_location == TensorProto.EXTERNAL or self.proto.HasField("raw_data")

    def check(self) -> None:
        """Raise unless as many elements are stored as the shape declares."""
        if self.region is not None:
            self._expect(self.region.length, self.nbytes, "bytes")
        elif self.available:
            _ = self._raw() if self.is_raw() else self._entries()

    def _raw(self) -> bytes | memoryview:
        self.require_available()
        data = self.proto.raw_data if self.region is None else self.region.view()
        if self.dtype is DataType.STRING:
            raise GraphError("invalid-model", f"the strings {self.proto.name!r} are stored raw")
        self._expect(len(data), self.nbytes, "bytes")
        return data

    def _entries(self) -> Sequence[object]:
        entries = getattr(self.proto, helper.tensor_dtype_to_field(self.dtype))
        count = self.size * 2 if self.dtype.numpy().kind == "c" else self.size
        self._expect(
            len(entries), self.nbytes if self.dtype.bitwidth in (2, 4) else count, "values"
        )
        return entries

    def _typed(self) -> Array:
        entries, dtype = self._entries(), self.dtype.numpy()
        if self.dtype is DataType.STRING:
            return np.array(list(map(text_of, self.proto.string_data)), object).reshape(self.shape)
        storage = helper.tensor_dtype_to_storage_tensor_dtype(self.dtype)
        array = np.array(entries, DataType(storage).numpy())
        if self.dtype.bitwidth in (2, 4):
            return unpack(array.astype(np.uint8), self.dtype, self.shape)
        if array.dtype.kind in "iu":  # narrow types store their bits in wider integers
            array = array.astype(bool if self.dtype is DataType.BOOL else f"u{dtype.itemsize}")
        return array.view(dtype).reshape(self.shape)

    def _expect(self, found: int, declared: int, unit: str) -> None:
        if found != declared:
            message = f"{self!r} named {self.proto.name!r} needs {declared} {unit}, and has {found}"
            raise GraphError("invalid-model", message)


class SparseTensor(Tensor):
    """Zeros but for `values`. `indices` holds their flat positions, or rows of coordinates."""

    def __init__(self, values: Tensor, indices: Tensor, shape: Sequence[int]) -> None:
        self.values = values
        self.indices = indices
        self.dtype = values.dtype
        self.shape = checked_shape(shape, "sparse")
        self.available = values.available and indices.available

    def numpy(self) -> Array:
        dense = np.zeros(self.size, self.dtype.numpy())
        if self.dtype is DataType.STRING:
            dense[:] = ""
        indices = self.indices.numpy()
        coordinates, shape = (
            (indices.T, self.shape) if indices.ndim == 2 else ([indices], self.size)
        )
        try:
            dense[np.ravel_multi_index(tuple(coordinates), shape)] = self.values.numpy()
        except (ValueError, TypeError):
            raise GraphError("invalid-model", f"the indices of {self!r} do not fit it") from None
        return dense.reshape(self.shape)


def stored_bytes(tensor: Tensor) -> Iterator[Array]:
    """The `raw_data` of a tensor, as flat uint8 arrays of bounded size."""
    if isinstance(tensor, StoredTensor) and tensor.is_raw():
        yield from blocks_of(np.frombuffer(tensor._raw(), np.uint8))
        return
    tensor.require_available()
    length = 0
    for block in pack(tensor.blocks(), tensor.dtype):
        length += block.size
        yield block
    if length != tensor.nbytes:
        raise GraphError("invalid-model", f"{tensor!r} gave {length} bytes, not {tensor.nbytes}")


def element_type(number: int) -> DataType:
    try:
        return DataType(number)
    except ValueError:
        raise GraphError("invalid-model", f"{number} is not an element type of ONNX") from None


def checked_shape(dims: Sequence[int], name: str) -> tuple[int, ...]:
    if len(dims) > MAX_RANK or math.prod(filter(None, dims)) > MAX_TENSOR_ELEMENTS:
        message = (
            f"the tensor {name!r} declares over {MAX_RANK} axes or {MAX_TENSOR_ELEMENTS} elements"
        )
        raise GraphError("limit-exceeded", message)
    if dims and min(dims) < 0:
        raise GraphError("invalid-model", f"the tensor {name!r} has the shape {list(dims)}")
    return tuple(dims)


def text_of(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def bytes_of(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode()
