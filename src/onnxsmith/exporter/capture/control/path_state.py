"""All the state that differs between the ways through a scope."""

from __future__ import annotations

from collections.abc import Iterable

from onnxsmith.exporter.capture.control.snapshot import Change, Snapshot
from onnxsmith.exporter.capture.memory import Memory
from onnxsmith.exporter.capture.recorder import Recorder
from onnxsmith.exporter.proxies.tensors import Traced
from onnxsmith.exporter.trace.entries import Entry, Ref
from onnxsmith.sizes.scalars import Condition


class PathState:
    """The state at the start of a scope: what is known of sizes, tensors' values, and Python's.

    Each way through the scope starts with `fork`, and ends by restoring Python and the tensors.
    """

    def __init__(self, recorder: Recorder, memory: Memory, snapshot: Snapshot, born: int) -> None:
        self._recorder, self._memory, self._shape_env = recorder, memory, recorder.shape_env
        self.snapshot = snapshot
        self.born = born  # tensors that are made later belong to one way
        self._outer = self._shape_env.path
        self._joined = self._outer.fork()
        self._stale = self._stale_on_any_way = memory.possible_aliases.stale
        self._entries = self._writes = self._specialized = 0

    def fork(self) -> None:
        self._shape_env.path = self._outer.fork()
        self._memory.possible_aliases.stale = self._stale
        self._entries = len(self._recorder.log)
        self._writes = len(self._memory.journal)
        self._specialized = len(self._shape_env.specialized)

    def entries(self) -> list[Entry]:
        """Those that were recorded since the fork."""
        return self._recorder.log[self._entries :]

    def older_tensors_written(self) -> list[Traced]:
        return [t for t, _ in self._memory.journal[self._writes :] if t.born < self.born]

    def restore_python(self) -> list[Change]:
        """Returns the containers that had changed, with what they held."""
        return self.snapshot.undo()

    def restore_tensors(self) -> dict[int, tuple[Traced, Ref]]:
        """Returns the older tensors that were written to, with the values that they had."""
        return self._memory.undo(self._writes, self.born)

    def discard(self) -> None:
        """Forget the writes and the specializations of a way that failed."""
        self.restore_tensors()
        del self._shape_env.specialized[self._specialized :]
        self._recorder.failure = None

    def return_to(self, sides: Iterable[Condition]) -> None:
        """Assume only what held at a branch, to which these sides lead, in order to join it."""
        self._shape_env.path.sides = [*self._outer.sides, *sides]
        self._shape_env.path.guarded = list(self._outer.guarded)

    def keep_facts(self) -> None:
        """Note what the present way has learnt that still holds after the scope."""
        self._joined.absorb(self._shape_env.path)
        self._stale_on_any_way |= self._memory.possible_aliases.stale

    def close(self) -> None:
        self._shape_env.path = self._joined
        self._memory.possible_aliases.stale = self._stale_on_any_way
