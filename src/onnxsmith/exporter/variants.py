"""Copies of an exported model that have other inputs or outputs."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Sequence

from onnxsmith import ir
from onnxsmith.exporter.inputs.signature import bad_call, unique_names
from onnxsmith.ir import Model, Value
from onnxsmith.ir.names import name_values
from onnxsmith.optimizer.dead_code import remove_dead_code


def with_outputs(model: Model, names: Sequence[str]) -> Model:
    """A copy that gives the values of these names, as a saved file has them."""
    model = ir.clone(model)
    graph = model.graph
    name_values(graph)
    values = [*graph.inputs, *(x for node in graph for x in (*node.inputs, *node.outputs))]
    named = {value.name: value for value in values if value is not None and value.name}
    if unknown := [name for name in names if name not in named]:
        close = difflib.get_close_matches(unknown[0], named)
        fix = f"did you mean {close[0]!r}?" if close else "optimize=False keeps more values"
        raise bad_call(f"the main graph has no value named {unknown[0]!r}", fix)
    graph.outputs = [named[name] for name in names]
    remove_dead_code(graph)
    return model


def with_weights_as_inputs(model: Model, names: Collection[str | None], *, defaults: bool) -> Model:
    """A copy whose weights are inputs: the constants of these names, and those made from them."""
    model = ir.clone(model)
    graph = model.graph
    used = dict.fromkeys(x for node in graph.all_nodes() for x in node.inputs if x is not None)
    weights = [x for x in used if x.const_value is not None and _comes_from(x.name, names)]
    taken = (value.name or "" for value in (*graph.inputs, *graph.outputs))
    labels = unique_names((), [weight.name or "" for weight in weights], "input_names", taken)
    for weight, label in zip(weights, labels):
        graph.inputs.append(offered := Value(label))
        offered.type, offered.default = weight.type, weight.const_value
        for node, position in weight.uses():
            node.replace_input_with(position, offered)
    for value in () if defaults else graph.inputs:
        value.default = None
    return model


def _comes_from(name: str | None, names: Collection[str | None]) -> bool:
    """The optimizer names what it makes of a weight by adding to the weight's name."""
    while name and name not in names:
        name = name.rpartition("_")[0]
    return bool(name)
