"""The option `skip_padding`, which puts zeros in the place of what padding would give."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from onnxsmith import ir, ops
from onnxsmith.diagnostics import OnnxsmithError, RewriteError
from onnxsmith.ir import DataType, Graph, Model, Value, dims
from onnxsmith.ir.tensors import Array
from onnxsmith.ops import op
from onnxsmith.optimizer.dead_work import masks
from onnxsmith.optimizer.dead_work.axes import operand, shape_of
from onnxsmith.optimizer.dead_work.editing import editing, take_place_of
from onnxsmith.rewriter import same_shape

_PRODUCTS = frozenset({"Gemm", "MatMul", "MatMulInteger"})
_PROBE_SIZES = (8, 128)  # the second is for models that reject the first


class Padding(NamedTuple):
    """The outputs, with their ranks, that hold zeros wherever the input `mask` holds `value`."""

    mask: str
    value: int
    outputs: Mapping[str, int]

    def zero_outputs(self, model: Model) -> None:
        """Make a model with these names give those zeros."""
        mask = next(value for value in model.graph.inputs if value.name == self.mask)
        with editing(model, "skip_padding"):
            is_padding = op.Equal(op.Cast(mask, to=DataType.FLOAT), self.value)
            model.graph.outputs = [
                _zeroed(x, is_padding, rank) if (rank := self.outputs.get(x.name or "")) else x
                for x in model.graph.outputs
            ]


def find_padding(model: Model) -> Padding:
    """The input that marks padding, and the outputs that have a row for each of its tokens."""
    with editing(model, "skip_padding"):
        found = _padding_masks(model)
    if len(found) != 1:
        names = " and ".join(repr(value.name) for value in found)
        problem = f"both {names} mark padding" if found else "no input was found to mark padding"
        raise RewriteError(
            "no-padding-mask",
            f"padding cannot be skipped, since {problem}",
            fix="leave out skip_padding (--skip-padding)",
        )
    ((mask, value),) = found.items()
    outputs = (x for x in model.graph.outputs if _has_token_rows(x, mask))
    return Padding(mask.name or "", value, {x.name or "": len(shape_of(x)) for x in outputs})


def _has_token_rows(output: Value, mask: Value) -> bool:
    is_computed = output.producer() is not None and output.dtype not in (None, DataType.STRING)
    return is_computed and same_shape((output.shape or ())[:2], mask)


def _zeroed(output: Value, is_padding: Value, rank: int) -> Value:
    condition = op.Unsqueeze(is_padding, list(range(2, rank))) if rank > 2 else is_padding
    if output.dtype == DataType.BOOL:
        result: Value = op.And(output, op.Not(condition))
    else:
        result = op.Where(condition, 0, output)
    return take_place_of(output, result)


def _padding_masks(model: Model) -> dict[Value, int]:
    """The inputs that hide keys from an attention, each with the number by which it does."""
    found: dict[Value, int | None] = {}
    for mask in _attention_masks(model.graph):
        for source in masks.inputs_behind(mask):
            if source.rank == 2 and source not in found:
                found[source] = _hiding_number(model, mask, source)
    return {source: number for source, number in found.items() if number is not None}


def _attention_masks(graph: Graph) -> list[Value]:
    computed: set[Value] = set()
    finder, found = masks.MaskFinder(computed), []
    for node in graph.nodes():
        inherits = node.op_type != "Shape" and not computed.isdisjoint(node.inputs)
        if inherits or node.op_type in _PRODUCTS:
            computed.update(node.outputs)
        if node.op_type == "Attention" and not node.domain:
            found.append(node.input(3))
        elif node.op_type == "Softmax":
            try:
                found.append(finder.mask_in(masks.before_views(operand(node, 0))))
            except masks.NotMasked:
                continue
    return [mask for mask in dict.fromkeys(found) if mask is not None and mask not in computed]


def _hiding_number(model: Model, mask: Value, source: Value) -> int | None:
    """Whether the input marks padding with 0, as most do, or with 1. Trying both tells."""
    part = ir.extract(model, None, [mask])
    session = ops.Session(part, threads=1)
    for size in _PROBE_SIZES:
        feeds = {x.name or "": _ones(x, size) for x in part.graph.inputs if x.default is None}
        for number in (0, 1):
            probe = feeds[source.name or ""]
            probe[:, :-1], probe[:, -1] = 1 - number, number
            try:
                result = session.run(feeds)[0]
            except OnnxsmithError:
                break
            if _hides_last_key_only(result):
                return number
    return None


def _hides_last_key_only(mask: Array) -> bool:
    is_shown = mask if mask.dtype == bool else mask.astype(np.float32) > -1e3
    if mask.ndim < 2 or mask.shape[-1] < 2:
        return False
    return bool(is_shown[..., -2].any() and not is_shown[..., -1].any())


def _ones(value: Value, size: int) -> Array:
    shape = (dims.substitute(x, dict.fromkeys(dims.symbols_of(x), size)) for x in shape_of(value))
    return np.ones(tuple(map(dims.static, shape)), (value.dtype or DataType.FLOAT).numpy())
