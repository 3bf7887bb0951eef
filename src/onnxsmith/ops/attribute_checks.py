"""Refusing attributes of another type than their operator's schema gives."""

from __future__ import annotations

from onnxsmith import ir
from onnxsmith.diagnostics import GraphError
from onnxsmith.ir import AttributeType, Node
from onnxsmith.ops.schemas import signature


def check_attributes(model: ir.Model) -> None:
    """Check each node of the model, its subgraphs and its functions."""
    owners: list[ir.Model | ir.Function] = [model, *model.functions.values()]
    for owner in owners:
        imports = model.opset_imports | owner.opset_imports
        for node in owner.graph.all_nodes():
            known = signature(node.domain, node.op_type, imports.get(node.domain, 1))
            for name, value in node.attributes.items():
                if known and name in known.attributes:
                    check_attribute(node, name, value, known.attributes[name].type)


def check_attribute(node: Node, name: str, value: object, expected: AttributeType) -> None:
    found = AttributeType.UNDEFINED if value is None else ir.attribute_type(value)
    if found not in (expected, AttributeType.UNDEFINED):
        message = f"{node.op_type} takes {expected.name} for {name!r}, and has {found.name}"
        raise GraphError("invalid-model", message, node=node)
