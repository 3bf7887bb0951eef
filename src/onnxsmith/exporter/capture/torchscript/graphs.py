"""A TorchScript graph as Python statements, with the stretch of code that each branch decides."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from onnxsmith.diagnostics import Location
from onnxsmith.exporter.capture.torchscript.numbers import Operation
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.ir import Origin

Name: TypeAlias = str  # of a value, which is set once in its graph


@dataclass(eq=False)
class Statement:
    node: torch.Node
    kind: str
    inputs: list[Name]
    outputs: list[Name]
    blocks: list[Block]
    operation: Operation | None = None  # found when it first runs

    @cached_property
    def reads(self) -> list[Name]:
        """The values from outside that it or its blocks use."""
        inner = (name for block in self.blocks for name in block.reads)
        return list(dict.fromkeys([*self.inputs, *inner]))

    @cached_property
    def python_outputs(self) -> set[Name]:
        """Those that are no tensors."""
        return set(_names(x for x in self.node.outputs() if x.type().kind() != "TensorType"))

    @cached_property
    def gives_flags(self) -> bool:
        """Joined, two different bools would hide what each side has found out about sizes."""
        return any(value.type().kind() == "BoolType" for value in self.node.outputs())

    @cached_property
    def origin(self) -> Origin:
        line = re.search(r'File "(.*)", line (\d+)|^(.+)\((\d+)\): ', str(self.node.sourceRange()))
        location = line and Location(line[1] or line[3], int(line[2] or line[4]))
        calls = self.node.getModuleHierarchy().split(".")
        names = (call.partition("(")[0] for call in calls)
        path = ".".join(name for name in names if name != "SELF" and "UNKNOWN" not in name)
        return Origin(location, path or None)


@dataclass(eq=False)
class Block:
    inputs: list[Name]
    statements: list[Statement]
    outputs: list[Name]
    _spans: dict[int, int] = field(default_factory=dict)

    @cached_property
    def reads(self) -> list[Name]:
        """The values from outside that it uses."""
        own = {*self.inputs, *(name for each in self.statements for name in each.outputs)}
        used = [*reads_of(self.statements), *self.outputs]
        return [name for name in dict.fromkeys(used) if name not in own]

    @cached_property
    def _last_uses(self) -> dict[Name, int]:
        uses = {name: at for at, each in enumerate(self.statements) for name in each.reads}
        return uses | dict.fromkeys(self.outputs, len(self.statements))

    def live_after(self, start: int, stop: int) -> list[Name]:
        """What the statements in this range set, and later ones use."""
        made = (name for each in self.statements[start:stop] for name in each.outputs)
        return [name for name in made if self._last_uses.get(name, 0) >= stop]

    def span(self, start: int) -> int:
        """Where the Python values that a statement gives have all gone into tensors.

        The sides of a branch may differ in a flag, an axis or a None. By then they can be joined.
        """
        if start not in self._spans:
            following: set[Name] = set()
            position, stop = start, start + 1
            while position < min(stop, len(self.statements)):
                statement = self.statements[position]
                if position == start or not following.isdisjoint(statement.reads):
                    following |= statement.python_outputs
                    ends = (self._last_uses.get(name, 0) + 1 for name in statement.python_outputs)
                    stop = max(stop, max(ends, default=0))
                position += 1
            self._spans[start] = min(stop, len(self.statements))
        return self._spans[start]


def reads_of(statements: Sequence[Statement]) -> list[Name]:
    """The values that were set before these statements, and that they use."""
    own = {name for each in statements for name in each.outputs}
    used = dict.fromkeys(name for each in statements for name in each.reads)
    return [name for name in used if name not in own]


def block_of(source: torch.Graph | torch.Block) -> Block:
    statements = [
        Statement(
            node,
            node.kind(),
            _names(node.inputs()),
            _names(node.outputs()),
            [block_of(block) for block in node.blocks()],
        )
        for node in source.nodes()
    ]
    return Block(_names(source.inputs()), statements, _names(source.outputs()))


def _names(values: Iterable[torch.Value]) -> list[Name]:
    """Each is unique, and says in an error which variable is meant."""
    stems = ((value.debugName().partition(".")[0], value.unique()) for value in values)
    return [f"{stem if stem.isidentifier() else 'value'}_{number}" for stem, number in stems]
