"""Python numbers as tensors, so that they can pass through an If or a loop, and placeholders."""

from __future__ import annotations

import math
from typing import TypeGuard

from onnxsmith.exporter.capture.control.structures import Kind
from onnxsmith.exporter.capture.recorder import Recorder
from onnxsmith.exporter.operators.registry import aten
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.exporter.trace.entries import Item, Meta, Ref, SequenceOp
from onnxsmith.ir import Dim, SymbolicDim, dims
from onnxsmith.sizes.scalars import Condition, Formula, Scalar, Truth, comparisons

DTYPES = {Kind.INT: torch.int64, Kind.FLOAT: torch.float64, Kind.BOOL: torch.bool}


def lifted(recorder: Recorder, number: Scalar) -> Ref:
    is_bool, is_float = isinstance(number, bool | Condition), isinstance(number, float | Formula)
    dtype = torch.bool if is_bool else torch.float64 if is_float else torch.int64
    return recorder.apply(aten.scalar_tensor.default, (number,), {"dtype": dtype}).results[0]


def number_of(recorder: Recorder, ref: Ref, natural: bool = False) -> Scalar:
    """The number that `lifted` made a tensor. A `natural` one is known not to be negative."""
    element, formulas = Item.of(ref), recorder.record.formulas
    if ref.meta.dtype == torch.bool:
        return formulas.truth_of(element)
    if ref.meta.dtype == torch.float64:
        return element
    return formulas.symbol_for(element, 0 if natural else -math.inf)


def is_natural(number: object) -> bool:
    return isinstance(number, int | SymbolicDim) and bool(dims.less_equal(0, number))


def is_safe_size(size: Dim) -> bool:
    """Whether a size can be computed, and is one, on paths that did not ask for it."""
    return is_natural(size) and not _divides(size)


def is_safe_truth(number: Scalar) -> TypeGuard[Truth]:
    """Whether it is a truth about sizes that can be computed on paths that did not ask for it."""
    if not isinstance(number, Condition):
        return isinstance(number, bool)
    gaps = (comparison.gap for comparison in comparisons(number))
    return all(isinstance(gap, SymbolicDim) and not _divides(gap) for gap in gaps)


def _divides(dim: Dim) -> bool:
    terms = dim.terms if isinstance(dim, SymbolicDim) else ()
    return any(
        (atom.name == "floordiv" and not dims.divides_by_number(atom))
        or any(map(_divides, atom.args))
        for monomial, _ in terms
        for atom in monomial
        if atom.args
    )


def placeholder(recorder: Recorder, meta: Meta) -> Ref:
    """A value for a variable on a path that never reads it."""
    if meta.is_sequence:
        empty = SequenceOp("empty", (), origin=recorder.origins.here())
        return recorder.add(empty, [meta])[0]
    return recorder.apply(aten.zeros.default, (meta.dims,), {"dtype": meta.dtype}).results[0]
