"""Keeping a file's input checks in force through an edit.

A guard is a Reshape, named after its condition, that gives [1.0] or fails. It hangs on some tensor
of the model, which an edit may take away.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from onnxsmith import diagnostics, ir, ops
from onnxsmith.diagnostics import Level
from onnxsmith.editing.interface import put_output
from onnxsmith.ir import DataType, Graph, Model, Node, TensorType, Value
from onnxsmith.ops import op
from onnxsmith.ops.guards import CHECKS_KEY, measure
from onnxsmith.ops.guards import guard as new_guard
from onnxsmith.ops.inference.node import GUARD_PREFIX
from onnxsmith.verifier.locate import data_sources, sources_of, upstream


def _is_guard_part(node: Node) -> bool:
    return node.name is not None and node.name.startswith(GUARD_PREFIX)


def condition_of(guard: Value) -> str:
    node = guard.producer()
    assert node is not None and node.name is not None
    return node.name.removeprefix(GUARD_PREFIX)


def size_guards(graph: Graph) -> list[Value]:
    """The results of the guards that read no tensor's elements."""
    guards = (node for node in graph if node.op_type == "Reshape" and _is_guard_part(node))
    return [
        node.outputs[0]
        for node in guards
        if not any(value.is_graph_input() for value in upstream(node.outputs, data_sources))
    ]


def drop_guard(model: Model, guard: Value, reason: str) -> None:
    condition = condition_of(guard)
    guard.replace_all_uses_with(ir.constant([1.0]))
    set_checks(model, [x for x in checks_of(model) if x.get("condition") != condition])
    message = f"the file no longer checks that {condition}, since {reason}"
    diagnostics.report("input-check-dropped", message, level=Level.WARNING)


def size_guard(model: Model, value: Value, axis: int, size: int) -> Value:
    """A new guard, which fails unless an axis of `value` has that size."""
    text = f"{value.name}.shape[{axis}] == {size}"
    with ops.GraphBuilder(model.graph, model.opset_imports):
        return new_guard(op.Equal(measure(value, axis), size), text)


def bound_guard(model: Model, value: Value, axis: int, most: int) -> Value:
    """A new guard, which fails if an axis of `value` is larger than `most`."""
    text = f"{value.name}.shape[{axis}] <= {most}"
    with ops.GraphBuilder(model.graph, model.opset_imports):
        return new_guard(op.Less(measure(value, axis), most + 1), text)


def attach(model: Model, guards: Sequence[Value]) -> None:
    """Make an output wait for each of the guards that none does."""
    graph = model.graph
    reached = set(upstream(graph.outputs, sources_of)) if guards else set()
    if not (loose := [guard for guard in guards if guard not in reached]):
        return
    tensors = (n for n, value in enumerate(graph.outputs) if isinstance(value.type, TensorType))
    if (position := next(tensors, None)) is None:
        for guard in loose:
            drop_guard(model, guard, "no output is a tensor")
        return
    output = graph.outputs[position]
    with ops.GraphBuilder(graph, model.opset_imports):
        one = op.Cast(op.ReduceMin(op.Concat(*loose, axis=0), keepdims=0), to=DataType.INT64)
        put_output(graph, position, op.Reshape(output, op.Shape(output) * one))


def respell_checks(model: Model, names: Mapping[str, str]) -> None:
    """Let the conditions speak of inputs and axes by their new names."""
    if not names:
        return
    pattern = re.compile(rf"(?<![\w.])({'|'.join(map(re.escape, names))})(?!\w)")

    def respelled(text: str) -> str:
        return pattern.sub(lambda match: names[match[1]], text)

    for node in filter(_is_guard_part, model.graph.all_nodes()):
        node.name = GUARD_PREFIX + respelled((node.name or "").removeprefix(GUARD_PREFIX))
    checks = checks_of(model)
    set_checks(model, [x | {"condition": respelled(str(x.get("condition")))} for x in checks])


def checks_of(model: Model) -> list[dict[str, str]]:
    with suppress(ValueError, TypeError):  # another tool's text under our key
        return [dict(check) for check in json.loads(model.metadata_props.get(CHECKS_KEY, "[]"))]
    return []


def set_checks(model: Model, checks: Iterable[dict[str, str]]) -> None:
    if listed := list(checks):
        model.metadata_props[CHECKS_KEY] = json.dumps(listed)
    else:
        model.metadata_props.pop(CHECKS_KEY, None)
