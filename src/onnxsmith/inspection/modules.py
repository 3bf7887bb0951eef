"""A graph as a tree of the modules that its nodes came from."""

from __future__ import annotations

from onnxsmith.diagnostics import shorten
from onnxsmith.diagnostics.outline import Module, Operand, Step
from onnxsmith.ir import Graph, Node, Tensor, Value
from onnxsmith.ir.names import module_of
from onnxsmith.ir.printing import format_attribute
from onnxsmith.ops.inference.node import GUARD_PREFIX

_DEEPEST = 12  # levels of modules in one graph


def module_tree(graph: Graph) -> Module:
    root = Module("")
    _Walker().add(graph, [root], ())
    return root


class _Walker:
    def __init__(self) -> None:
        self._numbers: dict[Node | None, int] = {}
        self._counted: set[Tensor] = set()

    def add(self, graph: Graph, outer: list[Module], outer_path: tuple[str, ...]) -> None:
        modules: dict[tuple[str, ...], Module] = {}
        for node in graph:
            is_guard = (node.name or "").startswith(GUARD_PREFIX)
            whole = ("input checks",) if is_guard else module_of(node)
            is_inside = whole[: len(outer_path)] == outer_path
            path = whole[len(outer_path) if is_inside else 0 :][:_DEEPEST]
            chain = list(outer)
            for depth, name in enumerate(path, 1):
                if path[:depth] not in modules:
                    modules[path[:depth]] = Module(name)
                    chain[-1].items.append(modules[path[:depth]])
                chain.append(modules[path[:depth]])
            chain[-1].items.append(self._step(node, is_guard))
            weight_bytes = self._new_bytes(node)
            for module in chain:
                module.nodes += 1
                module.weight_bytes += weight_bytes
            for name, held in node.attributes.items():
                if isinstance(held, Graph):
                    chain[-1].items.append(side := Module(f"{node.op_type}: {name}"))
                    self.add(held, [*chain, side], whole)

    def _new_bytes(self, node: Node) -> int:
        """A weight counts where it is first read."""
        held = {x.const_value or x.default for x in node.inputs if x is not None}
        new = [tensor for tensor in held if tensor is not None and tensor not in self._counted]
        self._counted.update(new)
        return sum(tensor.nbytes for tensor in new)

    def _step(self, node: Node, is_guard: bool) -> Step:
        number = self._numbers[node] = len(self._numbers)
        shown = [
            f"{name}={format_attribute(held)}"
            for name, held in node.attributes.items()
            if not isinstance(held, Graph)
        ]
        return Step(
            number,
            f"{node.domain}.{node.op_type}" if node.domain else node.op_type,
            shorten(node.name or "" if is_guard else ", ".join(shown), 200),
            [self._operand(value) for value in node.inputs if value is not None],
            [self._operand(value) for value in node.outputs if value.name],
        )

    def _operand(self, value: Value) -> Operand:
        return Operand(value.name or "", str(value.type or ""), self._numbers.get(value.producer()))
