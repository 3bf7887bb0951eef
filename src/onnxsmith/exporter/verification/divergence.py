"""Finding where the trace parts from what the model does when it really runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxsmith.diagnostics import Location
from onnxsmith.exporter.capture.origins import users_line
from onnxsmith.exporter.nesting import flatten
from onnxsmith.exporter.tensors import DATA_TYPES, to_numpy
from onnxsmith.exporter.torch_internals import DispatchMode, OpOverload, schema_of, torch
from onnxsmith.exporter.trace.entries import OpCall, Ref
from onnxsmith.ir.tensors import Array
from onnxsmith.verifier.tolerance import Tolerance, difference


class Witness(DispatchMode):
    """Keeps what each operator gives on each line of the user's code."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: defaultdict[Location | None, defaultdict[str, list[Array]]]
        self._lines = defaultdict(lambda: defaultdict(list))

    def __torch_dispatch__(
        self,
        operator: OpOverload,
        _: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        result = operator(*args, **(kwargs or {}))
        if isinstance(operator, OpOverload):
            made = self._lines[users_line()]
            made[_name(operator)] += [to_numpy(x).copy() for x in flatten(result) if _is_plain(x)]
        return result

    def first_unseen(
        self, refs: Sequence[Ref], value_of: Callable[[Ref], Array], tolerance: Tolerance
    ) -> Ref | None:
        """The first traced value that its line did not give in the real run."""
        for ref in refs:
            if not isinstance(ref.producer, OpCall):
                continue
            location = ref.producer.origin.location
            line = self._lines.get(location and Location(location.file, location.line))
            if line is None:  # the trace took another way, which may have made no difference
                rivals = [
                    x for made in self._lines.values() for seen in made.values() for x in seen
                ]
            elif not (rivals := line.get(_name(ref.producer.operator), [])):
                continue  # a step of a decomposition
            value, source = value_of(ref), next(iter(ref.producer.args), None)
            if type(source) is Ref and _is_same_view(value_of(source), value):
                continue  # a slice of everything, which PyTorch skips when it knows the sizes
            if not any(difference("", rival, value, tolerance).ok for rival in rivals):
                return ref
        return None


def _name(operator: OpOverload) -> str:
    return schema_of(operator).name.rstrip("_")


def _is_plain(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return False
    return not value.is_meta and value.dtype in DATA_TYPES


def _is_same_view(a: Array, b: Array) -> bool:
    return (a.shape, a.strides) == (b.shape, b.strides) and np.may_share_memory(a, b)
