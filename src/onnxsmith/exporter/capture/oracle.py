"""What a call gives, found without data.

Torch, run on stand-ins of plausible sizes, tells the types, ranks, layouts and aliases. The
operator's lowering, run on placeholders, tells the symbolic sizes. The two must agree.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from onnxsmith.diagnostics import OnnxsmithError
from onnxsmith.exporter.capture.knowledge import Hints, Knowledge
from onnxsmith.exporter.capture.record import Meta, Ref, contiguous_strides, flatten, walk
from onnxsmith.exporter.capture.scalars import Condition, Formula
from onnxsmith.exporter.lowering.complex_value import PART_TYPES, Complex
from onnxsmith.exporter.lowering.invocation import Number, invoke
from onnxsmith.exporter.lowering.registry import Request, Unsupported, aten
from onnxsmith.exporter.tensors import data_type
from onnxsmith.exporter.torch_internals import is_alias, schema_of, torch
from onnxsmith.ir import DataType, Dim, Graph, SymbolicDim, Value, dims
from onnxsmith.ir.dims import Symbol
from onnxsmith.ops import GraphBuilder
from onnxsmith.ops.inference import facts

# Up to this many elements, real kernels are quicker than meta ones, which import half of torch.
_SMALL = 1 << 16
_SIZED_BY_NUMBERS = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)


@dataclass
class Prediction:
    layout: Any  # the result, with each tensor's position among `metas` in its place
    metas: list[Meta | None]
    aliases: list[int | None]  # for each result, the tensor argument that it is a view of
    unknown: list[Symbol]  # sizes that only running can tell; each call renames them
    equalities: list[facts.Equality] = field(default_factory=list)
    requirements: list[tuple[Dim, str]] = field(default_factory=list)
    refusal: Exception | None = None


@dataclass
class _Run:
    result: Any
    aliases: list[int | None]
    hints: Hints


class Oracle:
    def __init__(
        self, knowledge: Knowledge, opset_version: int, custom: dict[Any, Callable[..., Any]]
    ) -> None:
        self._knowledge, self._opset_version, self._custom = knowledge, opset_version, custom

    def predict(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Prediction:
        """Raises torch's own error, marked as `rejected`, if it does not take the arguments."""
        given = flatten([args, kwargs])
        sizes = [d for item in given for d in (item.meta.dims if type(item) is Ref else (item,))]
        run = self._run(operator, args, kwargs, sizes)
        positions = iter(range(len(run.aliases)))
        layout = walk(lambda _: next(positions), run.result, list)
        prediction = Prediction(layout, [], run.aliases, [])
        tensors = [x if isinstance(x, torch.Tensor) else None for x in flatten(run.result)]
        known = {symbol for size in sizes for symbol in dims.symbols_of(size)}
        try:
            shapes = self._lower(operator, args, kwargs, tensors, known, prediction)
        except (Unsupported, OnnxsmithError) as refusal:
            shapes, prediction.refusal = [None] * len(tensors), refusal
        is_static = not any(isinstance(size, SymbolicDim | Formula | Condition) for size in sizes)
        renamed: dict[Any, Symbol] = {}
        fixed: bool | None = None
        for tensor, shape in zip(tensors, shapes):
            if tensor is None:
                prediction.metas.append(None)
                continue
            if shape is not None and len(shape) != tensor.ndim:
                prediction.refusal, shape = _disagreement(shape, tensor), None
            found: list[Dim] = []
            for axis, dim in enumerate(shape or [None] * tensor.ndim):
                if dim is None or not known.issuperset(dims.symbols_of(dim)):
                    if fixed is None:
                        fixed = is_static and self._sizes_ignore_data(operator, args, kwargs)
                    key = (id(tensor), axis) if dim is None else dim
                    dim = tensor.shape[axis] if fixed else renamed.setdefault(key, Symbol()).dim
                    if not fixed:
                        self._knowledge.hints.setdefault(renamed[key], max(2, tensor.shape[axis]))
                elif self._knowledge.hint(dim, run.hints) != tensor.shape[axis]:
                    prediction.refusal = prediction.refusal or _disagreement(shape, tensor)
                found.append(dim)
            strides = _symbolic_strides(tuple(found), tensor)
            prediction.metas.append(
                self._knowledge.record.meta(tensor.dtype, tuple(found), strides)
            )
        prediction.unknown = list(renamed.values())
        return prediction

    def _run(self, operator: Any, args: Any, kwargs: dict[str, Any], sizes: list[Any]) -> _Run:
        refs = [item for item in flatten([args, kwargs]) if type(item) is Ref]
        errors = []
        for hints in self._knowledge.attempts(sizes):
            counts = [self._knowledge.hint(dims.product(ref.meta.dims), hints) for ref in refs]
            numbers = [self._knowledge.hint(n, hints) for n in flatten(args) if isinstance(n, Dim)]
            # Without a tensor of the result's size among the arguments, their numbers give it.
            largest = max(*counts, math.prod(n for n in numbers if 1 < n < 2**31), 0)
            real_first = largest <= _SMALL and not schema_of(operator).random
            for fill in (1, None, 0) if real_first else (None, 1, 0):
                try:
                    return self._run_once(operator, args, kwargs, hints, fill)
                except Exception as error:
                    errors.append((hints is not self._knowledge.hints, fill is None, error))
        error = min(errors, key=lambda entry: entry[:2])[2]
        error.rejected = True  # type: ignore[attr-defined]
        raise error

    def _run_once(
        self, operator: Any, args: Any, kwargs: dict[str, Any], hints: Hints, fill: int | None
    ) -> _Run:
        """Run on the CPU with every element set to `fill`, or if that is None on the meta device."""
        device, tensors = torch.device("meta" if fill is None else "cpu"), []

        def stand_in(item: Any) -> Any:
            if type(item) is not Ref:
                return (
                    device if isinstance(item, torch.device) else self._knowledge.hint(item, hints)
                )
            meta = item.meta
            sizes, strides = (
                [self._knowledge.hint(d, hints) for d in ds] for ds in (meta.dims, meta.strides)
            )
            span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides))
            memory = torch.empty(span, dtype=meta.dtype, device=device)
            if fill is not None:
                memory.fill_(
                    fill if meta.dtype.is_floating_point or meta.dtype == torch.bool else 1 - fill
                )
            tensors.append(memory.as_strided(sizes, strides))
            return tensors[-1]

        real_args, real_kwargs = walk(stand_in, args, list), walk(stand_in, kwargs, list)
        real_kwargs.pop("generator", None)
        if any(a.name == "device" and a.keyword_only for a in schema_of(operator).arguments):
            real_kwargs |= (
                {"device": device, "pin_memory": None}
                if "pin_memory" in kwargs
                else {"device": device}
            )
        is_view = operator is aten.view.default  # strides are approximate, so view might refuse
        with (
            warnings.catch_warnings(action="ignore"),
            torch.random.fork_rng([], enabled=fill is not None and schema_of(operator).random),
        ):
            result = (aten.reshape.default if is_view else operator)(*real_args, **real_kwargs)
        aliases = [
            0
            if is_view
            else next(
                (
                    i
                    for i, x in enumerate(tensors)
                    if isinstance(y, torch.Tensor) and is_alias(x, y)
                ),
                None,
            )
            for y in flatten(result)
        ]
        return _Run(result, aliases, hints)

    def _sizes_ignore_data(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        if (
            any(tag in operator.tags for tag in _SIZED_BY_NUMBERS)
            and operator is not aten.index.Tensor
        ):
            return False
        try:
            self._run_once(operator, args, kwargs, self._knowledge.hints, None)
        except Exception:
            return False
        return True

    def _lower(
        self,
        operator: Any,
        args: Any,
        kwargs: dict[str, Any],
        tensors: list[Any],
        known: set[Symbol],
        prediction: Prediction,
    ) -> list[Any]:
        request = Request(operator, [x if x is None else data_type(x.dtype) for x in tensors])
        builder = GraphBuilder(Graph(), {"": self._opset_version}, strict=False)
        for symbol in known:
            builder.sizes.define(symbol.dim, source := Value(None, DataType.INT64, ()))
            source.symbolic = (symbol.dim,)
        with builder, facts.listening() as prediction.equalities:
            results = invoke(request, *walk(_placeholder, (args, kwargs)), self._custom)
        prediction.requirements = request.requirements
        return [
            (x.real if isinstance(x, Complex) else x).shape
            if isinstance(x, Value | Complex)
            else None
            for x in results
        ]


def _placeholder(item: Any) -> Any:
    if isinstance(item, Formula | Condition):
        return Number(
            Value(None, DataType.DOUBLE if isinstance(item, Formula) else DataType.BOOL, ())
        )
    if type(item) is not Ref:
        return item
    dtype = data_type(item.meta.dtype)
    if dtype in PART_TYPES:
        return Complex(*(Value(None, PART_TYPES[dtype], item.meta.dims) for _ in range(2)))
    return Value(None, dtype, item.meta.dims)


def _disagreement(shape: Any, tensor: torch.Tensor) -> Unsupported:
    return Unsupported(f"its lowering gives sizes {list(shape)}, and torch {list(tensor.shape)}")


def _symbolic_strides(sizes: tuple[Dim, ...], tensor: torch.Tensor) -> tuple[Dim, ...]:
    """Strides in the tensor's order of axes: exact if it is static or dense, else with like gaps."""
    if all(isinstance(size, int) for size in sizes):
        return tuple(tensor.stride())
    if tensor.is_contiguous():
        return contiguous_strides(sizes)
    strides: list[Dim] = [0] * len(sizes)
    dense: Dim = 1
    span = 1
    for axis in sorted(range(len(sizes)), key=lambda axis: (tensor.stride(axis), -axis)):
        stride, size = tensor.stride(axis), tensor.shape[axis]
        if size == 1:
            strides[axis], dense = dense, dense * sizes[axis]
        elif stride:
            strides[axis] = dense * -(-stride // span)
            dense, span = strides[axis] * sizes[axis], stride * max(size, 1)
    return tuple(strides)
