"""Input checks that depend on data, as part of the trace.

Each guard passes on a hidden tensor, the token, whose value is 1. So it lies on the side of a
branch where it was met. In the end a result is multiplied by the token, which keeps it alive.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from onnxsmith.exporter.capture.memory import Memory
from onnxsmith.exporter.capture.recorder import Recorder
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.exporter.trace.entries import Guard, Ref
from onnxsmith.sizes.scalars import Truth

Tensors = Sequence[torch.Tensor]


class DataGuards:
    def __init__(self, recorder: Recorder, memory: Memory, enabled: bool) -> None:
        self._recorder, self._memory = recorder, memory
        self._enabled = enabled
        self.checks: dict[str, str] = {}  # the reason for each, by its condition's text
        self.token = memory.literal(torch.ones((), dtype=torch.float32, device="cpu"))
        self.token.born = 0
        self._unguarded = self.token.ref

    def add(self, truth: Truth, reason: str) -> None:
        self._memory.write(self.token, self.guarded(self.token.ref, truth, reason))

    def guarded(self, token: Ref, truth: Truth, reason: str) -> Ref:
        """The token's value after one more guard."""
        text = self._recorder.record.format(truth)
        self.checks[text] = reason
        if not self._enabled:
            return token
        guard = Guard(token, truth, f"{text} ({reason})", origin=self._recorder.origins.here())
        return self._recorder.add(guard, [token.meta])[0]

    def attach(self, results: Tensors) -> Tensors:
        """The same values, one of which now depends on the guards so far."""
        if self.token.ref is self._unguarded or not results:
            return results
        plain = (x for x in results if x.dtype.itemsize > 1 and not x.is_complex())
        chosen = next(plain, results[0])
        one = self.token.to(chosen.dtype)
        guarded = chosen & one if chosen.dtype == torch.bool else chosen * one
        return [guarded if result is chosen else result for result in results]

    @contextmanager
    def apart(self) -> Iterator[Callable[[Tensors], Tensors]]:
        """For the body of a loop, whose guards are attached to its own results."""
        outer = self.token.ref
        self._memory.write(self.token, self._unguarded)
        yield self.attach
        self._memory.write(self.token, outer)
