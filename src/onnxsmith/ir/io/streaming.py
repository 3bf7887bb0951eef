"""Writing bytes and tensors to a file, with the next block made while the last one is written."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, TypeAlias

import numpy as np

from onnxsmith.ir.io.stored import stored_bytes
from onnxsmith.ir.tensors import CHUNK_BYTES, Tensor

Piece: TypeAlias = memoryview | Tensor
_BLOCKS_AHEAD = 3
_GATHERED_BELOW = 256 << 10


def write_pieces(pieces: list[Piece], file: IO[bytes]) -> None:
    if sum(piece.nbytes for piece in pieces) <= CHUNK_BYTES:
        _write([*_blocks(pieces)], file)
        return
    # Once glibc has seen a large buffer freed, it reuses the blocks' memory instead of handing each
    # back to the system and faulting it in again, which costs a third of the time.
    np.empty(6 * CHUNK_BYTES, np.uint8)
    with ThreadPoolExecutor(1) as writer:
        pending: deque[Future[None]] = deque()
        for batch in _batches(_blocks(pieces)):
            pending.append(writer.submit(_write, batch, file))
            if len(pending) > _BLOCKS_AHEAD:
                pending.popleft().result()
        for write in pending:
            write.result()


def _blocks(pieces: list[Piece]) -> Iterator[memoryview]:
    for piece in pieces:
        if isinstance(piece, Tensor):
            yield from (block.data for block in stored_bytes(piece))
        else:
            yield piece


def _batches(blocks: Iterable[memoryview]) -> Iterator[list[bytearray | memoryview]]:
    """Small blocks are joined, since each write costs a system call and a wait for the GIL."""
    small = bytearray()
    for block in blocks:
        if block.nbytes >= _GATHERED_BELOW:
            yield [small, block]
            small = bytearray()
        else:
            small += block
            if len(small) >= CHUNK_BYTES:
                yield [small]
                small = bytearray()
    yield [small]


def _write(blocks: list[bytearray | memoryview], file: IO[bytes]) -> None:
    for block in blocks:
        view = memoryview(block)
        while view:  # an unbuffered file may take only a part
            written = file.write(view)
            view = view[len(view) if written is None else written :]
