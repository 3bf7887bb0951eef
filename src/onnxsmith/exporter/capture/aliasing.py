"""Whether `reshape` and `contiguous` share memory with their source, which may depend on sizes.

It seldom matters, so at first the result is taken for a copy, and linked to its source. If one of
them is written to and the other is then read, the trace starts again, and asks the question at
that line as a branch on sizes. The tensors that joins and loops make are linked in the same way.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from onnxsmith.exporter.capture.signals import Reason, Restart
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.ir import Dim
from onnxsmith.sizes import scalars
from onnxsmith.sizes.scalars import Truth

Ask = Callable[[Truth], bool]


@dataclass(eq=False)
class _Group:
    """Tensors that may all be one piece of memory, and the markers of the places that made them."""

    members: list[torch.Tensor]
    markers: set[Hashable] = field(default_factory=set)


class PossibleAliases:
    def __init__(self) -> None:
        self.exact: set[Hashable] = set()  # the markers of the places where it has mattered
        self.stale: frozenset[int] = frozenset()  # tensors that another's write may have changed
        self._groups: dict[int, _Group] = {}

    def start_over(self) -> None:
        self._groups.clear()
        self.stale = frozenset()

    def link(self, source: torch.Tensor, copy: torch.Tensor, marker: Hashable) -> None:
        both = (self._groups.setdefault(id(each), _Group([each])) for each in (source, copy))
        small, large = sorted(both, key=lambda group: len(group.members))
        if small is not large:
            large.members += small.members
            large.markers |= small.markers
            self._groups.update(dict.fromkeys(map(id, small.members), large))
        large.markers.add(marker)

    def group_of(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        return group.members if (group := self._groups.get(id(tensor))) else [tensor]

    def on_write(self, tensor: torch.Tensor) -> None:
        if group := self._groups.get(id(tensor)):
            self.on_read(tensor)
            self.stale |= {id(other) for other in group.members if other is not tensor}

    def on_read(self, tensor: torch.Tensor) -> None:
        if id(tensor) in self.stale:
            self.exact |= self._groups[id(tensor)].markers
            raise Restart(Reason.EXACT_ALIAS)


def is_proved(truth: Truth) -> bool:
    return truth is True


def is_contiguous(sizes: Sequence[Dim], strides: Sequence[Dim], ask: Ask) -> bool:
    runs = _runs(sizes, strides, ask)
    return not runs or (len(runs) == 1 and ask(scalars.is_zero(runs[0][1] - 1)))


def view_strides(
    sizes: Sequence[Dim], strides: Sequence[Dim], wanted: Sequence[Dim], ask: Ask
) -> list[Dim] | None:
    """The strides that show the same elements with the `wanted` sizes, if there are any."""
    left, found = list(wanted), list[Dim]()
    for count, stride in _runs(sizes, strides, ask):
        covered: Dim = 1
        while not ask(scalars.is_zero(count - covered)):
            if not left or ask(scalars.is_nonnegative(covered - count)):
                return None
            found.append(covered * stride)
            covered *= left.pop()
    return [*[1] * len(left), *found[::-1]]


def _runs(sizes: Sequence[Dim], strides: Sequence[Dim], ask: Ask) -> list[tuple[Dim, Dim]]:
    """The count and the stride of each evenly spaced stretch of axes, from the last axis on."""
    runs: list[tuple[Dim, Dim]] = []
    for size, stride in zip(sizes[::-1], strides[::-1]):
        continues = scalars.is_zero(stride - runs[-1][0] * runs[-1][1]) if runs else False
        if continues is not True and ask(scalars.is_zero(size - 1)):
            continue
        if ask(continues):
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        else:
            runs.append((size, stride))
    return runs
