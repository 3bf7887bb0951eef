"""`onnxsmith.edit`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from numpy.typing import ArrayLike

from onnxsmith import diagnostics, ir, ops
from onnxsmith.editing import guards, interface
from onnxsmith.editing.axes import bound_axes, fix_axes, free_axes
from onnxsmith.editing.checking import GivenInputs, require_agreement
from onnxsmith.editing.cutting import cut
from onnxsmith.editing.interface import AnyDType, Renames
from onnxsmith.editing.replay import Replay
from onnxsmith.editing.sources import Edited, Source, deliver, load_source, unknown
from onnxsmith.ir import Model, Shape
from onnxsmith.verifier.comparison import AnyPath
from onnxsmith.verifier.steps import by_name
from onnxsmith.verifier.tolerance import Tolerance


def edit(
    model: Source,
    destination: AnyPath | None = None,
    *,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] | None = None,
    drop: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    sizes: Mapping[str, int] | None = None,
    dynamic: Mapping[str, str] | None = None,
    pin: Mapping[str, ArrayLike] | None = None,
    dtypes: Mapping[str, AnyDType] | None = None,
    verify: bool = True,
    verify_inputs: GivenInputs | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    external_data: bool | None = None,
) -> Edited:
    """Make a new model from `model`, verify it against that, and write it to `destination`.

    All names are the source's. `inputs` and `outputs` cut at inner values, and `drop` and `rename`
    take inputs and outputs. `sizes` fixes axes and `dynamic` names them, each given by its name or
    as "x[0]". `pin` makes inputs constants, and `dtypes` changes the types of inputs and outputs.
    """
    tolerance = Tolerance(rtol, atol)
    with diagnostics.stage("load"):
        source = load_source(model)
    with diagnostics.stage("edit"):
        result = ir.clone(source)
        graph = result.graph
        types = {name: interface.data_type(given) for name, given in (dtypes or {}).items()}
        axes: Renames = {}
        fix_axes(graph, sizes or {}, axes)
        freed = free_axes(result, dynamic or {}, axes)
        ops.infer_shapes(result)
        for name in [value.name or "" for value in graph.inputs if value.name in types]:
            interface.cast_input(result, name, types.pop(name))
        pins = interface.pin_inputs(result, pin or {})
        ops.infer_shapes(result)
        uncut = ir.clone(result)
        declared = _declared_shapes(source, axes, keep_numbers=not freed.sizes)
        for name, value in by_name(result).items():
            if value.dtype and value.shape is None:  # as after a custom operator
                value.shape = declared.get(name)

        ends = None if outputs is None else _listed(outputs)
        staying = cut(result, _listed(inputs), ends, _listed(drop))
        old_inputs = [value.name or "" for value in graph.inputs]
        old_ends = {value.name for value in source.graph.outputs}
        old_outputs = [value.name or "" for value in graph.outputs]
        for value in graph.outputs:
            if value.name in old_ends:
                interface.declare_output(value, declared.get(value.name or ""))
        for name, dtype in types.items():
            if name not in old_outputs:
                known = [*(value.name for value in source.graph.inputs), *old_outputs]
                raise unknown(name, "input of the source or output", known)
            interface.cast_output(result, old_outputs.index(name), dtype)
        guards.attach(result, [*staying, *bound_axes(result, freed)])
        interface.rename_values(graph, rename or {})
        new_axes = {old.name: str(new) for old, new in axes.items() if not isinstance(new, int)}
        guards.respell_checks(result, {**new_axes, **(rename or {})})
        interface.tidy(result)
    verification = None
    if verify:
        with diagnostics.stage("verify"):
            replay = Replay(source, uncut, result, old_inputs, old_outputs, pins, freed)
            require_agreement(verification := replay.verify(verify_inputs, tolerance))
    return deliver(Edited(result, verification), destination, external_data)


def _listed(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _declared_shapes(source: Model, axes: Renames, keep_numbers: bool) -> dict[str, Shape]:
    """The source's word on its values. Its numbers do not hold once an axis is dynamic."""
    shapes = {name: interface.renamed(x.shape, axes) for name, x in by_name(source).items()}
    return {
        name: tuple(None if isinstance(dim, int) and not keep_numbers else dim for dim in shape)
        for name, shape in shapes.items()
        if shape is not None
    }
