"""What a call gives, found without data.

Torch, run on stand-ins of plausible sizes, tells the types, ranks, layouts and aliases. The
operator's lowering, run on placeholders, tells the symbolic sizes. The two must agree.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from onnxsmith.diagnostics import BuildError, OnnxsmithError
from onnxsmith.exporter.capture.shape_env import ShapeEnv
from onnxsmith.exporter.capture.stand_ins import run_on_stand_ins, sizes_ignore_data, sizes_in
from onnxsmith.exporter.nesting import flatten, walk
from onnxsmith.exporter.operators.complex_value import PART_TYPES, Complex
from onnxsmith.exporter.operators.invocation import Number, invoke
from onnxsmith.exporter.operators.registry import (
    LoweringFunction,
    OperatorKey,
    Request,
    Unsupported,
)
from onnxsmith.exporter.tensors import data_type
from onnxsmith.exporter.torch_internals import OpOverload, Tensor, torch
from onnxsmith.exporter.trace.entries import Meta, Ref
from onnxsmith.exporter.trace.record import contiguous_strides
from onnxsmith.ir import DataType, Dim, Graph, SymbolicDim, Value, dims
from onnxsmith.ir.dims import Symbol
from onnxsmith.ops import GraphBuilder
from onnxsmith.ops.inference import facts
from onnxsmith.ops.kernels import NEWEST_RUNNABLE
from onnxsmith.sizes.scalars import Condition, Formula


@dataclass
class Prediction:
    layout: object  # the result, with each tensor's position among `metas` in its place
    metas: list[Meta | None]
    aliases: list[int | None]  # for each result, the tensor argument that it is a view of
    unknown: list[Symbol]  # sizes that only running can tell; each call renames them
    equalities: list[facts.Equality] = field(default_factory=list)
    requirements: list[tuple[Dim, str]] = field(default_factory=list)
    refusal: Exception | None = None


class ShapePredictor:
    def __init__(
        self,
        shape_env: ShapeEnv,
        opset_version: int,
        custom: Mapping[OperatorKey, LoweringFunction],
    ) -> None:
        self._shape_env, self._opset_version, self._custom = shape_env, opset_version, custom

    def predict(
        self, operator: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Prediction:
        shape_env, sizes = self._shape_env, sizes_in([args, kwargs])
        run = run_on_stand_ins(shape_env, operator, args, kwargs)
        positions = itertools.count()
        prediction = Prediction(
            walk(lambda _: next(positions), run.result, list), [], run.aliases, []
        )
        tensors = [x if isinstance(x, torch.Tensor) else None for x in flatten(run.result)]
        known = {symbol for size in sizes for symbol in dims.symbols_of(size)}
        lower = partial(self._lower, operator, args, kwargs, tensors, known)
        try:
            shapes = lower(prediction, self._opset_version)
        except (Unsupported, OnnxsmithError) as refusal:
            shapes = [None] * len(tensors)
            prediction.refusal = self._last_obstacle(refusal, partial(lower, replace(prediction)))
        is_static = not any(isinstance(size, SymbolicDim | Formula | Condition) for size in sizes)
        is_fixed = cache(lambda: is_static and sizes_ignore_data(shape_env, operator, args, kwargs))
        # Guessed sizes may not fit each other, which torch overlooks in an empty tensor.
        guessed = any(map(shape_env.from_data, sizes))
        unknown: dict[Hashable, Symbol] = {}

        def size_of(tensor: torch.Tensor, axis: int, dim: Dim | None) -> Dim:
            seen = tensor.shape[axis]
            if dim is not None and known.issuperset(dims.symbols_of(dim)):
                if shape_env.hint(dim, run.hints) != seen and (tensor.numel() or not guessed):
                    prediction.refusal = Unsupported(
                        f"its lowering gives the size {dim}, and torch {seen}"
                    )
                return dim
            if is_fixed():
                return seen
            symbol = unknown.setdefault((id(tensor), axis) if dim is None else dim, Symbol())
            shape_env.hints.setdefault(symbol, max(2, seen))
            return symbol.dim

        for tensor, shape in zip(tensors, shapes):
            if tensor is None:
                prediction.metas.append(None)
                continue
            if shape is not None and len(shape) != tensor.ndim:
                prediction.refusal = Unsupported(
                    f"its lowering gives rank {len(shape)}, and torch {tensor.ndim}"
                )
            told = shape if shape and len(shape) == tensor.ndim else [None] * tensor.ndim
            found = tuple(size_of(tensor, axis, dim) for axis, dim in enumerate(told))
            prediction.metas.append(
                shape_env.record.meta(tensor.dtype, found, _symbolic_strides(found, tensor))
            )
        prediction.unknown = list(unknown.values())
        return prediction

    def _last_obstacle(self, refusal: Exception, lower: Callable[[int], object]) -> Exception:
        """A lowering stops at the first node that the opset lacks. A later one may need more."""
        own = self._opset_version
        for version in range(own + 1, NEWEST_RUNNABLE + 1) if needs_opset(refusal) else ():
            try:
                lower(version)
                break
            except OnnxsmithError as later:
                found = later.diagnostics[0]
                message = found.message.replace(f"has opset {version}", f"has opset {own}")
                refusal = BuildError(later.code, message, fix=found.fix, node=later.node)
            except Unsupported as later:
                return later
        return refusal

    def _lower(
        self,
        operator: OpOverload,
        args: tuple[object, ...],
        kwargs: dict[str, Any],
        tensors: list[Tensor | None],
        known: set[Symbol],
        prediction: Prediction,
        opset_version: int,
    ) -> list[Sequence[Dim | None] | None]:
        request = Request(operator, [x if x is None else data_type(x.dtype) for x in tensors])
        builder = GraphBuilder(Graph(), {"": opset_version}, strict=False)
        for symbol in known:
            builder.sizes.define(symbol.dim, source := Value(None, DataType.INT64, ()))
            source.symbolic = (symbol.dim,)
        with builder, facts.listening() as prediction.equalities:
            args, kwargs = walk(_placeholder, (args, kwargs))
            results = invoke(request, args, kwargs, self._custom)
        prediction.requirements = request.requirements
        return [
            (x.real if isinstance(x, Complex) else x).shape
            if isinstance(x, Value | Complex)
            else None
            for x in results
        ]


def needs_opset(refusal: Exception | None) -> bool:
    return isinstance(refusal, OnnxsmithError) and refusal.code == "opset-too-low"


def _placeholder(item: object) -> object:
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


def _symbolic_strides(sizes: tuple[Dim, ...], tensor: torch.Tensor) -> tuple[Dim, ...]:
    """Strides in the tensor's order of axes: exact if static or dense, else with like gaps."""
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
