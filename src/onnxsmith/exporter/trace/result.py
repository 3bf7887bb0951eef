"""What a capture gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from onnxsmith.exporter.torch_internals import torch
from onnxsmith.exporter.trace.checks import Check
from onnxsmith.exporter.trace.entries import Entry, Loop, Ref
from onnxsmith.exporter.trace.record import Record
from onnxsmith.exporter.trace.schedule import Schedule
from onnxsmith.ir import Origin
from onnxsmith.ir.dims import Symbol
from onnxsmith.sizes.scalars import Condition

Given: TypeAlias = torch.Tensor | list[torch.Tensor]  # the value of a loop's parameter


@dataclass
class Trace:
    """The record of a model, where it starts and ends, and what it assumes of the inputs."""

    record: Record
    inputs: list[Ref]
    outputs: list[Ref]
    output_names: list[str]
    updates: dict[Ref, Ref]  # the last value of each input and buffer that forward writes to
    weights: list[Ref]
    weights_read: set[Ref]  # whose values steered the trace itself
    written: list[torch.Tensor]  # the real tensors that forward would change
    checks: list[Check]  # on the sizes of the inputs
    data_checks: dict[str, str]  # the reason for each guard on data, by its condition's text
    branches: dict[Condition, Origin]
    comparisons: dict[Condition, Origin]  # of sizes, that the model made and never branched on
    examined: set[Symbol]  # the axes that Python tested, or set against themselves
    uses_autograd: bool = False
    # To look into loops as if their bodies stood alone: the parameters' values on one trip.
    trips: dict[Loop, Sequence[Given]] = field(default_factory=dict)

    @property
    def results(self) -> list[Ref]:
        """What the graph returns: the outputs, then the updates."""
        return [*self.outputs, *self.updates.values()]

    @cached_property
    def schedule(self) -> Schedule:
        """One for all that follows the capture, since it remembers what each entry reads."""
        return Schedule(self.record)

    @cached_property
    def calls(self) -> Sequence[Entry]:
        """Each entry that the results can need, in order."""
        return self.schedule.everything(self.results)
