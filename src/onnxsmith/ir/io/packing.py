"""Elements to and from the bytes that ONNX stores: little-endian, narrow types bit-packed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from onnxsmith.ir.dtypes import DataType
from onnxsmith.ir.tensors import Array


def pack(blocks: Iterable[Array], dtype: DataType) -> Iterator[Array]:
    """The stored form of contiguous blocks, as flat uint8 arrays. Whole-byte types are views."""
    bits, stored = dtype.bitwidth, _little_endian(dtype)
    octets = (block.astype(stored, copy=False).reshape(-1).view(np.uint8) for block in blocks)
    if bits >= 8:
        yield from octets
        return
    group = math.lcm(bits, 8) // bits
    left = np.empty(0, np.uint8)
    for codes in octets:
        codes = np.concatenate([left, codes]) if left.size else codes
        whole = codes.size - codes.size % group
        yield _pack_groups(codes[:whole].reshape(-1, group), bits)
        left = codes[whole:]
    if left.size:
        last = np.pad(left, (0, group - left.size))
        yield _pack_groups(last[None], bits)[: -(-left.size * bits // 8)]


def unpack(data: bytes | memoryview | Array, dtype: DataType, shape: tuple[int, ...]) -> Array:
    """The array that a buffer stores: a view of it, unless the type is narrower than a byte."""
    bits = dtype.bitwidth
    if bits >= 8:
        array = np.frombuffer(data, _little_endian(dtype))
        return array.astype(dtype.numpy(), copy=False).reshape(shape)
    width = math.lcm(bits, 8) // 8
    octets = np.frombuffer(data, np.uint8)
    octets = np.pad(octets, (0, -octets.size % width)).reshape(-1, width)
    codes = np.empty((len(octets), width * 8 // bits), np.uint8)
    for index in range(codes.shape[1]):
        byte, shift = divmod(index * bits, 8)
        codes[:, index] = octets[:, byte] >> shift
        if shift + bits > 8:
            codes[:, index] |= octets[:, byte + 1] << (8 - shift)
    codes &= (1 << bits) - 1
    return codes.reshape(-1)[: math.prod(shape)].view(dtype.numpy()).reshape(shape)


def _pack_groups(groups: Array, bits: int) -> Array:
    octets = np.zeros((len(groups), groups.shape[1] * bits // 8), np.uint8)
    for index in range(groups.shape[1]):
        byte, shift = divmod(index * bits, 8)
        codes = groups[:, index] & ((1 << bits) - 1)
        octets[:, byte] |= codes << shift
        if shift + bits > 8:
            octets[:, byte + 1] |= codes >> (8 - shift)
    return octets.reshape(-1)


def _little_endian(dtype: DataType) -> np.dtype[Any]:
    return dtype.numpy() if np.little_endian else dtype.numpy().newbyteorder("<")
