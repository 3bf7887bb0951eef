"""What a calling frame is doing. Each question takes constant time, however long its function."""

from __future__ import annotations

import bisect
import dis
import functools
import weakref
from collections.abc import Callable
from types import CodeType, FrameType
from typing import TypeVar

_Result = TypeVar("_Result")


def per_code(make: Callable[[CodeType], _Result]) -> Callable[[CodeType], _Result]:
    """Cache by identity: code objects are slow to hash, and compare equal across files."""
    cache: dict[int, _Result] = {}

    @functools.wraps(make)
    def cached(code: CodeType) -> _Result:
        if (key := id(code)) not in cache:
            cache[key] = make(code)
            weakref.finalize(code, cache.pop, key, None).atexit = False
        return cache[key]

    return cached


def unpacked_count(caller: FrameType) -> int | None:
    """How many names the current call is unpacked into, as in `y, mask = op.Dropout(x)`."""
    offsets, counts = _instructions(caller.f_code)
    return counts[bisect.bisect(offsets, caller.f_lasti)]


def current_line(frame: FrameType) -> int:
    starts, lines = _lines(frame.f_code)
    return lines[bisect.bisect(starts, frame.f_lasti) - 1]


@per_code
def _instructions(code: CodeType) -> tuple[list[int], list[int | None]]:
    found = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    counts = [each.argval if each.opname == "UNPACK_SEQUENCE" else None for each in found]
    return [each.offset for each in found], counts


@per_code
def _lines(code: CodeType) -> tuple[list[int], list[int]]:
    found = list(code.co_lines())
    return [start for start, _, _ in found], [line or code.co_firstlineno for *_, line in found]
