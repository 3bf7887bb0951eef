"""Exact forms for the kernels that are fast but coarse, used where the difference would show.

ONNX Runtime's Sigmoid and Elu are exact only in absolute terms, its Tanh can pass 1, its MaxPool
skips NaN and -inf, its Where drops the sign of a zero, and it does not round float16 between nodes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeAlias

from onnxsmith.ir import DataType, Graph, Model, Node, Value
from onnxsmith.ops.adapters.versioned_call import VersionedCall
from onnxsmith.ops.builder import GraphBuilder
from onnxsmith.ops.conversion import replace_node
from onnxsmith.ops.legalization import uses
from onnxsmith.ops.legalization.dtype_expansions import same_operator
from onnxsmith.ops.legalization.finiteness import Range, Ranges
from onnxsmith.ops.opsets import op

Form: TypeAlias = Callable[[VersionedCall], Value]
_HALVES = (DataType.FLOAT16, DataType.BFLOAT16)
_LOWEST_OPSET = 11  # the first in which each of the forms can be written


def keep_accuracy(graph: Graph, opset_imports: dict[str, int], finite: Collection[Value]) -> None:
    """Replace each node whose error would show. `finite` are the inputs that hold only numbers."""
    if opset_imports.get("", 0) < _LOWEST_OPSET:
        return
    for node, form in list(_coarse_nodes(graph, finite)):
        with GraphBuilder(Graph(), opset_imports, origin=node.origin, strict=False) as builder:
            inputs = [_widened(x) for x in node.inputs]
            call = VersionedCall(
                node.op_type, inputs, dict(node.attributes), 1, opset_imports[""], builder
            )
            result = _like(form(call), node.outputs[0])
        replace_node(node, builder.graph, [result])
    nodes = list(graph.all_nodes())
    if any(x.dtype == DataType.FLOAT16 for node in nodes for x in node.outputs):
        for node in filter(_rounds_in_float16, uses.position_nodes(nodes)):
            _round_explicitly(node, opset_imports)


def _coarse_nodes(graph: Graph, finite: Collection[Value]) -> Iterator[tuple[Node, Form]]:
    nodes = list(graph.all_nodes())

    def having(*op_types: str) -> list[Node]:
        chosen = (node for node in nodes if node.op_type in op_types and not node.domain)
        return [x for x in chosen if len(x.outputs) == 1 and uses.is_float(x.outputs[0])]

    def among(chosen: list[Node], find: Callable[[], set[Value | None]]) -> list[Node]:
        values = find() if chosen else set()
        return [node for node in chosen if node.outputs[0] in values]

    magnified = set(among(having("Sigmoid", "Swish"), lambda: uses.magnified_values(nodes)))
    for node in having("Sigmoid"):
        if node in magnified or not uses.is_gate(node.outputs[0]):
            yield node, lambda call: _logistic(call.operand(0))
    for node in filter(magnified.__contains__, having("Swish")):
        yield node, lambda call: call.operand(0) * _logistic(call.operand(0) * call.get("alpha"))
    units = having("Celu", "Elu", "Selu")
    for node in among(units, lambda: uses.magnified_values(nodes, graph.outputs)):
        yield node, _exponential_unit
    for node in among(having("Tanh"), lambda: uses.domain_bound_values(nodes)):
        yield node, lambda call: op.Clip(op.Tanh(call.operand(0)), -1, 1)
    choices = [node for node in having("Where") if _may_drop_a_sign(node)]
    for node in among(choices, lambda: uses.divisors(nodes)):
        yield node, _signed_where
    if pools := having("MaxPool", "GlobalMaxPool"):
        ranges = Ranges(nodes, [node.inputs[0] for node in pools], finite)
        for node in pools:
            if ranges.of(node.inputs[0]) == Range.ANYTHING:
                yield node, _max_pool


def _widened(x: Value | None) -> Value | None:
    return op.Cast(x, to=DataType.FLOAT) if x is not None and x.dtype in _HALVES else x


def _like(result: Value, old: Value) -> Value:
    result.shape = old.shape
    return result if old.dtype in (None, result.dtype) else op.Cast(result, to=old.dtype)


def _logistic(x: Value) -> Value:
    return op.Reciprocal(op.Exp(-x) + 1)


def _exponential_unit(call: VersionedCall) -> Value:
    x, alpha = call.operand(0), call.get("alpha")
    below = op.Expm1(x / alpha if call.name == "Celu" else x)
    result = op.Where(x > 0, x, below if alpha == 1 else below * alpha)
    return result * call.get("gamma") if call.name == "Selu" else result


def _may_drop_a_sign(node: Node) -> bool:
    """Only the first of the two choices can lose it."""
    if (number := uses.number_in(node.inputs[1])) is None:
        return True
    return number == 0 and math.copysign(1, number) < 0


def _signed_where(call: VersionedCall) -> Value:
    condition, first, second = call.operands()
    plain = op.Where(condition, first, second)
    inverse = op.Where(condition, op.Reciprocal(first), op.Reciprocal(second))
    return op.Where(op.Abs(plain) > 0, plain, op.Reciprocal(inverse))


def _max_pool(call: VersionedCall) -> Value:
    """A second pool finds the kind of each window: 0 if all is -inf, 2 if any is NaN, else 1."""
    x = call.operand(0)
    kinds = same_operator(
        call, op.Where(op.IsNaN(x), 2.0, op.Cast(x > -math.inf, to=DataType.FLOAT))
    )
    return op.Where(kinds > 1, math.nan, op.Where(kinds < 1, -math.inf, same_operator(call, x)))


def round_each_step(model: Model) -> bool:
    """Make the runtime round each float16 result, as a GPU does. Returns whether there is one."""
    nodes = list(filter(_rounds_in_float16, model.graph.all_nodes()))
    for node in nodes:
        _round_explicitly(node, model.opset_imports)
    return bool(nodes)


def _rounds_in_float16(node: Node) -> bool:
    if node.domain or node.subgraphs or node.op_type in ("Cast", "CastLike", "BitCast"):
        return False
    float_types = {x.dtype for x in node.inputs if x is not None and uses.is_float(x)}
    return float_types == {DataType.FLOAT16}


def _round_explicitly(node: Node, opset_imports: dict[str, int]) -> None:
    """The runtime drops the casts that it adds itself, and keeps those of the file."""
    with GraphBuilder(Graph(), opset_imports, origin=node.origin, strict=False) as builder:
        inputs: Sequence[Value | None] = [_widened(x) for x in node.inputs]
        made = builder.add_node("", node.op_type, inputs, dict(node.attributes), len(node.outputs))
        results = [_like(new, old) for new, old in zip(made.outputs, node.outputs)]
    replace_node(node, builder.graph, results)
