"""Reading and writing the values that TorchScript keeps in C++.

Torch hands Python an object or an enum only if its class was compiled in this process, which is not
so for a loaded file. A small graph can still reach each part of one.
"""

# Torch's stubs lack much of its graph API.
# mypy: disable-error-code="attr-defined"

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from onnxsmith.exporter.torch_internals import (
    get_script_attribute,
    run_graph,
    script_method,
    script_type,
    torch,
)

Step: TypeAlias = Callable[[torch.Graph, torch.Value], torch.Value]


def is_script_class(kind: torch.JitType) -> bool:
    """A class that is written in TorchScript, unlike those that C++ libraries register."""
    is_registered = kind.annotation_str.startswith("__torch__.torch.classes.")
    return kind.kind() == "ClassType" and not is_registered


def is_opaque(kind: torch.JitType) -> bool:
    """Whether a value of this type may hold an object or an enum."""
    if kind.kind() == "ClassType":
        return is_script_class(kind)
    return kind.kind() == "EnumType" or any(map(is_opaque, kind.containedTypes()))


def attributes_of(kind: torch.ClassType) -> dict[str, torch.JitType]:
    """Those of a script class, which are all set by its constructor."""
    graph = script_method(kind, "__init__").graph
    names = [node.s("name") for node in graph.nodes() if _sets_own_attribute(node, graph)]
    return dict(zip(dict.fromkeys(names), kind.containedTypes(), strict=True))


def _sets_own_attribute(node: torch.Node, graph: torch.Graph) -> bool:
    owner = next(graph.inputs())
    return node.kind() == "prim::SetAttr" and node.inputsAt(0).unique() == owner.unique()


def named_tuple_class(kind: torch.TupleType) -> type:
    """The class that torch gives Python for a tuple of this type."""
    graph = torch.Graph()
    none = graph.addInput().setType(torch.NoneType.get())
    graph.registerOutput(_add(graph, "prim::TupleConstruct", [none] * len(kind.elements()), kind))
    return type(run_graph(graph, None))


def run_node(node: torch.Node, *args: object) -> object:
    """The one result of a node, for plain values."""
    graph = torch.Graph()
    inputs = [graph.addInput().setType(value.type()) for value in node.inputs()]
    graph.registerOutput(_add(graph, node.kind(), inputs, node.output().type()))
    return run_graph(graph, *args)


def _add(
    graph: torch.Graph,
    operator: str,
    inputs: list[torch.Value],
    kind: torch.JitType,
    name: str | None = None,
) -> torch.Value:
    node = graph.insertNode(graph.create(operator, inputs, 1))
    if name is not None:
        node.s_("name", name)
    return node.output().setType(kind)


@dataclass(frozen=True)
class Place:
    """Where a value lies: the steps that lead to it from a module, or from a graph's constant."""

    root: torch.ScriptModule | torch.Node
    steps: tuple[Step, ...] = ()
    name: str | None = None  # of the attribute that the last step reads

    def attribute(self, name: str, kind: torch.JitType) -> Place:
        def step(graph: torch.Graph, owner: torch.Value) -> torch.Value:
            return _add(graph, "prim::GetAttr", [owner], kind, name)

        return Place(self.root, (*self.steps, step), name)

    def then(self, operator: str, kind: torch.JitType, *constants: object) -> Place:
        """The result of an operator, on this value and some constants."""

        def step(graph: torch.Graph, value: torch.Value) -> torch.Value:
            return _add(graph, operator, [value, *map(graph.insertConstant, constants)], kind)

        return Place(self.root, (*self.steps, step))

    def read(self) -> object:
        """The value, which must not be opaque."""
        if self._is_modules_own:
            return get_script_attribute(self.root, self.name)
        graph, value = self._graph(self.steps)
        graph.registerOutput(value)
        return run_graph(graph, *self._arguments)

    def write(self, value: object, kind: torch.JitType) -> None:
        """Set the attribute that this place is."""
        assert self.name is not None
        graph, owner = self._graph(self.steps[:-1])
        given = graph.addInput().setType(kind)
        graph.insertNode(graph.create("prim::SetAttr", [owner, given], 0)).s_("name", self.name)
        graph.registerOutput(graph.insertConstant(None))
        run_graph(graph, *self._arguments, value)

    @property
    def _is_modules_own(self) -> bool:
        return bool(self._arguments) and len(self.steps) == 1 and self.name is not None

    @property
    def _arguments(self) -> list[torch.ScriptModule]:
        return [] if isinstance(self.root, torch.Node) else [self.root]

    def _graph(self, steps: tuple[Step, ...]) -> tuple[torch.Graph, torch.Value]:
        graph = torch.Graph()
        if isinstance(self.root, torch.Node):
            value = graph.insertNode(graph.createClone(self.root, lambda given: given)).output()
        else:
            value = graph.addInput().setType(script_type(self.root))
        for step in steps:
            value = step(graph, value)
        return graph, value
