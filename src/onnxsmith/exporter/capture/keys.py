"""Dynamic sizes as members of sets, keys of dicts, and arguments of cached functions.

Equal keys must have equal hashes. So a size is first compared with each plain number that it may
meet, which is a branch, and hashes as the one that it equals. Sizes that equal none of them share
one hash, and Python then compares those itself. Where the numbers are unknown, it is specialized.
"""

from __future__ import annotations

import enum
import itertools
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import FrameType

import numpy as np

from onnxsmith.exporter.capture.origins import Origins
from onnxsmith.exporter.capture.python import frames
from onnxsmith.exporter.capture.python.lookups import Kind, lookup_at
from onnxsmith.exporter.capture.shape_env import ShapeEnv
from onnxsmith.exporter.capture.specialization import SizeQuestions
from onnxsmith.exporter.proxies.listener import active_listener
from onnxsmith.exporter.proxies.numbers import ScalarNode, from_torch
from onnxsmith.exporter.torch_internals import Tensor, patched, torch
from onnxsmith.ir import Origin

_SHARED_HASH = hash(object())
_salts = itertools.count()
# Keys that hide no plain number.
_TRANSPARENT = (str, bytes, type(None), enum.Enum, torch.dtype, torch.device, Tensor, torch.SymInt)


@dataclass
class _Memo:
    """A container that was given a size as a key, and the plain numbers that it held then."""

    keys: Collection[object]
    numbers: list[int]
    size: torch.SymInt
    origin: Origin


class SizeKeys:
    def __init__(self, shape_env: ShapeEnv, origins: Origins, sizes: SizeQuestions) -> None:
        self._shape_env, self._origins, self._sizes = shape_env, origins, sizes
        self._memos: list[_Memo] = []
        self._path, self._salt = shape_env.path, next(_salts)

    def installed(self) -> AbstractContextManager[None]:
        plain = torch.SymInt.__hash__

        def hash_of(size: torch.SymInt) -> int:
            is_ours = isinstance(size.node, ScalarNode) and active_listener.get()
            return self._hash(size, sys._getframe(1)) if is_ours else plain(size)

        return patched(torch.SymInt, "__hash__", hash_of)

    def check_memos(self) -> None:
        """A key that came later than a size, and may equal it, was never compared with it."""
        for memo in self._memos:
            patterns = {_pattern(key) for key in memo.keys if _is_symbolic(key)}
            now = _numbers_in(key for key in memo.keys if not _is_symbolic(key))
            if patterns and (len(patterns) > 1 or now != memo.numbers):
                self._shape_env.specialized.append((from_torch(memo.size), memo.origin))
        self._memos.clear()

    def _hash(self, size: torch.SymInt, frame: FrameType) -> int:
        if isinstance(scalar := from_torch(size), int):
            return hash(scalar)
        frame = next(each for each in frames.outwards(frame) if each.f_code.co_name != "__hash__")
        if frames.module_of(frame).startswith(frames.TRACING_PACKAGES):  # a container is put back
            return _SHARED_HASH
        if (lookup := lookup_at(frame)) is None:
            return hash(self._sizes.specialize(scalar))
        if lookup.kind is Kind.CACHED_CALL:
            return hash((scalar, self._salt_of_path()))
        keys = lookup.keys
        is_listed = isinstance(keys, list | tuple)
        candidates = _numbers_in(key for key in keys if is_listed or not _is_symbolic(key))
        if candidates is None:
            return hash(self._sizes.specialize(scalar))
        if lookup.kind is Kind.STORE:
            self._memos.append(_Memo(keys, candidates, size, self._origins.here()))
        return next((hash(number) for number in candidates if size == number), _SHARED_HASH)

    def _salt_of_path(self) -> int:
        """A cache may miss, as it then computes the same. It must miss what another run left."""
        if self._path is not self._shape_env.path:
            self._path, self._salt = self._shape_env.path, next(_salts)
        return self._salt


def _leaves(key: object) -> Iterator[object]:
    if isinstance(key, tuple | frozenset):
        for part in key:
            yield from _leaves(part)
    else:
        yield key


def _pattern(key: object) -> tuple[bool, ...]:
    return tuple(isinstance(leaf, torch.SymInt) for leaf in _leaves(key))


def _is_symbolic(key: object) -> bool:
    return any(_pattern(key))


def _numbers_in(keys: Iterable[object]) -> list[int] | None:
    """The whole numbers in keys, or None if a key may hide some."""
    found: set[int] = set()
    for leaf in (leaf for key in keys for leaf in _leaves(key)):
        if isinstance(leaf, int | float | np.integer | np.floating):
            if float(leaf).is_integer():
                found.add(int(leaf))
        elif not isinstance(leaf, _TRANSPARENT) and type(leaf).__hash__ is not object.__hash__:
            return None
    return sorted(found)
