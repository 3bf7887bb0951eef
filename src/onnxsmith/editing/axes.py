"""Fixing an axis, and making one dynamic."""

from __future__ import annotations

import re
from collections.abc import Mapping

from onnxsmith import diagnostics, ops
from onnxsmith.editing import guards
from onnxsmith.editing.following import Freed, follow_axes
from onnxsmith.editing.interface import Renames, rename_axes, symbol_of, tensor_input
from onnxsmith.editing.sources import refusal, unknown
from onnxsmith.ir import Dim, Graph, Model, SymbolicDim, Value, dims
from onnxsmith.ops.inference.model import trusted_size
from onnxsmith.optimizer.inlining import inline

Place = tuple[Value, int]  # an axis of an input


def fix_axes(graph: Graph, sizes: Mapping[str, int], renames: Renames) -> None:
    for key, size in sizes.items():
        if not isinstance(size, int) or size < 0:
            raise refusal(f"the size of {key} must be a whole number, and not {size!r}")
        for value, axis in _places(graph, key):
            if isinstance(old := _dim(value, axis), int) and old != size:
                message = f"{value.name}[{axis}] has the size {old}, and cannot be fixed to {size}"
                raise refusal(message, "make it dynamic in one edit, and fix it in another")
            _set(graph, value, axis, size, renames)


def free_axes(model: Model, names: Mapping[str, str], renames: Renames) -> Freed:
    """Name axes. Sizes that the nodes hold follow an axis that was static, where they can."""
    graph, freed = model.graph, Freed()
    if not names:
        return freed
    if model.functions:
        inline(model)
    places = {key: _places(graph, key) for key in names}
    ops.infer_shapes(model)
    before = {node: node.outputs[0].shape for node in graph if node.outputs}
    for key, name in names.items():
        if not name.isidentifier() or trusted_size(dims.symbol(name)) is None:
            raise refusal(f"{name!r} cannot name an axis; choose a word such as 'batch'")
        for value, axis in places[key]:
            old = _dim(value, axis)
            if isinstance(old, int) and freed.sizes.setdefault(name, old) != old:
                raise refusal(f"axes of size {freed.sizes[name]} and {old} cannot both be {name}")
            _set(graph, value, axis, dims.symbol(name), renames)
    if freed.sizes:
        follow_axes(model, before, renames, freed)
    for name, static in freed.lacking.items():
        message = f"{name} meets an axis of the input {static!r}, which is still static"
        raise refusal(message, f"make that axis {name} too")
    return freed


def bound_axes(model: Model, freed: Freed) -> list[Value]:
    """A guard for each axis that can only shrink, if an input still has it."""
    places = {str(_dim(*place)): place for place in reversed(_named_places(model.graph))}
    made = []
    for name in sorted(freed.bounded & places.keys()):
        made.append(guards.bound_guard(model, *places[name], freed.sizes[name]))
        message = f"{name} can be {freed.sizes[name]} at most, as the graph has tables of that size"
        diagnostics.report("axis-bounded", message, level=diagnostics.Level.WARNING)
    return made


def _named_places(graph: Graph) -> list[Place]:
    axes = [(value, axis) for value in graph.inputs for axis in range(value.rank or 0)]
    return [place for place in axes if isinstance(_dim(*place), SymbolicDim)]


def _places(graph: Graph, key: str) -> list[Place]:
    """The axes that `key` means: those of that name, or those at `input[position]`.

    A position alone is that of each input.
    """
    named = _named_places(graph)
    if found := [place for place in named if str(_dim(*place)) == key]:
        return found
    if not (match := re.fullmatch(r"(.*)\[(-?\d+)\]", key)):
        known = dict.fromkeys(str(_dim(*place)) for place in named)
        raise unknown(key, "axis", [*known, "INPUT[POSITION]"])
    required = [value for value in graph.inputs if value.default is None and value.rank != 0]
    values = [tensor_input(graph, match[1])] if match[1] else required
    return [_place(value, int(match[2])) for value in values]


def _place(value: Value, axis: int) -> Place:
    if value.rank is None or not -value.rank <= axis < value.rank:
        raise refusal(f"the input {value.name!r} is {value.type}, and has no axis {axis}")
    return value, axis % value.rank


def _dim(value: Value, axis: int) -> Dim | None:
    return (value.shape or ())[axis]


def _set(graph: Graph, value: Value, axis: int, new: Dim, renames: Renames) -> None:
    """Change an axis, and all that share its name."""
    shape = value.shape or ()
    if symbol := symbol_of(trusted_size(shape[axis])):
        renames[symbol] = new
        rename_axes(graph, {symbol: new})
    else:
        value.shape = (*shape[:axis], new, *shape[axis + 1 :])
