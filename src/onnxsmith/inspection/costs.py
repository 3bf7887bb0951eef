"""Multiply-adds: the work of the operators that take most of a model's time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from onnxsmith.ir import Dim, Graph, Node, Value, dims

_PRODUCTS = {
    "MatMul",
    "MatMulInteger",
    "QLinearMatMul",
    "MatMulNBits",
    "DynamicQuantizeMatMul",
    "MatMulIntegerToFloat",
}
_WEIGHT_OF_CONV = {"Conv": 1, "ConvInteger": 1, "FusedConv": 1, "QLinearConv": 3}
_RECURRENT = {"RNN", "GRU", "LSTM"}
_COSTLY = {
    *_PRODUCTS,
    *_WEIGHT_OF_CONV,
    *_RECURRENT,
    *("Attention", "ConvTranspose", "Einsum", "FusedGemm", "FusedMatMul", "Gemm"),
    *("GroupQueryAttention", "Loop", "MoE", "MultiHeadAttention", "QAttention", "QMoE", "Scan"),
}


class Costs(NamedTuple):
    """By operator: the multiply-adds, and the nodes for which they are not known."""

    multiply_adds: dict[str, Dim]
    uncounted: Counter[str]


def costs_of(graph: Graph) -> Costs:
    """An `If` costs what its dearer side does. Types must have been inferred."""
    costs = Costs({}, Counter())
    for node in graph:
        count: Dim
        if node.op_type == "If" and node.subgraphs:
            sides = [costs_of(side) for side in node.subgraphs]
            count = dims.maximum(*(sum(side.multiply_adds.values()) for side in sides))
            for side in sides:
                costs.uncounted.update(side.uncounted)
        elif node.op_type not in _COSTLY:
            continue
        else:
            try:
                count = _count(node)
            except (LookupError, ValueError):  # a size is unknown, or the node is malformed
                costs.uncounted[node.op_type] += 1
                continue
        if count != 0:
            costs.multiply_adds[node.op_type] = costs.multiply_adds.get(node.op_type, 0) + count
    return costs


def _count(node: Node) -> Dim:
    kind, first = node.op_type, _sizes(node.input(0))
    if kind == "MatMulNBits":
        return dims.product(first) * node.attributes["N"]
    if kind in _RECURRENT:
        weights = sum(dims.product(_sizes(node.input(position))) for position in (1, 2))
        return dims.product(first[:2]) * weights
    if kind == "ConvTranspose":
        return dims.product([*first, *_sizes(node.input(1))[1:]])
    result = _sizes(node.outputs[0])
    if kind in _PRODUCTS:
        return dims.product(result) * first[-1]
    if kind == "Gemm":
        return dims.product(first) * result[1]
    if kind in _WEIGHT_OF_CONV:
        return dims.product([*result, *_sizes(node.input(_WEIGHT_OF_CONV[kind]))[1:]])
    if kind == "Attention" and not node.domain:
        past = 0 if node.input(4) is None else _sizes(node.input(4))[-2]
        return (dims.product(first) + dims.product(result)) * (_sizes(node.input(1))[-2] + past)
    raise LookupError(kind)


def _sizes(value: Value | None) -> Sequence[Dim]:
    if value is None or (sizes := dims.known(value.shape)) is None:
        raise LookupError(value)
    return sizes
