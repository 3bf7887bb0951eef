"""Graphs, functions and models."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

from onnxsmith.diagnostics import GraphError
from onnxsmith.ir.node import Annotated, Body, Node, Value


class _Container:
    """Printing and copying, for graphs, functions and models."""

    __slots__ = ()

    def __str__(self) -> str:
        from onnxsmith.ir.printing import describe

        assert isinstance(self, Graph | Function | Model)
        return describe(self)

    def __deepcopy__(self, memo: dict[int, object]) -> _Container:
        from onnxsmith.ir.cloning import clone

        # The default would recurse along the nodes.
        if isinstance(self, Graph):
            return clone(self)
        if isinstance(self, Function):
            return clone(self)
        assert isinstance(self, Model)
        return clone(self)


class Initializers(list[Value]):
    """A list in which a name may stand for its value, as in `"weight" in graph.initializers`."""

    def __contains__(self, item: object) -> bool:
        if isinstance(item, str):
            return any(value.name == item for value in self)
        return super().__contains__(item)


class Graph(Body, _Container):
    """Nodes in an order in which they can run.

    Iteration goes over the nodes that the graph had when it began and still has, so any edit is
    safe meanwhile. `initializers` lists the constants that a file declared here; a constant that
    is merely used needs no entry. `owner` is the node that holds this graph as an attribute.
    """

    __slots__ = (
        "_initializers",
        "_length",
        "_output_positions",
        "_outputs",
        "_ring",
        "inputs",
        "name",
    )

    def __init__(
        self,
        inputs: Iterable[Value] = (),
        outputs: Iterable[Value] = (),
        *,
        nodes: Iterable[Node] = (),
        initializers: Iterable[Value] = (),
        name: str | None = None,
    ) -> None:
        self.name = name
        self.owner = None
        self._notes = None
        self.inputs = list(inputs)
        self.initializers = initializers
        self._ring = Node("", "", num_outputs=0)  # stands before the first node and after the last
        self._ring._next = self._ring._previous = self._ring
        self._length = 0
        # Where each output stands, so that adding or replacing one need not visit the others.
        self._output_positions: dict[Value, list[int]] = {}
        self._outputs: list[Value] | tuple[Value, ...] = ()  # a list while it is being edited
        self.extend(nodes)
        self.outputs = tuple(outputs)

    @property
    def initializers(self) -> list[Value]:
        return self._initializers

    @initializers.setter
    def initializers(self, values: Iterable[Value]) -> None:
        self._initializers = Initializers(value for value in values if value._producer is None)

    @property
    def outputs(self) -> tuple[Value, ...]:
        self._outputs = tuple(self._outputs)
        return self._outputs

    @outputs.setter
    def outputs(self, values: Sequence[Value]) -> None:
        for value in list(self._output_positions):
            self._release_output(value)
        self._outputs = []
        for place, value in enumerate(values):
            self._put_output(place, value)

    def add_output(self, value: Value, name: str | None = None) -> Value:
        """Add an output. An input, a constant, an outer value or an output gets an Identity."""
        output = self._as_new_output(value, name)
        self._put_output(len(self._outputs), output)
        return output

    def __len__(self) -> int:
        return self._length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Node]:
        return (node for node in self.nodes() if node.graph is self)

    def __reversed__(self) -> Iterator[Node]:
        return (node for node in reversed(self.nodes()) if node.graph is self)

    def nodes(self) -> list[Node]:
        found = []
        ring = self._ring
        node = ring._next
        while node is not ring:
            found.append(node)
            node = node._next
        return found

    def all_nodes(self) -> Iterator[Node]:
        """The nodes of this graph and its subgraphs, each owner before its subgraphs' nodes."""
        for node in self:
            yield node
            for subgraph in node.subgraphs:
                yield from subgraph.all_nodes()

    def all_graphs(self) -> Iterator[Graph]:
        yield self
        for node in self.all_nodes():
            yield from node.subgraphs

    def captured(self) -> list[Value]:
        """The values of enclosing graphs that this graph reads, constants included."""
        graphs = list(self.all_graphs())
        nodes = list(self.all_nodes())
        local = {value for graph in graphs for value in (*graph.inputs, *graph.initializers)}
        local.update(value for node in nodes for value in node.outputs)
        read = [value for node in nodes for value in node.inputs]
        read += [value for graph in graphs for value in graph.outputs]
        return [value for value in dict.fromkeys(read) if value is not None and value not in local]

    def append(self, node: Node) -> None:
        self._link(node, self._ring)

    def extend(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self._link(node, self._ring)

    def insert_before(self, anchor: Node, *nodes: Node | Iterable[Node]) -> None:
        self._require_own(anchor)
        for node in _flat(nodes):
            self._link(node, anchor)

    def insert_after(self, anchor: Node, *nodes: Node | Iterable[Node]) -> None:
        self._require_own(anchor)
        following = anchor._next
        for node in _flat(nodes):
            self._link(node, following)

    def take(self, node: Node) -> Node:
        """Unlink a node that is about to be inserted elsewhere. It keeps its inputs and users."""
        self._require_own(node)
        node._previous._next, node._next._previous = node._next, node._previous
        node.graph = None
        self._length -= 1
        return node

    def remove(self, nodes: Node | Iterable[Node]) -> None:
        """Delete nodes whose outputs no other node reads, and release what they read."""
        doomed = {nodes: None} if isinstance(nodes, Node) else dict.fromkeys(nodes)
        for node in doomed:
            self._require_own(node)
            if node.is_used() and _is_used_outside(node, doomed):
                raise GraphError("invalid-edit", f"the node {node} is still in use", node=node)
        for node in doomed:
            self.take(node).set_inputs(())
            for subgraph in node.subgraphs:
                subgraph.discard()

    def discard(self) -> None:
        """Give up this graph, so that it stops being a user of outer values and constants."""
        for graph in self.all_graphs():
            graph.outputs = ()
        for node in self.all_nodes():
            node.set_inputs(())

    def sort(self) -> None:
        """Put each node after those it depends on, in subgraphs too, moving as few as it can."""
        for graph in list(self.all_graphs()):
            for node in graph._sorted():
                graph.append(graph.take(node))

    def _sorted(self) -> list[Node]:
        finished: dict[Node, None] = {}
        visiting: set[Node] = set()
        stack = self.nodes()[::-1]
        while stack:
            node = stack[-1]
            if node in finished or node in visiting:
                finished[stack.pop()] = None
                continue
            visiting.add(node)
            read = [*node.inputs, *(value for sub in node.subgraphs for value in sub.captured())]
            for value in reversed(read):
                source = None if value is None else value.producer()
                if source is not None and source.graph is self and source not in finished:
                    if source in visiting:
                        raise GraphError("graph-cycle", f"{source} depends on itself", node=source)
                    stack.append(source)
        return list(finished)

    def _link(self, node: Node, before: Node) -> None:
        if node.graph is not None:
            raise GraphError("invalid-edit", f"the node {node} is in a graph already", node=node)
        node._previous, node._next = before._previous, before
        before._previous._next = node
        before._previous = node
        node.graph = self
        self._length += 1

    def _require_own(self, node: Node) -> None:
        if node.graph is not self:
            raise GraphError("invalid-edit", f"the node {node} is not in this graph", node=node)

    def _as_new_output(self, value: Value, name: str | None) -> Value:
        """`value` under `name`, or an Identity of it if it cannot be an output by itself."""
        producer = value.producer()
        if producer is None or producer.graph is not self or value.is_graph_output():
            self.append(copy := Node("", "Identity", [value]))
            copy.outputs[0].type = value.type
            copy.outputs[0].symbolic = value.symbolic
            value = copy.outputs[0]
        value.name = name or value.name
        return value

    def _replace_output(self, old: Value, new: Value) -> None:
        replacement = self._as_new_output(new, old.name)
        if old._notes:
            replacement._notes = old._notes
        if replacement.type is None or (replacement.shape is None and old.shape is not None):
            replacement.type = old.type
        for place in self._release_output(old):
            self._put_output(place, replacement)

    def _put_output(self, place: int, value: Value) -> None:
        if not isinstance(self._outputs, list):
            self._outputs = list(self._outputs)
        self._outputs[place : place + 1] = [value]
        self._output_positions.setdefault(value, []).append(place)
        value._output_of += (self,)

    def _release_output(self, value: Value) -> list[int]:
        value._output_of = tuple(graph for graph in value._output_of if graph is not self)
        return self._output_positions.pop(value)

    def __repr__(self) -> str:
        return f"Graph({self.name!r}, {self._length} nodes)"


def _flat(groups: Iterable[Node | Iterable[Node]]) -> list[Node]:
    return [node for group in groups for node in ([group] if isinstance(group, Node) else group)]


def _is_used_outside(node: Node, group: Container[Node]) -> bool:
    readers = [graph.owner for value in node.outputs for graph in value._output_of]
    for reader in (*readers, *node.successors()):
        while reader is not None and reader not in group:
            reader = None if reader.graph is None else reader.graph.owner
        if reader is None:
            return True
    return False


class Function(Annotated, _Container):
    """A model-local function. `attributes` maps each name to its default, or to None."""

    def __init__(
        self,
        domain: str,
        name: str,
        graph: Graph,
        *,
        opset_imports: dict[str, int],
        attributes: dict[str, Any] | None = None,
        overload: str = "",
    ) -> None:
        self.domain = domain
        self.name = name
        self.overload = overload
        self.graph = graph
        self.opset_imports = opset_imports
        self.attributes = attributes or {}
        self._notes = None

    def identifier(self) -> tuple[str, str, str]:
        return self.domain, self.name, self.overload

    def __repr__(self) -> str:
        return f"Function({self.domain!r}, {self.name!r}, {len(self.graph)} nodes)"


class Model(Annotated, _Container):
    """A graph, the opsets that it is written in, and the functions that it calls."""

    def __init__(
        self,
        graph: Graph,
        *,
        opset_imports: dict[str, int],
        ir_version: int = 10,
        functions: Iterable[Function] = (),
        producer_name: str = "",
        producer_version: str = "",
        domain: str = "",
        model_version: int = 0,
    ) -> None:
        self.graph = graph
        self.opset_imports = opset_imports
        self.ir_version = ir_version
        self.functions = {function.identifier(): function for function in functions}
        self.producer_name = producer_name
        self.producer_version = producer_version
        self.domain = domain
        self.model_version = model_version
        self._notes = None

    def __repr__(self) -> str:
        return f"Model({self.graph!r}, opsets {self.opset_imports})"
