"""Giving PyTorch the random numbers that the graph gets under verification."""

from __future__ import annotations

from collections import Counter
from typing import Any

from onnxsmith import diagnostics, ops
from onnxsmith.exporter.assembly import Assembly
from onnxsmith.exporter.capture import capture
from onnxsmith.exporter.capture.python.randomness import TorchDraws
from onnxsmith.exporter.inputs.axes import Axes
from onnxsmith.exporter.inputs.signature import Signature
from onnxsmith.exporter.nesting import flatten, walk
from onnxsmith.exporter.tensors import from_numpy, to_numpy
from onnxsmith.exporter.torch_internals import DispatchMode, OpOverload, schema_of, torch
from onnxsmith.exporter.trace.entries import draws
from onnxsmith.exporter.verification.sensitivity import Undefined
from onnxsmith.options import Options
from onnxsmith.verifier.randomness import with_fixed_noise

# Each draw of one shape is the same, so rejection sampling would never end.
_MOST_DRAWS = 10_000


class FixedNoise(DispatchMode):
    """Computes each random operator by its own ONNX form, alone, with the noise fixed.

    It must be entered before any other mode, since it traces the operator.
    """

    def __init__(self, opset_version: int) -> None:
        super().__init__()
        self._opset_version = opset_version
        self._sessions: dict[str, ops.Session] = {}
        self._draws = Counter[str]()

    def __torch_dispatch__(
        self,
        operator: OpOverload,
        _: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if not isinstance(operator, OpOverload):  # a branch or a loop, whose body may draw
            return self.call_higher_order(operator, args, kwargs)
        if not draws(operator, args, kwargs):
            return operator(*args, **kwargs)
        given = [x.clone() for x in flatten((args, kwargs)) if isinstance(x, torch.Tensor)]
        # PyTorch's own call checks the arguments, and gives the results their types and layouts.
        with TorchDraws():
            result = operator(*args, **kwargs)
        outline = walk(lambda x: (x.dtype, x.shape) if torch.is_tensor(x) else x, (args, kwargs))
        if (key := repr((operator, outline))) not in self._sessions:
            self._sessions[key] = self._session(operator, (args, kwargs), given)
        self._draws[key] += 1
        if self._draws[key] > _MOST_DRAWS:
            raise Undefined(f"a loop waits for other random numbers from {operator}")
        session = self._sessions[key]
        drawn = session.run(dict(zip(session.input_names, map(to_numpy, given))))
        for tensor, array in zip(filter(torch.is_tensor, flatten(result)), drawn):
            values = from_numpy(array)
            tensor.copy_(torch.view_as_complex(values) if tensor.is_complex() else values)
        return result

    def _session(
        self, operator: OpOverload, call: object, given: list[torch.Tensor]
    ) -> ops.Session:
        def alone(*tensors: torch.Tensor) -> list[torch.Tensor]:
            own = (x.clone() if schema_of(operator).writes else x for x in tensors)
            args, kwargs = walk(lambda x: next(own) if torch.is_tensor(x) else x, call, list)
            return list(filter(torch.is_tensor, flatten(operator(*args, **kwargs))))

        signature = Signature(alone, given, {})
        axes = Axes(signature.inputs, {})
        with diagnostics.muted():
            trace = capture(alone, signature, axes, self._opset_version, {})
            options = Options(opset_version=self._opset_version, optimize=False)
            model = Assembly(trace, signature, axes, options).build()
        return ops.Session(with_fixed_noise(model))
