"""Just enough of protobuf's wire format to find the large payloads in a serialized model.

Loading cuts them out before protobuf parses the rest, and saving splices them in after protobuf
has serialized the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

from google.protobuf.message import DecodeError

LARGE = 1024
RAW_DATA = 9
_MAX_DEPTH = 100

# The fields of each message that can lead to a tensor.
_ROUTES = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 10: "tensor", 6: "graph", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {},
}


class TruncatedError(DecodeError):
    """A field goes on past the end of its message."""


class Field(NamedTuple):
    """A length-delimited field: where its tag starts, and where its content starts and ends."""

    number: int
    tag: int
    start: int
    end: int


class _HasBytes(Protocol):
    @property
    def nbytes(self) -> int: ...


_Piece = TypeVar("_Piece", bound=_HasBytes)
# Given a tensor's start, end and large fields, its new bytes in pieces.
Edit = Callable[[int, int, list[Field]], list[_Piece]]


def edit_tensors(data: memoryview, edit: Edit[_Piece]) -> list[memoryview | _Piece]:
    """The pieces of the model `data`, after `edit` of each tensor of `LARGE` bytes or more."""
    return _edit(data, "model", 0, len(data), edit, 0)


def header(number: int, length: int) -> memoryview:
    """The tag and length of a length-delimited field."""
    encoded = bytearray()
    for value in (number << 3 | 2, length):
        while value > 0x7F:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return memoryview(encoded)


def _edit(
    data: memoryview, kind: str, start: int, end: int, edit: Edit[_Piece], depth: int
) -> list[memoryview | _Piece]:
    if depth > _MAX_DEPTH:
        raise DecodeError("messages are nested too deeply")
    fields = _large_fields(data, start, end)
    if kind == "tensor":
        return [*edit(start, end, fields)]
    pieces: list[memoryview | _Piece] = []
    for field in fields:
        if inner_kind := _ROUTES[kind].get(field.number):
            inner = _edit(data, inner_kind, field.start, field.end, edit, depth + 1)
            length = sum(piece.nbytes for piece in inner)
            pieces += [data[start : field.tag], header(field.number, length), *inner]
            start = field.end
    return [*pieces, data[start:end]]


def _large_fields(data: memoryview, position: int, end: int) -> list[Field]:
    found = []
    while position < end:
        tag_at, tag = position, data[position]
        if tag & 0x87 == 2 and position + 1 < end and (length := data[position + 1]) < 0x80:
            position += 2 + length  # most nodes and types
            continue
        tag, position = _varint(data, position, end)
        if tag < 8:
            raise DecodeError(f"byte {tag_at} starts no field")
        if tag & 7 == 2:
            length, position = _varint(data, position, end)
            if length >= LARGE:
                found.append(Field(tag >> 3, tag_at, position, position + length))
            position += length
        elif tag & 7 == 0:
            position = _varint(data, position, end)[1]
        elif tag & 7 in (1, 5):
            position += 8 if tag & 7 == 1 else 4
        else:
            raise DecodeError(f"byte {tag_at} starts no field")
    if position > end:
        raise TruncatedError("a field runs past the end")
    return found


def _varint(data: memoryview, start: int, end: int) -> tuple[int, int]:
    value = 0
    for count, position in enumerate(range(start, min(start + 10, end))):
        value |= (data[position] & 0x7F) << 7 * count
        if data[position] < 0x80:
            return value, position + 1
    if start + 10 > end:
        raise TruncatedError("a number runs past the end")
    raise DecodeError(f"the number at byte {start} has no end")
