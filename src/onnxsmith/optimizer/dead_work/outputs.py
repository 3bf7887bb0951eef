"""The option `outputs`, which keeps only some of a model's outputs."""

from __future__ import annotations

from collections.abc import Sequence

from onnxsmith.diagnostics import RewriteError
from onnxsmith.ir import DataType, Model, Value
from onnxsmith.ops import op
from onnxsmith.ops.inference.node import GUARD_PREFIX
from onnxsmith.optimizer.rules.graph_queries import made_by
from onnxsmith.rewriter import single_element


def positions_of(names: Sequence[str], outputs: Sequence[str | None]) -> list[int]:
    fix = f"the outputs are: {', '.join(map(repr, outputs))}"
    for name in names:
        if name not in outputs:
            raise RewriteError("bad-outputs", f"the model has no output {name!r}", fix=fix)
    if not names or len(set(names)) < len(names):
        raise RewriteError("bad-outputs", "name at least one output, and each once", fix=fix)
    return [outputs.index(name) for name in names]


def keep_outputs(model: Model, names: Sequence[str]) -> None:
    """Leave the model these outputs, in this order, and the guards that the others kept alive."""
    from onnxsmith.optimizer.dead_work.editing import editing, take_place_of

    outputs = model.graph.outputs
    kept = [outputs[place] for place in positions_of(names, [value.name for value in outputs])]
    dropped = [value for value in outputs if value.name not in names]
    with editing(model, "outputs"):
        for one in (factor for value in dropped for factor in _guard_factors(value)):
            place = next((i for i, x in enumerate(kept) if x.dtype and x.dtype.bitwidth > 8), 0)
            carrier = kept[place]
            combine = op.And if carrier.dtype == DataType.BOOL else op.Mul
            kept[place] = take_place_of(carrier, combine(carrier, op.Cast(one, to=carrier.dtype)))
        model.graph.outputs = kept


def _guard_factors(output: Value) -> list[Value]:
    """The exporter multiplies an output by a 1 that its guards compute."""
    if node := made_by(output, "Identity"):
        return _guard_factors(node.inputs[0])
    if node := made_by(output, "Mul", "And"):
        carrier, one = node.inputs
        if _is_guard_result(one):
            return [one, *_guard_factors(carrier)]
    return []


def _is_guard_result(value: Value) -> bool:
    """Whether it is made of nothing but guards, in this graph or in the branches of an If."""
    if (node := value.producer()) is None:
        return False
    if (node.name or "").startswith(GUARD_PREFIX):
        return True
    if node.op_type == "If":
        place = node.outputs.index(value)
        sources = [branch.outputs[place] for branch in node.subgraphs]
    elif node.op_type in ("Cast", "Concat", "Identity", "Mul", "ReduceMin"):
        sources = [x for x in node.inputs if x is not None]
    else:
        return False
    computed = [x for x in sources if single_element(x) != 1]
    return bool(computed) and all(map(_is_guard_result, computed))
