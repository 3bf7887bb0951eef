"""Sequences whose items are known, as plain tensors."""

from __future__ import annotations

from onnxsmith.ir import Node, Value
from onnxsmith.ops import op
from onnxsmith.ops.inference import elements
from onnxsmith.optimizer.rules.graph_queries import made_by
from onnxsmith.rewriter import rule, single_element

_MOST_ITEMS = 256  # so that a long chain of insertions does not cost its square


@rule.on("SequenceAt", "SequenceLength", "SequenceInsert", "ConcatFromSequence")
def resolve_constructed_sequence(node: Node) -> Value | int | None:
    """Reading, extending or joining a sequence of known tensors uses those tensors."""
    if (source := made_by(node.inputs[0], "SequenceConstruct", "SequenceEmpty")) is None:
        return None
    items = source.inputs
    if node.op_type == "SequenceLength":
        return len(items)
    if node.op_type == "SequenceInsert":
        appends = node.input(2) is None and len(items) < _MOST_ITEMS
        return op.SequenceConstruct(*items, node.inputs[1]) if appends else None
    if node.op_type == "SequenceAt":
        index = single_element(node.inputs[1])
        return items[index] if index is not None and -len(items) <= index < len(items) else None
    axis = node.attributes["axis"]
    if not items or node.attributes.get("new_axis"):
        return None
    return op.Concat(*items, axis=axis)


@rule(
    lambda x, split, position, axis, keeps: op.SequenceAt(
        op.SplitToSequence(x, split, axis=axis, keepdims=keeps), position
    )
)
def resolve_split_sequence(
    x: Value, split: Value | None, position: Value, axis: int, keeps: int
) -> Value | None:
    """An item of a tensor's split is a Slice or Gather of the tensor."""
    if (index := single_element(position)) is None or index < 0:
        return None
    if split is None and not keeps:
        return op.Gather(x, index, axis=axis)
    sizes = (1,) if split is None else elements(split)
    if not keeps or not sizes or not all(type(size) is int for size in sizes):
        return None
    if split is None or split.rank == 0:
        return op.Slice(x, [index * sizes[0]], [(index + 1) * sizes[0]], [axis])
    if index >= len(sizes):
        return None
    return op.Slice(x, [sum(sizes[:index])], [sum(sizes[: index + 1])], [axis])


RULES = [resolve_constructed_sequence, resolve_split_sequence]
