"""Calling a lowering: its arguments, type promotion, and the types of its results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from onnxsmith.diagnostics import recorded
from onnxsmith.exporter.nesting import flatten
from onnxsmith.exporter.operators import registry
from onnxsmith.exporter.operators.complex_value import PART_TYPES, Complex
from onnxsmith.exporter.operators.registry import (
    Lowering,
    LoweringFunction,
    OperatorKey,
    Request,
    Result,
    Results,
    Scalar,
    Unsupported,
)
from onnxsmith.exporter.operators.support.dtypes import cast, dtype_of
from onnxsmith.exporter.operators.support.shapes import rank
from onnxsmith.exporter.tensors import TORCH_TYPES, data_type
from onnxsmith.exporter.torch_internals import Argument, OpOverload, schema_of, torch
from onnxsmith.ir import DataType, SymbolicDim, Value
from onnxsmith.ops import op

# Arguments that say where and how a tensor is stored or drawn. No lowering gets them.
PLACEMENT = {"layout", "device", "pin_memory", "memory_format", "non_blocking", "generator"}
_DOUBLES = {DataType.DOUBLE, DataType.COMPLEX128}


_DEFAULT_DTYPES = {4: torch.int64, 6: torch.float32}  # schemas give these by their enum number
Translations: TypeAlias = Mapping[OperatorKey, LoweringFunction]  # the user's own lowerings


@dataclass(frozen=True)
class Number:
    """A Python float or bool that the graph computes. It promotes as a number, not as a tensor."""

    value: Value


@recorded
def invoke(
    request: Request, args: Sequence[object], kwargs: Mapping[str, object], custom: Translations
) -> list[Result]:
    """Build the nodes for one call, under the active builder."""
    token = registry.request.set(request)
    try:
        if custom and (translation := registry.find(custom, request.operator)):
            kept = {name: value for name, value in kwargs.items() if name not in PLACEMENT}
            results = translation(*map(_packed, args), **{k: _packed(v) for k, v in kept.items()})
        else:
            results = _invoke_own(request, args, kwargs)
    finally:
        registry.request.reset(token)
    leaves = flatten(results)
    if len(leaves) != len(request.dtypes):
        raise Unsupported(f"its lowering gives {len(leaves)} results, not {len(request.dtypes)}")
    return [_result(leaf, dtype) for leaf, dtype in zip(leaves, request.dtypes)]


def has_lowering(operator: OpOverload, custom: Translations) -> bool:
    tables: list[Mapping[OperatorKey, object]] = [
        custom,
        registry.LOWERINGS,
        registry.COMPLEX_LOWERINGS,
    ]
    return any(registry.find(table, operator) for table in tables)


def _invoke_own(request: Request, args: Sequence[object], kwargs: Mapping[str, object]) -> Results:
    items = flatten([args, *kwargs.values()])
    is_complex = any(dtype in PART_TYPES for dtype in request.dtypes) or any(
        isinstance(item, Complex | complex) for item in items
    )
    tensors = [
        x.real if isinstance(x, Complex) else x for x in items if isinstance(x, Value | Complex)
    ]
    request.in_double = not _DOUBLES.isdisjoint([*request.dtypes, *(x.dtype for x in tensors)])
    table = registry.COMPLEX_LOWERINGS if is_complex else registry.LOWERINGS
    if (lowering := registry.find(table, request.operator)) is None:
        if is_complex:
            raise Unsupported("it has no lowering for complex tensors")
        raise Unsupported("it has no lowering")
    formals = schema_of(request.operator).arguments
    given = [*args, *(kwargs.get(formal.name, formal.default) for formal in formals[len(args) :])]
    if lowering.promote:
        given = _promoted(lowering, formals, given, request.dtypes[0])
    pairs = [(f, _plain(value, f)) for f, value in zip(formals, given) if f.name not in PLACEMENT]
    return lowering.function(
        *(value for formal, value in pairs if not formal.keyword_only),
        **{formal.name: value for formal, value in pairs if formal.keyword_only},
    )


def _promoted(
    lowering: Lowering, formals: Sequence[Argument], given: list[object], dtype: DataType | None
) -> list[object]:
    takes_part = [
        ("Tensor" in formal.type or "number" in formal.type) and formal.name not in lowering.keep
        for formal in formals
    ]
    if lowering.promote == "common":
        dtype = _common_type(flatten([value for value, part in zip(given, takes_part) if part]))

    def promote(value: Any, is_tensor: bool) -> object:
        if isinstance(value, list | tuple):
            return [promote(item, is_tensor) for item in value]
        if value is None or not (is_tensor or isinstance(value, Number)):
            return value
        return _converted(value.value if isinstance(value, Number) else value, dtype)

    return [
        promote(value, "Tensor" in formal.type) if part else value
        for value, formal, part in zip(given, formals, takes_part)
    ]


def _common_type(operands: Sequence[Scalar | complex | Complex | Number | None]) -> DataType:
    """Torch's promotion: tensors with axes outrank scalar tensors, which outrank numbers."""
    stand_ins = [_stand_in(operand) for operand in operands if operand is not None]
    stand_ins.sort(key=lambda item: -getattr(item, "ndim", -1))
    common = stand_ins[0]
    for other in stand_ins[1:]:
        axes = max(getattr(common, "ndim", 0), getattr(other, "ndim", 0))
        common = torch.empty([0] * axes, dtype=torch.result_type(common, other), device="cpu")
    assert isinstance(common, torch.Tensor)
    return data_type(common.dtype)


def _stand_in(operand: Scalar | complex | Complex | Number) -> torch.Tensor | complex:
    """An empty tensor or a plain number that torch promotes as it would `operand`."""
    if isinstance(operand, Number):
        return True if operand.value.dtype == DataType.BOOL else 0.0
    if isinstance(operand, Complex):
        dtype = TORCH_TYPES[dtype_of(operand.real)].to_complex()
        return torch.empty([0] * rank(operand.real), dtype=dtype, device="cpu")
    if isinstance(operand, Value):
        return torch.empty([0] * rank(operand), dtype=TORCH_TYPES[dtype_of(operand)], device="cpu")
    return 0 if isinstance(operand, SymbolicDim) else operand


def _converted(value: Scalar | complex | Complex, dtype: DataType | None) -> Value | Complex:
    if dtype not in PART_TYPES:
        return value if isinstance(value, Complex) else cast(value, dtype)
    part = PART_TYPES[dtype]
    if isinstance(value, Complex | complex):
        return Complex(cast(value.real, part), cast(value.imag, part))
    real = cast(value, part)
    return Complex(real, op.Expand(cast(0, part), op.Shape(real)))


def _plain(value: object, formal: Argument | None = None) -> object:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, torch.dtype):
        return data_type(value)
    if formal is not None and formal.name == "dtype" and type(value) is int:
        return data_type(_DEFAULT_DTYPES[value])
    return value.value if isinstance(value, Number) else value


def _packed(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_packed(item) for item in value]
    return value.pack() if isinstance(value, Complex) else _plain(value)


def _result(result: Result, dtype: DataType | None) -> Result:
    if result is None or dtype is None:
        return None
    if isinstance(result, Unsupported):
        return result
    if dtype in PART_TYPES and isinstance(result, Value):
        result = Complex.unpack(result)
    if isinstance(result, Value) and result.dtype is None:
        result.dtype = dtype  # an operator without a schema
    return _converted(result, dtype)
