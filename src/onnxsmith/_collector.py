"""Python's cycle collector, held off while objects are made in bulk."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """The nodes of a new graph or module all stay alive, so scanning them only doubles the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def referrers(target: object) -> list[object]:
    """All that refers to the target. `gc.get_referrers` alone does not see frozen objects."""
    if not gc.get_freeze_count():
        return gc.get_referrers(target)
    gc.unfreeze()
    try:
        return gc.get_referrers(target)
    finally:
        gc.freeze()
