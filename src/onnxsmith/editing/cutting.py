"""Cutting a model at inner values, and dropping inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence

from onnxsmith.editing.guards import drop_guard, size_guards
from onnxsmith.editing.interface import building_first
from onnxsmith.editing.sources import refusal, unknown
from onnxsmith.ir import Graph, Model, Value
from onnxsmith.verifier.locate import data_sources, sources_of, upstream
from onnxsmith.verifier.steps import by_name


def named_values(model: Model) -> dict[str, Value]:
    weights = {value.name: value for value in model.graph.initializers if value.name}
    return weights | by_name(model)


def cut(
    model: Model, inputs: Sequence[str], outputs: Sequence[str] | None, drop: Sequence[str]
) -> list[Value]:
    """Change the interface, and return the guards that must stay. Types must have been inferred."""
    graph, known = model.graph, named_values(model)
    for name in (*inputs, *(outputs or ())):
        if name not in known:
            raise unknown(name, "value", known)
    interface = [value.name for value in (*graph.inputs, *graph.outputs)]
    for name in drop:
        if name not in interface:
            raise unknown(name, "input or output", interface)
    guards, old_inputs = size_guards(graph), list(graph.inputs)
    starts = [known[name] for name in dict.fromkeys(inputs) if known[name] not in old_inputs]
    if outputs is None:
        ends = [x for x in graph.outputs if x.name not in drop and x not in starts]
    else:
        ends = [known[name] for name in dict.fromkeys(outputs) if name not in drop]
        if both := [value.name for value in ends if value in starts or value in old_inputs]:
            raise refusal(f"{both[0]!r} cannot be both an input and an output")
    if not ends:
        raise refusal("the model would have no output")
    graph.outputs = ends
    new_inputs = [_make_input(graph, value) for value in starts]

    is_cut = bool(starts) or outputs is not None
    read = set(upstream(ends, data_sources))
    if idle := [value.name for value in new_inputs if value not in read]:
        raise refusal(f"no output is computed from {idle[0]!r}")
    leaving = [x for x in old_inputs if x.name in drop or (is_cut and x.name not in inputs)]
    leaving = [value for value in leaving if value not in read or value.name in drop]
    graph.inputs = [value for value in graph.inputs if value not in leaving]
    _read_sizes_elsewhere(model, leaving)

    guarding = set(guards)
    needed = set(upstream(ends, sources_of, stop=guarding))
    for value in leaving:
        if value in needed and value.name in drop:
            message = f"the outputs depend on the input {value.name!r}"
            raise refusal(message, "pin it to a value instead")
    kept = {*graph.inputs, *needed}
    graph.inputs = [value for value in (*old_inputs, *new_inputs) if value in kept]
    staying = []
    for guard in guards:
        lost = [x for x in upstream([guard], sources_of) if x.is_graph_input() and x not in kept]
        if lost:
            drop_guard(model, guard, f"the input {lost[0].name!r} is gone")
        else:
            staying.append(guard)
    return staying


def _make_input(graph: Graph, value: Value) -> Value:
    if value.type is None or (value.shape is not None and value.dtype is None):
        raise refusal(f"the type of {value.name!r} is not known, so it cannot be an input")
    graph.inputs.append(given := Value(value.name))
    given.type, value.name = value.type, None
    value.replace_all_uses_with(given)
    return given


def _read_sizes_elsewhere(model: Model, leaving: list[Value]) -> None:
    """Later nodes often want only the batch size of an input, which the others have as well."""
    with building_first(model) as builder:
        for value in leaving:
            for node in value.consumers():
                if node.op_type != "Shape" or node.domain or value.shape is None:
                    continue
                wanted = value.shape[node.attributes.get("start") : node.attributes.get("end")]
                sizes = [d for d in wanted if d is not None and builder.sizes.can_compute(d)]
                if len(sizes) == len(wanted):
                    node.outputs[0].replace_all_uses_with(builder.sizes.vector(sizes))
