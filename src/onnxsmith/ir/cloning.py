"""Copies of models, graphs and runs of nodes. Tensors never change, so copies share them."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, cast

from onnxsmith._collector import collector_paused
from onnxsmith.diagnostics import GraphError
from onnxsmith.ir.attributes import RefAttr
from onnxsmith.ir.graph import Function, Graph, Model
from onnxsmith.ir.node import Annotated, Node, Value

_Cloned = TypeVar("_Cloned", Model, Function, Graph)


def clone(source: _Cloned) -> _Cloned:
    """A copy that can be edited alone. A subgraph's copy reads the same outer values."""
    with collector_paused():
        if isinstance(source, Graph):
            return cast(_Cloned, Cloner().graph(source))
        made = copy.copy(source)
        made.graph = clone(source.graph)
        made.opset_imports = dict(source.opset_imports)
        made._notes = _notes_of(source)
        if isinstance(made, Model):
            made.functions = {key: clone(function) for key, function in made.functions.items()}
        else:
            made.attributes = Cloner().attributes(made.attributes)
        return made


class Cloner:
    """Copies nodes. Where an original reads `v`, its copy reads `values[v]`, which is kept filled.

    Constants are copied, and other values without an entry are read as they are. With `bindings`,
    each reference attribute becomes its binding, or is left out if it has none.
    """

    def __init__(
        self,
        values: Mapping[Value, Value | None] | None = None,
        bindings: Mapping[str, object] | None = None,
    ) -> None:
        self.values: dict[Value, Value | None] = dict(values or {})
        self.bindings = bindings

    def value(self, value: Value | None) -> Any:
        if value is None:
            return None
        if value in self.values:
            return self.values[value]
        constant = value._const_value is not None and value._producer is None
        return self.define(value) if constant else value

    def define(self, value: Value) -> Value:
        """A new value like `value`, which stands for it from now on."""
        made = self.values[value] = Value(value.name, value.dtype, value.shape, value._const_value)
        made._container = value._container
        made.default = value.default
        made.symbolic = value.symbolic
        made._notes = value._notes and _notes_of(value)
        return made

    def node(self, node: Node) -> Node:
        """A copy that is in no graph yet."""
        made = Node(
            node.domain,
            node.op_type,
            [self.value(value) for value in node.inputs],
            self.attributes(node.attributes) if node.attributes else None,
            outputs=[self.define(value) for value in node.outputs],
            overload=node.overload,
            name=node.name,
            origin=node.origin,
        )
        made._notes = node._notes and _notes_of(node)
        return made

    def nodes(self, nodes: Iterable[Node]) -> list[Node]:
        return [self.node(node) for node in nodes]

    def graph(self, graph: Graph) -> Graph:
        made = Graph([self.define(value) for value in graph.inputs], name=graph.name)
        made.initializers = [self.value(value) for value in graph.initializers]
        made.extend(self.nodes(graph.nodes()))
        if None in (outputs := [self.value(value) for value in graph.outputs]):
            raise GraphError("cannot-inline", f"{graph!r} returns an input that a call omits")
        made.outputs = outputs
        made._notes = _notes_of(graph)
        return made

    def attributes(self, attributes: Mapping[str, object]) -> dict[str, object]:
        made: dict[str, object] = {}
        for name, value in attributes.items():
            if type(value) is not RefAttr or self.bindings is None:
                made[name] = self._attribute(value)
            elif (bound := self.bindings.get(value.name)) is not None:
                made[name] = _ArgumentCloner()._attribute(bound)
        return made

    def _attribute(self, value: object) -> object:
        if isinstance(value, Graph):
            return self.graph(value)
        if isinstance(value, list) and value:
            return [self.graph(x) for x in value] if isinstance(value[0], Graph) else list(value)
        return value


class _ArgumentCloner(Cloner):
    """Copies a graph that a caller passes, which goes on reading the caller's own values."""

    def value(self, value: Value | None) -> Any:
        return value if value is None else self.values.get(value, value)

    def graph(self, graph: Graph) -> Graph:
        for value in graph.initializers:
            self.define(value)
        return super().graph(graph)


def _notes_of(source: Annotated) -> dict[str, object] | None:
    if not source._notes:
        return None
    return {key: dict(x) if isinstance(x, dict) else x for key, x in source._notes.items()}
