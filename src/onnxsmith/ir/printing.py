"""Graphs as people read them: a node a line, with types, and without large weights."""

from __future__ import annotations

from collections.abc import Iterator

from onnxsmith.ir.attributes import RefAttr
from onnxsmith.ir.graph import Function, Graph, Model
from onnxsmith.ir.names import Numbering
from onnxsmith.ir.node import Node, Value
from onnxsmith.ir.tensors import Tensor
from onnxsmith.ir.types import TensorType

_SHOWN_ELEMENTS = 8


def describe(source: Model | Function | Graph) -> str:
    if isinstance(source, Model):
        head = f"model(ir_version={source.ir_version}, opsets={source.opset_imports})"
        return "\n".join([head, describe(source.graph), *map(describe, source.functions.values())])
    printer = _Printer()
    if isinstance(source, Graph):
        return "\n".join(printer.graph(source, f"graph {source.name or ''}".strip()))
    title = f"function {_operator(*source.identifier())}{printer.attributes(source.attributes)}"
    return "\n".join(printer.graph(source.graph, title))


class _Printer:
    def __init__(self) -> None:
        self._names: dict[Value, str] = {}
        self._numbering = Numbering()

    def graph(self, graph: Graph, title: str) -> Iterator[str]:
        yield f"{title}({', '.join(map(self._declared, graph.inputs))}) {{"
        for node in graph:
            yield from (f"    {line}" for line in self._node(node))
        yield f"    return {', '.join(map(self._used, graph.outputs))}"
        yield "}"

    def attributes(self, attributes: dict[str, object]) -> str:
        shown = [
            k if value is None else f"{k}={format_attribute(value)}"
            for k, value in attributes.items()
        ]
        return f"<{', '.join(shown)}>" if shown else ""

    def _node(self, node: Node) -> Iterator[str]:
        lists = {k: v if isinstance(v, list) else [v] for k, v in node.attributes.items()}
        graphs = {k: v for k, v in lists.items() if v and isinstance(v[0], Graph)}
        plain = self.attributes({k: v for k, v in node.attributes.items() if k not in graphs})
        inputs = ", ".join(map(self._used, node.inputs))
        outputs = ", ".join(map(self._declared, node.outputs))
        yield f"{outputs} = {_operator(*node.op_identifier())}{plain}({inputs})"
        for name, subgraphs in graphs.items():
            for subgraph in subgraphs:
                yield from (f"    {line}" for line in self.graph(subgraph, name))

    def _declared(self, value: Value) -> str:
        if value.name == "" and not value.use_count():
            return "_"
        typed = f"{self._name(value)}: {value.type}" if value.type else self._name(value)
        return typed if value.default is None else f"{typed} = {format_attribute(value.default)}"

    def _used(self, value: Value | None) -> str:
        if value is None:
            return "_"
        if value.const_value is None or value.producer() is not None:
            return self._name(value)
        shown = format_attribute(value.const_value)
        return f"{self._name(value)}={shown}" if value.name else shown

    def _name(self, value: Value) -> str:
        if value not in self._names:
            self._names[value] = f"%{self._numbering.fresh(value.name or 'v')}"
        return self._names[value]


def _operator(domain: str, name: str, overload: str) -> str:
    return ".".join(filter(None, (domain, name))) + (f":{overload}" if overload else "")


def format_attribute(value: object) -> str:
    if isinstance(value, RefAttr):
        return f"@{value.name}"
    if isinstance(value, Tensor):
        kind = TensorType(value.dtype, value.shape)
        if value.size > _SHOWN_ELEMENTS or not value.available:
            return f"{kind}{{...}}"
        return f"{kind}{{{', '.join(map(str, value.numpy().flat))}}}"
    if isinstance(value, list):
        more = ["..."] if len(value) > _SHOWN_ELEMENTS else []
        return f"[{', '.join([*map(format_attribute, value[:_SHOWN_ELEMENTS]), *more])}]"
    if isinstance(value, float):
        return repr(float(f"{value:.7g}"))
    return repr(value) if isinstance(value, str | Graph) else str(value)
