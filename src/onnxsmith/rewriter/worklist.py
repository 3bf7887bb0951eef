"""Which nodes to look at next, and the edits that decide it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

from onnxsmith.ir import DataType, Graph, Node, SymbolicDim, Value
from onnxsmith.ops import infer_node

_FEW_READERS = 4  # with more, losing one does not let an exclusive rule apply


class Worklist:
    """Every node once, in order, and again whenever something within `reach` above it changes."""

    def __init__(self, graph: Graph, opset_imports: Mapping[str, int], reach: int) -> None:
        self.graph = graph
        self.opset_imports = opset_imports
        self.reach = reach
        self._queue = deque(graph.all_nodes())
        # For each waiting node, how far below it the nodes are known to be waiting too.
        self._waiting = dict.fromkeys(self._queue, reach)
        self._stale: set[Node] = set()
        self._released: set[Value] = set()

    def __iter__(self) -> Iterator[Node]:
        while self._queue:
            node = self._queue.popleft()
            if self._waiting.pop(node, None) is not None and node.graph and node.is_used():
                if node in self._stale:
                    self._reinfer(node)
                yield node

    def add_first(self, nodes: Sequence[Node]) -> None:
        self._queue.extendleft(reversed(nodes))
        self._waiting.update(dict.fromkeys(nodes, 0))

    def replace(self, old: Value, new: Value) -> None:
        readers = old.consumers()
        if new.const_value is not None or _facts(old) != _facts(new):
            self._stale.update(readers)
        old.replace_all_uses_with(new)
        self._wake(readers, self.reach - 1)

    def edited(self, node: Node) -> None:
        self._stale.add(node)
        self.add_first([node])
        self._wake(node.successors(), self.reach - 2)

    def release(self, values: Iterable[Value | None]) -> list[Node]:
        """Note that `values` have lost a reader, and remove the nodes that this leaves unused."""
        removed = []
        shared = []
        stack = list(values)
        while stack:
            if (value := stack.pop()) is None:
                continue
            if (node := value.producer()) is None:
                self._released.add(value)
            elif node.graph is not None and node.is_used():
                shared.append((value, node))
            elif node.graph is not None:
                stack += node.inputs
                for subgraph in node.subgraphs:
                    stack += subgraph.captured()
                node.graph.remove(node)
                removed.append(node)
        for value, node in shared:
            if node.graph is not None and value.use_count() <= _FEW_READERS:
                self._wake([node], 0)
                self._wake(value.consumers(), self.reach - 2)
        return removed

    def finish(self) -> None:
        """Drop the initializers that fell out of use, and restore the order if an edit broke it."""
        unused = {v for v in self._released if v.const_value is not None and not v.use_count()}
        graphs = [self.graph]
        seen: set[Node | None] = {None}
        ordered = True
        for node in self.graph.all_nodes():
            for value in node.inputs:
                if value is not None and value.producer() not in seen:
                    ordered = False
            seen.add(node)
            graphs += node.subgraphs
        if unused:
            for graph in graphs:
                graph.initializers = [value for value in graph.initializers if value not in unused]
        if not ordered:
            self.graph.sort()

    def _wake(self, nodes: list[Node], depth: int) -> None:
        waiting, depth = self._waiting, max(depth, 0)
        while nodes and depth >= 0:
            below: list[Node] = []
            for node in nodes:
                if waiting.get(node, -1) < depth:
                    if node not in waiting:
                        self._queue.append(node)
                    waiting[node] = depth
                    if depth:
                        below += node.successors()
            nodes, depth = below, depth - 1

    def _reinfer(self, node: Node) -> None:
        self._stale.remove(node)
        if not any(map(_is_vague, node.outputs)):
            return
        before = [Value() for _ in node.outputs]
        for known, value in zip(before, node.outputs):
            inherit_facts(known, value)
        infer_node(node, self.opset_imports)
        for known, value in zip(before, node.outputs):
            inherit_facts(value, known)
            if _facts(known) != _facts(value):
                self._stale.update(value.consumers())
                self._wake(value.consumers(), self.reach - 1)


def inherit_facts(value: Value, equal: Value) -> None:
    """Fill the gaps in what is known of `value` from a value that holds the same."""
    if value.type is None:
        value.type = equal.type
    elif value.shape is None:
        value.shape = equal.shape
    elif equal.shape is not None and value.shape != equal.shape and value.rank == equal.rank:
        pairs = zip(value.shape, equal.shape)
        value.shape = tuple(old if _is_unknown(d) and old is not None else d for d, old in pairs)
    if equal.symbolic and (value.symbolic is None or any(map(_is_unknown, value.symbolic))):
        value.symbolic = equal.symbolic


def _facts(value: Value) -> tuple[object, ...]:
    return value.dtype, value.shape, value.symbolic, value._container


def _is_unknown(dim: object) -> bool:
    return dim is None or (type(dim) is SymbolicDim and dim.anonymous)


def _is_vague(value: Value) -> bool:
    if value.dtype is None or value.shape is None or any(map(_is_unknown, value.shape)):
        return True
    if value.symbolic is not None:
        return any(map(_is_unknown, value.symbolic))
    return value.dtype == DataType.INT64 and len(value.shape) < 2
