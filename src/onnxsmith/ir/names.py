"""Unique names for values, chosen without changing the model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from onnxsmith.ir.graph import Graph
from onnxsmith.ir.node import Value


class Numbering:
    """Gives the first of `stem`, `stem_1`, `stem_2` and so on that is not `taken`, and takes it."""

    def __init__(self, taken: Iterable[str | None] = ()) -> None:
        self.taken = set(taken)
        self._next: dict[str, int] = {}

    def fresh(self, stem: str) -> str:
        number = self._next.get(stem, 0)
        while (name := f"{stem}_{number}" if number else stem) in self.taken:
            number += 1
        self._next[stem] = number + 1
        self.taken.add(name)
        return name


class Names(dict[Value | None, str]):
    """The name of each value that the graph being written can see.

    A value keeps its label unless a visible value has it. Sibling subgraphs may share a name, and
    a subgraph may use those of its owner's outputs, which do not exist yet while it runs.
    """

    def __init__(self) -> None:
        super().__init__({None: ""})
        self._visible: set[str] = set()
        self._numbering = Numbering()

    @contextmanager
    def scope(self, graph: Graph, values: Iterable[Value]) -> Iterator[None]:
        """Name `values`, the first of which has the first choice, while `graph` is written."""
        visible = self._visible
        pending = [self[v] for v in graph.owner.outputs if v in self] if graph.owner else []
        pending = [name for name in pending if name in visible]
        visible.difference_update(pending)
        own, nameless = [], []
        for value in dict.fromkeys(values):
            label = value.name
            own.append(value)
            if label and label not in visible:
                self[value] = label
                visible.add(label)
            elif label == "" and value._producer is not None and not value.use_count():
                self[value] = ""
            else:
                nameless.append(value)
        self._numbering.taken.update([self[value] for value in own if value in self])
        for value in nameless:
            self.add(value)
        yield
        visible.difference_update([self.pop(value) for value in own])
        visible.update(pending)

    def add(self, value: Value) -> str:
        """Give a name that no graph has used, and that stays visible from now on."""
        self[value] = name = self.fresh(value.name or _stem(value))
        return name

    def fresh(self, stem: str) -> str:
        name = self._numbering.fresh(stem)
        self._visible.add(name)
        return name


def _stem(value: Value) -> str:
    if value._producer is not None:
        return value._producer.op_type.lower() or "value"
    return "input" if value.const_value is None else "const"
