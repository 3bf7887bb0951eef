"""The passes that skip dead work, and the account of what they did.

Every job has an account, but few run a pass, so each imports its analysis on demand.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from onnxsmith import diagnostics
from onnxsmith.diagnostics import Level
from onnxsmith.diagnostics.diagnostic import printable
from onnxsmith.ir import Model
from onnxsmith.optimizer.dead_work.assumptions import sizes_of_full_inputs

if TYPE_CHECKING:
    from onnxsmith.optimizer.dead_work.flow import Blocked
    from onnxsmith.optimizer.dead_work.zeros import Padding


@dataclass
class DeadWork:
    """How many matrix products run on the selected rows alone, and how many skip padding.

    `obstacle` says why padding is still computed, and `padding` which outputs have zeros for it.
    """

    narrowed: int = 0
    packed: int = 0
    obstacle: str | None = None
    padding: Padding | None = None

    def zero_padding(self, model: Model) -> None:
        from onnxsmith.optimizer.dead_work.zeros import find_padding

        with sizes_of_full_inputs(model):
            self.padding = find_padding(model)
        self.padding.zero_outputs(model)

    def push_slices(self, model: Model) -> bool:
        from onnxsmith.optimizer.dead_work.slices import push_slices

        with sizes_of_full_inputs(model):
            self.narrowed = push_slices(model)
        return self.narrowed > 0

    def pack_tokens(self, model: Model, *, by_sequence: bool = True) -> bool:
        from onnxsmith.optimizer.dead_work.candidates import other_obstacles, pack_candidates

        packed, obstacles = pack_candidates(model, by_sequence)
        self.packed += packed
        if not obstacles and not self.packed:
            obstacles = other_obstacles(model.graph, self.padding is not None)
        if obstacles:
            self._note(obstacles[0])
        return self.packed > 0

    def _note(self, blocked: Blocked) -> None:
        from onnxsmith.optimizer.dead_work.flow import PerTokenOutput

        self.obstacle = str(blocked)
        if self.padding is not None:
            message = f"padding gives zeros, but is still computed: {blocked}"
            diagnostics.report("padding-computed", message, level=Level.WARNING)
        elif isinstance(blocked, PerTokenOutput):
            self.obstacle += "; see the options skip_padding and outputs"

    def __str__(self) -> str:
        return "\n".join(self.summary())

    def summary(self) -> list[str]:
        """No lines, if there is nothing to say."""
        skipped, lines = [], []
        if self.packed:
            skipped.append(f"padding in {_products(self.packed)}")
        if self.narrowed:
            skipped.append(f"rows that no output reads in {_products(self.narrowed)}")
        if skipped:
            lines.append(f"skipped: {', and '.join(skipped)}")
        if self.obstacle:
            lines.append(f"padding is computed: {self.obstacle}")
        if self.padding and self.padding.outputs:
            mask, value, outputs = self.padding
            lines.append(f"zeros where {mask} is {value}: {', '.join(outputs)}")
        return [printable(line) for line in lines]


def _products(count: int) -> str:
    return "1 matrix product" if count == 1 else f"{count} matrix products"
