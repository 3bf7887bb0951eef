"""What a rule knows about the place where it runs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

from onnxsmith.ir import Dim, Model, Node, Value
from onnxsmith.rewriter.building import ReplacementBuilder

# Each rule keeps what it likes here.
State: TypeAlias = dict[Hashable, Any]


class Match:
    """`nodes` are the matched nodes, `root` first, and `outputs` the values to replace.

    `state` is a dict that is the rule's own for one run over the main graph or a function.
    """

    __slots__ = ("builder", "nodes", "outputs", "reason", "root", "state")

    def __init__(
        self,
        builder: ReplacementBuilder,
        nodes: Sequence[Node],
        outputs: Sequence[Value],
        state: State,
    ) -> None:
        self.builder = builder
        self.root = nodes[0]
        self.nodes = nodes
        self.outputs = outputs
        self.state = state
        self.reason = ""

    @property
    def model(self) -> Model:
        return self.builder.model

    @property
    def opset_imports(self) -> dict[str, int]:
        return self.builder.opset_imports

    @property
    def opset_version(self) -> int:
        return self.builder.opset_version

    def can_compute(self, *sizes: Dim | None) -> bool:
        """Whether the graph's inputs give all these sizes, so that they can be used as literals."""
        return all(size is not None and self.builder.sizes.can_compute(size) for size in sizes)

    def decline(self, reason: str) -> Any:
        """`return match.decline("...")` declines, and tells `why_not` the reason."""
        self.reason = reason

    def shared_value(self) -> Value | None:
        """A value inside the match that something outside it reads, if there is one."""
        for node in self.nodes:
            for value in node.outputs:
                if value not in self.outputs and (
                    value.is_graph_output() or any(x not in self.nodes for x, _ in value._uses)
                ):
                    return value
        return None
