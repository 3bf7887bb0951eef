"""Unique names for values, and the modules that the names in a file tell of."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from onnxsmith.ir.graph import Graph
from onnxsmith.ir.node import Node, Value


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


def defined_values(graph: Graph, constants: list[Value], nodes: list[Node]) -> list[Value]:
    """The values that `graph` defines, in the order in which they may choose their names."""
    made = [*constants, *(value for node in nodes for value in node.outputs)]
    return [*graph.inputs, *(value for value in made if graph in value._output_of), *made]


def name_values(graph: Graph) -> None:
    """Give the inputs and the nodes' outputs the unique names that saving would."""
    names = Names()
    values = defined_values(graph, graph.initializers, graph.nodes())
    with names.scope(graph, values):
        for value in values:
            value.name = names[value]


def _stem(value: Value) -> str:
    """Values are numbered within their module, so a change elsewhere leaves their names alone."""
    if (node := value._producer) is None:
        return "input" if value.const_value is None else "const"
    kind = node.op_type.lower() or "value"
    path = node.origin and node.origin.module_path
    return f"{path}/{kind}" if path else kind


def module_of(node: Node) -> tuple[str, ...]:
    """The path of the module that a node came from, as far as it or its file says."""
    if node.origin and node.origin.module_path:
        return tuple(node.origin.module_path.split("."))
    if node._notes and (scopes := node.metadata_props.get("pkg.torch.onnx.name_scopes")):
        *modules, _ = re.findall(r"'([^']*)'", scopes) or [""]  # the last is the operator's
        return tuple(modules[-1].split(".")) if modules and modules[-1] else ()
    if not node.name or " " in node.name:
        return ()
    path: list[str] = []
    previous = ""
    for scope in filter(None, node.name.split("/")[:-1]):
        # TorchScript's exporter repeats a container's name: /layer1/layer1.0/Conv.
        path += scope.removeprefix(f"{previous}.").split(".")
        previous = scope
    return tuple(path)
