"""Interpolation and pooling with a factor or a size that is known only at run time."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from onnxsmith.exporter.operators.nn.resampling import OPERATORS, scaled_sizes
from onnxsmith.exporter.operators.registry import aten
from onnxsmith.exporter.operators.support.spatial import per_axis
from onnxsmith.exporter.operators.tracing import Tracing, overrides
from onnxsmith.exporter.proxies.numbers import SYMBOLIC, Size
from onnxsmith.exporter.torch_internals import Tensor, torch, untraced

functional = torch.nn.functional


def _bound(
    function: Callable[..., Tensor], args: tuple[object, ...], options: dict[str, object]
) -> tuple[Any, ...]:
    call = inspect.signature(function).bind(*args, **options)
    call.apply_defaults()
    return call.args


def _dispatched(tracer: Tracing, name: str, *args: object) -> Any:
    """Goes around torch's parser, which would make the numbers plain."""
    with untraced():
        return tracer.dispatch(getattr(aten, name).default, args, {})


def _numbers(given: Any, count: int) -> list[Any] | None:
    if given is None:
        return None
    return [x.item() if isinstance(x, torch.Tensor) else x for x in per_axis(given, count)]


@overrides(functional.interpolate)
def _interpolate(
    tracer: Tracing, function: Callable[..., Tensor], *args: object, **options: object
) -> Tensor:
    x, sizes, factors, mode, corners, recompute, antialias = _bound(function, args, options)
    sizes, factors = (_numbers(given, x.ndim - 2) for given in (sizes, factors))
    if mode == "area" and x.ndim == 3 and corners is None and not antialias:
        return _adaptive_average(tracer, function, x, sizes or scaled_sizes(x, factors or ()))
    if "nearest" not in mode and x.dtype == torch.uint8:
        message = "torch blends bytes in fixed point, with a rounding that depends on the processor"
        raise tracer.error("unsupported-type", message, "convert the image to float first")
    if (recompute or mode == "area") and not sizes and factors and len(factors) == x.ndim - 2:
        # Torch would work these sizes out in floats, even where integers are exact.
        return function(x, scaled_sizes(x, factors), None, mode, corners, None, antialias)
    name = OPERATORS.get((mode, antialias, x.ndim - 2))
    if sizes or recompute or not name or not any(isinstance(f, SYMBOLIC) for f in factors or ()):
        return function(x, sizes, factors, mode, corners, recompute, antialias)
    factors = [torch.sym_float(factor) for factor in factors or ()]
    spacing = [] if "nearest" in mode else [bool(corners)]
    return _dispatched(tracer, name, x, scaled_sizes(x, factors), *spacing, *factors)


@overrides(functional.adaptive_avg_pool1d)
def _adaptive_average(
    tracer: Tracing,
    function: Callable[..., Tensor],
    input: Tensor,
    output_size: Size | Sequence[Size] | None,
) -> Tensor:
    return _dispatched(tracer, "adaptive_avg_pool1d", input, _numbers(output_size, 1))


def _adaptive_maximum(
    count: int,
    tracer: Tracing,
    function: Callable[..., Tensor],
    x: Tensor,
    sizes: int | Sequence[int] | None,
    return_indices: bool,
) -> object:
    given = _numbers(sizes, count) or ()
    sizes = [old if new is None else new for old, new in zip(x.shape[-count:], given, strict=True)]
    both = _dispatched(tracer, f"adaptive_max_pool{count}d", x, sizes)
    return both if return_indices or function.__name__.endswith("indices") else both[0]


def _maximum_with_indices(
    count: int, tracer: Tracing, function: Callable[..., Tensor], *args: object, **options: object
) -> object:
    x, kernel, stride, padding, dilation, ceil, _ = _bound(function, args, options)
    lists = (_numbers(given, count) or [] for given in (kernel, stride, padding, dilation))
    return _dispatched(tracer, f"max_pool{count}d_with_indices", x, *lists, ceil)


@overrides(functional.lp_pool1d, functional.lp_pool2d, functional.lp_pool3d)
def _with_inner_overrides(
    tracer: Tracing, function: Callable[..., Tensor], *args: object, **options: object
) -> object:
    with tracer.overriding():
        return torch.overrides.redispatch_function(function, (), args, options)


for _count in (1, 2, 3):
    for _name, _override in {
        "adaptive_max_pool{}d": _adaptive_maximum,
        "adaptive_max_pool{}d_with_indices": _adaptive_maximum,
        "max_pool{}d_with_indices": _maximum_with_indices,
    }.items():
        overrides(getattr(functional, _name.format(_count)))(functools.partial(_override, _count))
