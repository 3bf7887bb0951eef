"""Which bytes of a model go into which file."""

from __future__ import annotations

from typing import NamedTuple

from google.protobuf.message import EncodeError
from onnx import StringStringEntryProto, TensorProto

from onnxsmith.ir.dtypes import DataType
from onnxsmith.ir.graph import Model
from onnxsmith.ir.io import wire
from onnxsmith.ir.io.serialize import Writer
from onnxsmith.ir.io.stored import StoredTensor
from onnxsmith.ir.io.streaming import Piece
from onnxsmith.ir.limits import MAX_PROTO_BYTES
from onnxsmith.ir.tensors import Tensor

# Runtimes map a tensor whose offset is a multiple of this, which suits Windows too.
_MAPPING_ALIGNMENT = 64 << 10
_MAPPED_FROM = 1 << 20
_ALIGNMENT = 64


class _Payload(NamedTuple):
    tensor: Tensor
    proto: TensorProto
    movable: bool


class Layout(Writer):
    """A model as a small proto, in which each large payload is a placeholder that holds its index.

    `shards` lists the pieces of each data file, and is empty until `move_out` is called.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._payloads: list[_Payload] = []
        self._locations: list[tuple[StringStringEntryProto, int]] = []
        self.shards: list[list[Piece]] = []
        self.proto = self.model(model)

    def copies(self, source: StoredTensor) -> bool:
        source.require_available()
        if small := source.nbytes < wire.LARGE:
            source.check()
        return small and source.region is None

    def payload(self, source: Tensor, proto: TensorProto, weight: bool) -> None:
        if source.nbytes < wire.LARGE:
            super().payload(source, proto, weight)
            return
        source.require_available()
        proto.raw_data = len(self._payloads).to_bytes(wire.LARGE, "little")
        # Shape inference reads lists such as Split's sizes, and cannot read external data.
        sizes = source.dtype is DataType.INT64 and len(source.shape) == 1 and source.size <= 8192
        self._payloads.append(_Payload(source, proto, weight and not sizes))

    def move_out(self, max_shard_bytes: int | None) -> None:
        """Make the weights external data. A tensor larger than a shard gets one to itself."""
        end = 0
        places: dict[Tensor, tuple[int, int]] = {}
        for tensor, proto, movable in self._payloads:
            if not movable:
                continue
            length = tensor.nbytes
            if tensor not in places:
                gap = -end % (_MAPPING_ALIGNMENT if length >= _MAPPED_FROM else _ALIGNMENT)
                if not self.shards or (max_shard_bytes and end + gap + length > max_shard_bytes):
                    self.shards.append([])
                    end = gap = 0
                self.shards[-1] += [memoryview(bytes(gap)), tensor]
                places[tensor] = len(self.shards) - 1, end + gap
                end += gap + length
            shard, offset = places[tensor]
            proto.ClearField("raw_data")
            proto.data_location = TensorProto.EXTERNAL
            self._locations.append((proto.external_data.add(key="location"), shard))
            proto.external_data.add(key="offset", value=str(offset))
            proto.external_data.add(key="length", value=str(length))

    def model_file(self, shard_names: list[str]) -> list[Piece] | None:
        """The pieces of the model's own file, or None if that would be too large for protobuf."""
        for entry, shard in self._locations:
            entry.value = shard_names[shard]
        try:
            data = memoryview(self.proto.SerializeToString())
        except EncodeError:
            return None

        def splice(start: int, end: int, fields: list[wire.Field]) -> list[Piece]:
            for field in fields:
                if field.number == wire.RAW_DATA:
                    index = int.from_bytes(data[field.start : field.start + 8], "little")
                    tensor = self._payloads[index].tensor
                    header = wire.header(wire.RAW_DATA, tensor.nbytes)
                    return [data[start : field.tag], header, tensor, data[field.end : end]]
            return [data[start:end]]

        embedded = len(self._payloads) > len(self._locations)
        pieces: list[Piece] = wire.edit_tensors(data, splice) if embedded else [data]
        return pieces if sum(piece.nbytes for piece in pieces) <= MAX_PROTO_BYTES else None
