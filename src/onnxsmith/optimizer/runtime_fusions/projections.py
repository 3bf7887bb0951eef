"""One matrix product for the queries, the keys and the values."""

from __future__ import annotations

from typing import Any

from onnxsmith import ir
from onnxsmith.ir import Node, Value
from onnxsmith.ops import op
from onnxsmith.optimizer.rules.deferred_operators import deferred
from onnxsmith.optimizer.rules.graph_queries import derived_name, held, is_tied, made_by
from onnxsmith.optimizer.runtime_fusions.common import DOMAIN, runtime, typed
from onnxsmith.rewriter import get_dim, rule, same_dim


@rule.on("GroupQueryAttention", domain=DOMAIN)
def pack_projections(node: Node) -> bool | None:
    parts: Any = node.inputs[:3]
    if any(part is None for part in parts):
        return None
    rotations = [_rotation(part) for part in parts[:2]]
    if rotations[0] and rotations[1]:
        return _pack_before_rotations(rotations[0], rotations[1], node)
    split = made_by(parts[0], "Split")
    if split and split.outputs == parts and split.attributes.get("axis") in (2, -1):
        packed = split.inputs[0]
    elif (packed := _packed(parts)) is None:
        return None
    node.set_inputs([packed, None, None, *node.inputs[3:]])
    return True


def _rotation(value: Value) -> Node | None:
    node = value.producer()
    return node if node and (node.domain, node.op_type) == (DOMAIN, "RotaryEmbedding") else None


def _pack_before_rotations(of_queries: Node, of_keys: Node, attention: Node) -> bool | None:
    """The one product is split again, as the values must not be rotated."""
    parts: Any = [of_queries.inputs[0], of_keys.inputs[0], attention.inputs[2]]
    if (packed := _packed(parts)) is None:
        return None
    q, k, v = op.Split(packed, [get_dim(part, -1) for part in parts], axis=-1)
    rotated = [
        typed(runtime.RotaryEmbedding(x, *old.inputs[1:], **old.attributes), old.outputs[0])
        for x, old in ((q, of_queries), (k, of_keys))
    ]
    attention.set_inputs([*rotated, v, *attention.inputs[3:]])
    return True


def _packed(parts: list[Value]) -> Value | None:
    sums = [made_by(part, "Add", private=True) for part in parts]
    bias = None
    if all(sums):
        parts = [add.inputs[0] for add in sums]
        biases = [add.inputs[1] for add in sums]
        spans = all(same_dim(get_dim(a, -1), get_dim(b, -1)) for a, b in zip(biases, parts))
        if not spans or (bias := _side_by_side(biases, 1)) is None:
            return None
    products = [made_by(part, "MatMul", private=True) for part in parts]
    if not all(products) or len({product.inputs[0] for product in products}) > 1:
        return None
    if (weight := _side_by_side([product.inputs[1] for product in products], 2)) is None:
        return None
    packed = products[0].inputs[0] @ weight
    return packed if bias is None else packed + bias


def _side_by_side(weights: list[Any], rank: int) -> Value | None:
    if not all(held(weight) and not is_tied(weight) and weight.rank == rank for weight in weights):
        return None
    shape = (*weights[0].shape[:-1], sum(weight.shape[-1] for weight in weights))
    tensors = [weight.const_value for weight in weights]
    made = deferred("Concat", tensors, {"axis": -1}, weights[0].dtype, [shape])
    return ir.constant(made[0], name=derived_name(weights[0], "packed")) if made else None


RULES = [pack_projections]
