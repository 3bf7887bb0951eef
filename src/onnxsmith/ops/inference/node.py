"""Inference for one node: element types from its schema, sizes from its rule."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from onnxsmith.ir import AttributeType, DataType, Graph, Node, dims
from onnxsmith.ops.attribute_checks import check_attribute
from onnxsmith.ops.inference.elementwise import SIZED_BY_INPUTS
from onnxsmith.ops.inference.fallback import infer_with_onnx
from onnxsmith.ops.inference.rules import (
    DTYPES,
    ELEMENTS,
    INDEX_TYPES,
    MAX_ELEMENTS,
    SHAPES,
    DtypeRule,
    ElementsRule,
    ShapeRule,
    Unknown,
    tamed,
)
from onnxsmith.ops.schemas import OpSignature, Parameter, signature

# The rest are what a malformed node provokes, such as an axis that its input lacks.
_CANNOT_TELL = (Unknown, LookupError, TypeError, ValueError, ArithmeticError)
# Inference takes for granted what a guard tests, so it gives no value to nodes of this name.
GUARD_PREFIX = "input check: "
_USUAL_SIZE = 1 << 16


class _Plan(NamedTuple):
    signature: OpSignature
    # For each output: its element type, or the positions of the inputs that share it.
    dtypes: tuple[DataType | tuple[int, ...], ...]
    dtype_rule: DtypeRule | None
    shape_rule: ShapeRule | None
    elements_rule: ElementsRule | None
    graph_attributes: tuple[str, ...]


def infer_node(node: Node, opset_imports: Mapping[str, int]) -> None:
    """Give the node's outputs their types, shapes and symbolic values.

    A size that cannot be told becomes a new anonymous symbol, never None. Subgraphs must have
    been inferred already. The outputs of an operator without a schema are left as they are.
    """
    plan = _plan(node.domain, node.op_type, opset_imports.get(node.domain, 0))
    if plan is None:
        return
    for name in plan.graph_attributes:
        if not isinstance(body := node.attributes.get(name), Graph):
            check_attribute(node, name, body, AttributeType.GRAPH)
    for value in node.inputs:
        if value is not None and value.shape and None in value.shape:
            value.shape = tuple(dims.symbol() if dim is None else dim for dim in value.shape)
    _set_dtypes(node, plan)
    is_guard = node.name is not None and node.name.startswith(GUARD_PREFIX)
    try:
        if plan.dtype_rule:
            node.outputs[0].dtype = plan.dtype_rule(node)
        if node.attributes and node.has_references() and node.op_type not in SIZED_BY_INPUTS:
            return
        if plan.shape_rule is None:
            infer_with_onnx(node, plan.signature)
            return
        result = plan.shape_rule(node, plan.signature.since_version)
        if isinstance(result, tuple):
            node.outputs[0].shape = result
            if is_guard:
                node.outputs[0].symbolic = None
            elif len(result) <= 1 and plan.elements_rule:
                _set_elements(node, plan.elements_rule)
        elif isinstance(result, list):
            for output, sizes in zip(node.outputs, result):
                output.shape = sizes
    except _CANNOT_TELL:
        pass


@cache
def _plan(domain: str, name: str, version: int) -> _Plan | None:
    if (known := signature(domain, name, version)) is None:
        return None
    dtypes = tuple(_dtype_source(known, output) for output in known.outputs)
    graphs = tuple(x.name for x in known.attributes.values() if x.type == AttributeType.GRAPH)
    if domain:
        return _Plan(known, dtypes, None, None, None, graphs)
    return _Plan(known, dtypes, DTYPES.get(name), SHAPES.get(name), ELEMENTS.get(name), graphs)


def _dtype_source(known: OpSignature, output: Parameter) -> DataType | tuple[int, ...]:
    variable = output.type_variable
    if variable is None:
        return ()
    peers = tuple(i for i, x in enumerate(known.inputs) if x.type_variable == variable)
    # Legalization lets other types through operators whose schema lists just one.
    generic = peers and not variable.startswith("tensor(") and output.dtypes != {DataType.BOOL}
    return min(output.dtypes) if len(output.dtypes) == 1 and not generic else peers


def _set_dtypes(node: Node, plan: _Plan) -> None:
    inputs, last = node.inputs, len(plan.dtypes) - 1
    for position, output in enumerate(node.outputs):
        source = plan.dtypes[position if position < last else last]
        output.dtype = output.shape = output.symbolic = None
        if isinstance(source, DataType):
            output.dtype = source
            continue
        for peer in source:
            if peer < len(inputs) and (value := inputs[peer]) is not None and value.dtype:
                output.dtype = value.dtype
                break


def _set_elements(node: Node, rule: ElementsRule) -> None:
    output = node.outputs[0]
    count = output.shape[0] if output.shape else 1
    if output.dtype not in INDEX_TYPES or type(count) is not int or count > MAX_ELEMENTS:
        return
    found = tuple(rule(node))
    limit = 1 << (output.dtype.bitwidth - 1)
    if len(found) == count and not any(_may_wrap(x, limit) for x in found):
        output.symbolic = tuple(tamed(x, -limit) for x in found)


def _may_wrap(dim: dims.Dim, limit: int) -> bool:
    """Whether an element overflows its type, or would at sizes that are not unusual."""
    if isinstance(dim, int):
        return not -limit <= dim < limit
    return any(abs(c) * (_USUAL_SIZE if atoms else 2) >= limit for atoms, c in dim.terms)
