"""Traced tensors have no conjugate bit: `conj` is a view that is computed, and written back."""

from __future__ import annotations

from onnxsmith.exporter.operators.registry import aten, decomposes
from onnxsmith.exporter.torch_internals import Tensor


@decomposes(aten.resolve_conj, aten.resolve_neg)
def resolve(x: Tensor) -> Tensor:
    """Torch copies a tensor that has the bit, so later writes do not reach its source."""
    families = [step.operator.overloadpacket for step in getattr(x, "steps", ())]
    return x.clone() if sum(family in (aten.conj, aten._conj) for family in families) % 2 else x
