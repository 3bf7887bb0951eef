"""Computing each thing once."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from onnxsmith import ops
from onnxsmith.ir import DataType, Node, Tensor, Value
from onnxsmith.rewriter import Match, rule
from onnxsmith.rewriter.match import State

_SYMMETRIC = frozenset({"Add", "Mul", "And", "Or", "Xor", "Equal"})
_COMPARED_BY_CONTENT = 64  # elements


@rule.on()
def merge_duplicate_nodes(node: Node, match: Match) -> Sequence[Value] | None:
    """Nodes with the same operator, inputs and attributes become one, unless they are random."""
    if node.domain or node.subgraphs or node.op_type == "Identity":
        return None
    seen = match.state
    key = _key(node, seen)
    twin = seen.setdefault(key, node)
    if twin is node:
        return None
    if twin.graph is None or _key(twin, seen) != key:
        seen[key] = node
        return None
    if node.outputs[0].dtype is None and node.outputs[0].is_graph_output():
        return None  # it would need an Identity, which old opsets lack for sequences and optionals
    standard = ops.signature("", node.op_type, match.opset_imports.get("", 0)) is not None
    return twin.outputs if standard and not ops.is_random(node) else None


def _key(node: Node, seen: State) -> Hashable:
    inputs: list[Hashable] = []
    for value in node.inputs:
        if value is None or value.const_value is None:
            inputs.append(value)
        else:
            inputs.append(seen.get(value) or seen.setdefault(value, hashable(value.const_value)))
    attributes = node.attributes and frozenset((k, hashable(v)) for k, v in node.attributes.items())
    symmetric = node.op_type in _SYMMETRIC and not attributes
    outputs = len(node.outputs) > 1 and tuple(value.name == "" for value in node.outputs)
    operands = frozenset(inputs) if symmetric else tuple(inputs)
    return node.graph, node.op_type, operands, attributes or None, outputs


def hashable(data: object) -> Hashable:
    if type(data) is list:
        return tuple(map(hashable, data))
    if isinstance(data, Tensor):
        readable = data.available and data.dtype != DataType.STRING
        if readable and data.size <= _COMPARED_BY_CONTENT:
            return data.dtype, data.shape, data.numpy().tobytes()
        return data
    # The text tells 0.0 from -0.0.
    return data if isinstance(data, int | str | bytes) else repr(data)
