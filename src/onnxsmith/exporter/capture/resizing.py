"""`interpolate` with a factor or a size that is known only at run time."""

from __future__ import annotations

import inspect
from typing import Any

from onnxsmith.exporter.capture.repairs import repairs
from onnxsmith.exporter.capture.symbolic import SYMBOLIC
from onnxsmith.exporter.lowering.convolution import per_axis
from onnxsmith.exporter.lowering.registry import aten
from onnxsmith.exporter.lowering.resampling import OPERATORS, scaled_sizes
from onnxsmith.exporter.torch_internals import torch, untraced


def _numbers(given: Any, count: int) -> list[Any] | None:
    if given is None:
        return None
    return [x.item() if isinstance(x, torch.Tensor) else x for x in per_axis(given, count)]


@repairs(torch.nn.functional.interpolate)
def _interpolate(tracer: Any, function: Any, *args: Any, **options: Any) -> Any:
    call = inspect.signature(function).bind(*args, **options)
    call.apply_defaults()
    x, sizes, factors, mode, corners, recompute, antialias = call.args
    sizes, factors = (_numbers(given, x.ndim - 2) for given in (sizes, factors))
    name = OPERATORS.get((mode, antialias, x.ndim - 2))
    if sizes or recompute or not name or not any(isinstance(f, SYMBOLIC) for f in factors or ()):
        return function(x, sizes, factors, mode, corners, recompute, antialias)
    factors = [torch.sym_float(factor) for factor in factors or ()]
    spacing = [] if "nearest" in mode else [bool(corners)]
    arguments = x, scaled_sizes(x, factors), *spacing, *factors
    with untraced():  # torch's parser would make the factors plain
        return tracer.dispatch(getattr(aten, name).default, arguments, {})
