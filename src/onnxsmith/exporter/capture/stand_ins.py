"""Running one call in torch on stand-ins, to learn its results' types, layouts and aliases."""

from __future__ import annotations

import math
import warnings
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

from onnxsmith.exporter.capture.python.randomness import TorchDraws
from onnxsmith.exporter.capture.shape_env import Hints, ShapeEnv
from onnxsmith.exporter.capture.trial_sizes import larger_sizes, trial_sizes
from onnxsmith.exporter.nesting import flatten, walk
from onnxsmith.exporter.operators.registry import aten
from onnxsmith.exporter.torch_internals import (
    OpOverload,
    Tensor,
    is_alias,
    meta_kernels_loaded,
    schema_of,
    torch,
)
from onnxsmith.exporter.trace.entries import OpCall, Ref, draws
from onnxsmith.ir import SymbolicDim, dims
from onnxsmith.sizes.scalars import Varying

# Up to these counts of elements, real kernels are quicker than meta ones, or than loading those.
_SMALL, _MODERATE = 1 << 16, 1 << 22
_LARGEST_REAL = 1 << 28
_SIZED_BY_DATA = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)
_META = None  # in place of a number to fill the stand-ins with


@dataclass
class StandInRun:
    result: object
    aliases: list[int | None]  # for each result, the tensor argument that it is a view of
    hints: Hints


class Rejection(Exception):
    """Torch raised `error` at each of the sizes that were tried."""

    def __init__(self, error: Exception, *, is_conclusive: bool, by_size: bool) -> None:
        super().__init__(error)
        self.error = error
        self.is_conclusive = is_conclusive  # not if sizes that depend on data were guessed
        self.by_size = by_size  # the call has dynamic sizes, and may work at others


def sizes_in(args: object) -> list[Any]:
    """The numbers among arguments, and the sizes of their tensors."""
    return [n for item in flatten(args) for n in (item.meta.dims if type(item) is Ref else (item,))]


def run_on_stand_ins(
    shape_env: ShapeEnv, operator: OpOverload, args: tuple[object, ...], kwargs: dict[str, Any]
) -> StandInRun:
    """Raises `Rejection` if torch accepts no plausible sizes."""
    sizes, errors = sizes_in([args, kwargs]), []
    metas = [x.meta for x in flatten([args, kwargs]) if type(x) is Ref]
    has_halves = any(meta.dtype.itemsize == 2 for meta in metas)  # whose CPU kernels can be slow
    limit = _SMALL if has_halves or meta_kernels_loaded() else _MODERATE
    numbers = [x for x in flatten(args) if type(x) in (int, SymbolicDim)]
    for hints in trial_sizes(shape_env, sizes, [meta.dims for meta in metas]):
        # Where no argument is as large as the result, the numbers among them give its size.
        made = math.prod(n for x in numbers if 1 < (n := shape_env.size_hint(x, hints)) < 2**31)
        counts = [shape_env.size_hint(dims.product(meta.dims), hints) for meta in metas] or [made]
        *_, second, largest = sorted([0, *counts])
        # One large weight beside small tensors is only looked up in, or read once.
        is_cheap = largest <= limit or (limit == _MODERATE and 0 < second * largest <= 1 << 34)
        fills: tuple[int | None, ...] = (_META, 1, 0) if largest < _LARGEST_REAL else (_META,)
        if is_cheap and made <= limit and not draws(operator, args, kwargs):
            fills = (1, _META, 0)
        for fill in fills:
            try:
                run = _run(shape_env, operator, args, kwargs, hints, fill)
            except Exception as error:
                errors.append((hints is not shape_env.hints, fill is _META, error))
            else:
                return replace(
                    run, aliases=_general_aliases(shape_env, operator, args, kwargs, run)
                )
    raise Rejection(
        min(errors, key=lambda entry: entry[:2])[2],
        is_conclusive=not any(map(shape_env.from_data, sizes)),
        by_size=any(isinstance(size, SymbolicDim) for size in sizes),
    )


def _general_aliases(
    shape_env: ShapeEnv,
    operator: OpOverload,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    run: StandInRun,
) -> list[int | None]:
    """The aliases away from sizes 0 and 1, where torch may just return its argument."""
    if operator.is_view or all(alias is None for alias in run.aliases):
        return run.aliases
    tensors = [item for item in flatten([args, kwargs]) if type(item) is Ref]
    dynamic = [size for size in sizes_in(tensors) if isinstance(size, SymbolicDim)]
    if hints := larger_sizes(shape_env, dynamic, run.hints):
        for fill in (1, _META, 0):
            with suppress(Exception):
                return _run(shape_env, operator, args, kwargs, hints, fill).aliases
    return run.aliases


def accepts(shape_env: ShapeEnv, call: OpCall, hints: Hints) -> bool:
    """Whether torch runs the call at these sizes."""
    try:
        _run(shape_env, call.operator, call.args, call.kwargs, hints, 1)
    except Exception:
        return False
    return True


def sizes_ignore_data(
    shape_env: ShapeEnv, operator: OpOverload, args: tuple[object, ...], kwargs: dict[str, Any]
) -> bool:
    # Indexing has the tag only for masks, which the meta device refuses.
    if operator is not aten.index.Tensor and any(tag in operator.tags for tag in _SIZED_BY_DATA):
        return False
    try:
        _run(shape_env, operator, args, kwargs, shape_env.hints, _META)
    except Exception:
        return False
    return True


def _run(
    shape_env: ShapeEnv,
    operator: OpOverload,
    args: object,
    kwargs: dict[str, object],
    hints: Hints,
    fill: int | None,
) -> StandInRun:
    device, tensors = torch.device("meta" if fill is _META else "cpu"), []

    def stand_in(item: object) -> object:
        if isinstance(item, Varying):
            return shape_env.hint(item, hints)
        if type(item) is not Ref:
            return device if isinstance(item, torch.device) else item
        meta = item.meta
        sizes, strides = walk(stand_in, (meta.dims, meta.strides))
        span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides))
        memory = torch.empty(span, dtype=meta.dtype, device=device)
        is_float = meta.dtype.is_floating_point
        # 1 is the safer float, and 0 the safer index. Untouched pages of a weight take no memory.
        if fill is not _META and not (is_float and span > _MODERATE):
            memory.fill_(fill if is_float or meta.dtype == torch.bool else 1 - fill)
        tensors.append(memory.as_strided(sizes, strides))
        return tensors[-1]

    schema = schema_of(operator)
    args, kwargs = walk(stand_in, (args, kwargs), list)
    kwargs = {
        name: value for name, value in kwargs.items() if name not in ("generator", "pin_memory")
    }
    if any(formal.name == "device" and formal.keyword_only for formal in schema.arguments):
        kwargs["device"] = device
    is_drawing = fill is not _META and draws(operator, args, kwargs)
    keeping_seed = TorchDraws() if is_drawing else nullcontext()
    with warnings.catch_warnings(action="ignore"), keeping_seed:
        if operator is aten.view.default:  # our strides are approximate, so view might refuse
            return StandInRun(aten.reshape.default(*args), [0], hints)
        result = operator(*args, **kwargs)

    def source(output: object) -> int | None:
        shared = (
            i for i, x in enumerate(tensors) if isinstance(output, Tensor) and is_alias(x, output)
        )
        return next(shared, None)

    return StandInRun(result, [source(output) for output in flatten(result)], hints)
