"""Lists that other threads add to or take from, which must not be put back as a whole."""

from __future__ import annotations

import sys
import threading
from collections import deque

from onnxsmith.exporter.capture.python import frames
from onnxsmith.exporter.capture.python.call_graph import names_in

_CHANGING = {"append", "appendleft", "extend", "insert", "pop", "popleft"}
_DEEPEST = 3  # as in `self.model.log`


def lists_of_other_threads() -> set[int]:
    """The ids of the lists and deques that the running code of other threads names."""
    found: set[int] = set()
    if threading.active_count() == 1:
        return found
    tops = [top for thread, top in sys._current_frames().items() if thread != threading.get_ident()]
    for frame in (frame for top in tops for frame in frames.outwards(top)):
        names = names_in(frame.f_code)
        if not frames.is_models(frame) or names.isdisjoint(_CHANGING):
            continue
        values = [*frame.f_locals.values(), *map(frame.f_globals.get, names)]
        for _ in range(_DEEPEST):
            found.update(id(value) for value in values if isinstance(value, list | deque))
            states = [state for value in values if (state := getattr(value, "__dict__", None))]
            values = [state[name] for state in states for name in names if name in state]
    return found
