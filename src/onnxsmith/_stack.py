"""Room on Python's frame stack, for work that calls deep."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


def with_room(work: Callable[[], Result]) -> Result:
    """CPython keeps frames in small chunks, and unmaps one as soon as it is empty, so a loop whose
    calls cross into a new chunk pays two system calls and a page fault in each turn.

    This frame claims half a megabyte that it never touches. Its chunk is then a megabyte, and all
    that `work` calls fits in the other half.
    """
    return work()


with_room.__code__ = with_room.__code__.replace(co_stacksize=1 << 16)
