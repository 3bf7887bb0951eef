"""Generator functions. One is run to its end at once, which must make no difference."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Iterator

from onnxsmith.exporter.capture.control.branching import Branches
from onnxsmith.exporter.capture.control.rewriting import askers
from onnxsmith.exporter.capture.memory import Memory
from onnxsmith.exporter.capture.origins import Origins
from onnxsmith.exporter.proxies.lists import TracedList
from onnxsmith.exporter.proxies.tensors import Traced, owner


class Yielded:
    """What a rewritten generator function returns. Only its caller's own loop may use it."""

    def __init__(self, watch: Watch | None) -> None:
        self.items, self.watch = TracedList(), watch

    def __iter__(self) -> Iterator[object]:
        if self.watch:
            self.watch.refuse_other_use()
        return iter(self.items)


class Watch:
    """Of all that a generator can read, from the moment that it is called."""

    __slots__ = ("_branches", "_memory", "_origins", "_snapshot", "_tensors", "_writes")

    def __init__(
        self, origins: Origins, memory: Memory, branches: Branches, roots: Iterable[object]
    ) -> None:
        self._origins, self._memory, self._branches = origins, memory, branches
        self._snapshot, self._writes = branches.snapshot_of(roots), len(memory.journal)
        self._tensors = [(owner(t), owner(t).ref) for t in self._snapshot.reached(Traced)]

    def check(self) -> None:
        written = (tensor for tensor, _ in self._memory.journal[self._writes :])
        if (
            self._snapshot.changes()
            or not self._snapshot.is_whole
            or any(tensor.ref is not ref for tensor, ref in self._tensors)
            or any(tensor.weight is not None for tensor in written)
        ):
            message = "something that a generator can read is changed while it runs"
            raise self._origins.error("loop-state", message, "make a list of it first")

    def refuse_other_use(self) -> None:
        self._branches.rewrites.restart_with(itertools.islice(askers(sys._getframe()), 1))
        message = "a generator that loops over a dynamic size is kept, or passed on"
        raise self._origins.error("loop-state", message, "make a list of it where it is called")
