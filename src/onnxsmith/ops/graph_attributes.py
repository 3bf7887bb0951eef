"""Graph attributes from Python functions, as in `op.Scan(x, body=step)`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence

from onnxsmith.diagnostics import BuildError
from onnxsmith.ir import DataType, Graph, SequenceType, TensorType, Type, Value
from onnxsmith.ops.inference.control import assign, map_sizes
from onnxsmith.ops.inference.model import without_axis
from onnxsmith.ops.node_builder import NodeBuilder
from onnxsmith.ops.opsets import Op


def with_bodies(
    builder: NodeBuilder, operator: Op, inputs: list[Value | None], attributes: dict[str, object]
) -> dict[str, object]:
    """The attributes, with each function among them built into a graph."""
    if not any(map(callable, attributes.values())):
        return attributes
    types = _parameter_types(operator, [None if x is None else x.type for x in inputs], attributes)
    return {
        name: _body(builder, value, types, name) if callable(value) else value
        for name, value in attributes.items()
    }


def _body(
    builder: NodeBuilder,
    function: Callable[..., object],
    types: Sequence[Type | None] | None,
    attribute: str,
) -> Graph:
    declared = getattr(function, "input_types", None)
    if declared is None:
        parameters = inspect.signature(function).parameters.values()
        declared = {p.name: None for p in parameters if p.default is p.empty}
    if types is not None and len(types) != len(declared):
        message = f"{attribute} gets {len(types)} inputs, but its function takes {len(declared)}"
        raise BuildError("bad-operator-call", message)
    inputs = [Value(name) for name in declared]
    for value, derived, own in zip(inputs, types or [None] * len(inputs), declared.values()):
        assign(value, derived or own)
    with builder.subgraph(inputs, getattr(function, "__name__", attribute)) as inner:
        results = function(*inputs)
        for result in results if isinstance(results, tuple | list) else (results,):
            inner.graph.add_output(inner.literal(result))
    return inner.graph


def _parameter_types(
    operator: Op, types: list[Type | None], attributes: dict[str, object]
) -> list[Type | None] | None:
    """What the operator passes to its body, or None if it is not a standard operator."""
    name = "" if operator.opset.domain else operator.name
    if name == "If":
        return []
    if name == "Loop":  # a carried value may change its shape
        carried = [map_sizes(start, None) for start in types[2:]]
        return [TensorType(DataType.INT64, ()), TensorType(DataType.BOOL, ()), *carried]
    if name == "SequenceMap":
        return [each.elem_type if isinstance(each, SequenceType) else each for each in types]
    if name != "Scan":
        return None
    if operator.opset.version < 9:
        return [map_sizes(each, None) for each in types[1:]]
    count = attributes.get("num_scan_inputs")
    axes = attributes.get("scan_input_axes", [])
    if not isinstance(count, int) or not isinstance(axes, list):
        return [map_sizes(each, None) for each in types]
    return [*types[:-count], *map(without_axis, types[-count:], axes or [0] * count)]
