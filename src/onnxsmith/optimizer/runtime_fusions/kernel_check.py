"""A check in the file that the device computes attention right, for calls with many queries.

From 32 queries on, the WebGPU provider runs GroupQueryAttention and MultiHeadAttention with one
flash attention shader, which some drivers get wrong. On Mesa's lavapipe, each tile of scores starts
from the last tile's probabilities, not from zero. What avoids the shader, such as `smooth_softmax`,
also avoids the CPU's flash attention. So such a call first solves a small problem whose answer is
known, and fails unless it gets that answer.
"""

from __future__ import annotations

import math

import numpy as np

from onnxsmith import ops
from onnxsmith.ir import DataType, Graph, Model, Node, Origin, Value
from onnxsmith.ir.tensors import Array
from onnxsmith.ops import op
from onnxsmith.ops.guards import guard
from onnxsmith.optimizer.rules.graph_queries import made_by
from onnxsmith.optimizer.runtime_fusions.common import DOMAIN, PROBE_NAME, is_probe, runtime, typed
from onnxsmith.rewriter import get_dim

_FLASH_QUERIES = 32
_HEAD_SIZE = 8
# A mean error. It leaves room for products in TF32.
_TOLERANCE = 2e-3
_CONDITION = (
    f"this device computes attention right for {_FLASH_QUERIES} tokens (else use target web)"
)
# The input that is multiplied by the check's 1, so that the operator waits for it.
_CARRIERS = {"GroupQueryAttention": 5, "MultiHeadAttention": 0}


def check_attention_kernel(model: Model) -> bool:
    """Add one check to each graph, for each number of queries that its attention nodes have."""
    unchecked = [node for graph in model.graph.all_graphs() for node in _unchecked(graph)]
    for node in unchecked:
        _add_check(node, model)
    return bool(unchecked)


def _unchecked(graph: Graph) -> list[Node]:
    by_length: dict[object, list[Node]] = {}
    for node in graph:
        if node.domain != DOMAIN or node.op_type not in _CARRIERS or is_probe(node):
            continue
        length = get_dim(node.inputs[0], 1)
        if not isinstance(length, int) or length >= _FLASH_QUERIES:
            by_length.setdefault(node if length is None else length, []).append(node)
    return [nodes[0] for nodes in by_length.values() if not any(map(_is_checked, nodes))]


def _is_checked(node: Node) -> bool:
    product = made_by(node.input(_CARRIERS[node.op_type]), "Mul")
    return product is not None and (product.name or "").startswith(PROBE_NAME)


def _add_check(node: Node, model: Model) -> None:
    position = _CARRIERS[node.op_type]
    queries, carrier = node.inputs[0], node.inputs[position]
    assert node.graph is not None and queries is not None and carrier is not None
    origin = Origin(rule="check_attention_kernel")
    with ops.GraphBuilder(node.graph, model.opset_imports, before=node, origin=origin):
        if isinstance(get_dim(queries, 1), int):
            one = _one_if_right(queries)
        else:
            is_long = op.Less(_FLASH_QUERIES - 1, op.Gather(op.Shape(queries), 1))
            (one,) = ops.branch(
                is_long, lambda: [_one_if_right(queries)], lambda: [np.ones(1, np.float32)]
            )
        checked = op.Mul(carrier, op.CastLike(one, carrier))
    node.replace_input_with(position, _named(checked, f"{PROBE_NAME} passed"))


def _one_if_right(queries: Value) -> Value:
    keys, values, answer = _problem()
    x = op.Add(_zero_from(queries), keys)
    result = _named(typed(runtime.MultiHeadAttention(x, x, values, num_heads=1), x), PROBE_NAME)
    error = op.ReduceMean(op.Abs(result - answer), keepdims=0)
    return guard(op.Less(error, _TOLERANCE), _CONDITION)


def _problem() -> tuple[Array, Array, Array]:
    """Keys, which are the queries too, their values, and the result.

    The keys repeat and the values rise, so a score that leaks into a later tile moves the result.
    """
    keys = np.resize(2 * np.eye(_HEAD_SIZE), (_FLASH_QUERIES, _HEAD_SIZE))
    values = np.linspace(-1, 1, keys.size).reshape(keys.shape)
    weights = np.exp(keys @ keys.T / math.sqrt(_HEAD_SIZE))
    answer = weights @ values / weights.sum(axis=1, keepdims=True)
    keys, values, answer = np.array([[keys], [values], [answer]], np.float32)
    return keys, values, answer


def _zero_from(queries: Value) -> Value:
    """A 0 that is no constant, or the runtime would fold the whole check on the CPU."""
    first = op.Slice(queries, [0, 0, 0], [1, 1, 1], [0, 1, 2])
    return op.ReduceSum(op.Cast(op.Less(first, first), to=DataType.FLOAT), keepdims=0)


def _named(value: Value, name: str) -> Value:
    node = value.producer()
    assert node is not None
    node.name = name
    return value
