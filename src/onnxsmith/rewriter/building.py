"""The builder of replacements."""

from __future__ import annotations

from collections.abc import Sequence

from onnxsmith.ir import Dim, Graph, Model, Node, Tensor, Value
from onnxsmith.ops import GraphBuilder
from onnxsmith.ops.size_tensors import SizeTensors


class InputSizes(SizeTensors):
    """Sizes computed from graph inputs alone, which no rewrite can take away.

    Rules may rewrite the nodes that compute them: `replacements` says what took each one's place.
    """

    def __init__(self, parent: InputSizes | None) -> None:
        super().__init__(parent)
        self.replacements: dict[Value, Value] = parent.replacements if parent else {}

    def learn(self, value: Value) -> None:
        if value.producer() is None:
            super().learn(value)

    def scalar(self, dim: Dim) -> Value:
        self._refresh(dim)
        return super().scalar(dim)

    def vector(self, sizes: Sequence[Dim]) -> Value:
        self._refresh(tuple(sizes))
        return super().vector(sizes)

    def _refresh(self, key: Dim | tuple[Dim, ...]) -> None:
        for made in self._made.maps:
            value = made.pop(key, None)
            while value is not None and (node := value.producer()) and node.graph is None:
                value = self.replacements.get(value)
            if value is not None:
                made[key] = value


class ReplacementBuilder(GraphBuilder):
    """Builds ahead of the node `before`, and can take back what it built."""

    sizes: InputSizes

    def __init__(
        self,
        model: Model,
        graph: Graph,
        opset_imports: dict[str, int],
        strict: bool,
        parent: ReplacementBuilder | None,
    ) -> None:
        super().__init__(graph, opset_imports, strict=strict, parent=parent)
        self.model = model
        # What `constant_tensor` has found out, so that it looks at each value once.
        self.folded: dict[Value, Tensor | None] = parent.folded if parent else {}
        self.sizes = InputSizes(parent.sizes if parent else None)
        for value in graph.inputs:
            self.sizes.learn(value)

    def start(self, root: Node) -> None:
        self.before = self._root = root
        self._mark = root._previous
        self._domains = len(self.opset_imports)
        self._functions = len(self.model.functions)

    def built(self) -> list[Node]:
        """The nodes inserted ahead of the root since `start`, in order."""
        found = []
        node = self._root._previous
        while node is not self._mark and node.graph is not None:
            found.append(node)
            node = node._previous
        return found[::-1]

    def discard(self) -> None:
        if self._root._previous is self._mark:
            return
        for node in reversed(self.built()):
            self.graph.remove(node)
        while len(self.opset_imports) > self._domains:
            self.opset_imports.popitem()
        while len(self.model.functions) > self._functions:
            self.model.functions.popitem()
