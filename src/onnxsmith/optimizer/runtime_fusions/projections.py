"""One matrix product for the queries, keys and values of a GroupQueryAttention."""

from __future__ import annotations

from typing import Any

from onnxsmith import ir
from onnxsmith.ir import Node, Value
from onnxsmith.optimizer.rules.deferred import deferred
from onnxsmith.optimizer.rules.shared import derived_name, held, is_tied, made_by
from onnxsmith.optimizer.runtime_fusions.common import DOMAIN
from onnxsmith.rewriter import rule


@rule.on("GroupQueryAttention", domain=DOMAIN)
def pack_projections(node: Node) -> bool | None:
    parts: Any = node.inputs[:3]
    if any(part is None for part in parts):
        return None
    split = made_by(parts[0], "Split")
    if split and split.outputs == parts and split.attributes.get("axis") in (2, -1):
        packed = split.inputs[0]
    elif (packed := _packed(parts)) is None:
        return None
    node.set_inputs([packed, None, None, *node.inputs[3:]])
    return True


def _packed(parts: list[Value]) -> Value | None:
    sums = [made_by(part, "Add", private=True) for part in parts]
    bias = None
    if all(sums):
        parts = [add.inputs[0] for add in sums]
        if (bias := _side_by_side([add.inputs[1] for add in sums], parts, 1)) is None:
            return None
    products = [made_by(part, "MatMul", private=True) for part in parts]
    if not all(products) or len({product.inputs[0] for product in products}) > 1:
        return None
    if (weight := _side_by_side([product.inputs[1] for product in products], parts, 2)) is None:
        return None
    packed = products[0].inputs[0] @ weight
    return packed if bias is None else packed + bias


def _side_by_side(weights: list[Any], results: list[Any], rank: int) -> Value | None:
    for weight, result in zip(weights, results):
        if not held(weight) or is_tied(weight) or weight.rank != rank:
            return None
        if not result.shape or weight.shape[-1] != result.shape[-1]:
            return None
    shape = (*weights[0].shape[:-1], sum(weight.shape[-1] for weight in weights))
    tensors = [weight.const_value for weight in weights]
    made = deferred("Concat", tensors, {"axis": -1}, weights[0].dtype, [shape])
    return ir.constant(made[0], name=derived_name(weights[0], "packed")) if made else None


RULES = [pack_projections]
