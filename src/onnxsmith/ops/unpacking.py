"""How many outputs a caller wants, as in `y, mask = op.Dropout(x)`."""

from __future__ import annotations

import bisect
import dis
from functools import lru_cache
from types import CodeType, FrameType


def unpacked_count(caller: FrameType) -> int | None:
    """The number of names that the result of the caller's current call is unpacked into."""
    offsets, counts = _instructions(caller.f_code)
    return counts[bisect.bisect(offsets, caller.f_lasti)]


@lru_cache(256)
def _instructions(code: CodeType) -> tuple[list[int], list[int | None]]:
    found = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    counts = [each.argval if each.opname == "UNPACK_SEQUENCE" else None for each in found]
    return [each.offset for each in found], counts
