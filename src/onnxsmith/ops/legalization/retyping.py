"""Choosing the element types in which an operator can run."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from onnxsmith.ir import DataType
from onnxsmith.ops.adapters.function_bodies import body_is_outdated, has_body
from onnxsmith.ops.kernels import NEWEST_RUNNABLE, Kernel, kernels, runs_everywhere
from onnxsmith.ops.legalization.uses import names
from onnxsmith.ops.schemas import OpSignature

TYPE_ATTRIBUTES = frozenset({"dtype", "output_datatype", "output_dtype"})


def _types(text: str) -> tuple[DataType, ...]:
    return tuple(DataType[name] for name in text.upper().split())


# The types that hold every value of each type, best first.
_WIDER = {
    DataType[name.upper()]: _types(wider)
    for group, wider in {
        "bool": "int32 int64 float double uint8 int8",  # TensorRT takes no bytes inside a graph
        "uint2 uint4": "uint8 int8 int16 int32 int64 float double",
        "int2 int4": "int8 int16 int32 int64 float double",
        "int8": "int16 int32 int64 float double",
        "uint8": "int16 uint16 int32 uint32 int64 float double",
        "int16": "int32 int64 float double",
        "uint16": "int32 uint32 int64 float double",
        "int32": "int64 double",
        "uint32": "int64 uint64 double",
        "float": "double",
    }.items()
    for name in group.split()
} | {x: _types("float double") for x in DataType if x.is_floating_point() and x.bitwidth < 32}
_NARROWER = {dtype: _types("double float") for dtype in _types("int32 uint32 int64 uint64 double")}
_LOSS = 100
# These give the same bits whether 64-bit integers are signed or not.
_SIGN_BLIND = names("""
    CumProd CumSum Einsum Equal EyeLike Gemm MatMul Neg NonZero OneHot Pad Trilu Where
""")
# Here an integer's width is part of the operator's meaning.
_FIXED_WIDTH = names("""
    BitCast BitShift ConvInteger DequantizeLinear MatMulInteger Pack QLinearConv QLinearMatMul
    QuantizeLinear Unpack
""")
# A cast cannot go around these: their types reach into subgraphs or sequences, or are their point.
_UNTOUCHABLE = names("""
    BitCast Cast CastLike Constant If Loop Optional OptionalGetElement OptionalHasElement Scan
    SequenceConstruct SequenceEmpty SequenceInsert SequenceMap SplitToSequence
""")
_NARROW_INTEGERS = _types("int8 uint8 int16 uint16")
_HALVES = _types("float16 bfloat16")
# Kernels that are registered, but that refuse these types when they run.
_REFUSED = {"GRU": _types("double"), "LSTM": _types("double")}
_REFUSED_BY_SCATTER: dict[object, tuple[DataType, ...]] = {
    **dict.fromkeys(("add", "mul"), _HALVES),
    **dict.fromkeys(("max", "min"), (*_HALVES, DataType.BOOL)),
}


class Retyping(NamedTuple):
    inputs: tuple[DataType | None, ...] = ()
    output: DataType | None = None  # where an attribute sets it
    exact: bool = False
    possible: bool = False
    expand: bool = False  # its parts, if it has any, may do better
    lost: tuple[DataType, ...] = ()  # the types that are replaced by narrower ones


def allows(known: OpSignature, dtypes: Sequence[DataType | None]) -> bool:
    return all(x is None or x in known.input(position).dtypes for position, x in enumerate(dtypes))


@cache
def retyping(
    known: OpSignature,
    version: int,
    inputs: tuple[DataType | None, ...],
    output: DataType | None,
    reduction: object,
) -> Retyping | None:
    """The types to run a node in, or None if it runs as it is."""
    if known.name in _UNTOUCHABLE:
        return None if allows(known, inputs) else Retyping()
    slots = [(known.input(position), dtype) for position, dtype in enumerate(inputs) if dtype]
    chosen = known.name == "ConstantOfShape" or bool(TYPE_ATTRIBUTES & known.attributes.keys())
    if chosen and output and "Linear" not in known.name:
        slots.append((known.outputs[0], output))
    else:
        chosen = False
    refused = _REFUSED.get(known.name, ())
    refused += _REFUSED_BY_SCATTER.get(reduction, ())
    legal = all(dtype in formal.dtypes and dtype not in refused for formal, dtype in slots)
    if legal and runs_everywhere(known, slots):
        return None
    if body_is_outdated(known, version):
        return Retyping(expand=True)
    options = []
    for kernel in _kernels(known):
        picks = [
            _pick(
                known.name,
                dtype,
                (kernel.get(x.type_variable or "", x.dtypes) & x.dtypes) - {*refused},
            )
            for x, dtype in slots
        ]
        if all(picks):
            options.append((sum(pick[0][0] for pick in picks), [pick[0][1] for pick in picks]))
    if not options:
        return Retyping()
    cost, types = min(options)
    changes = {(old, new) for (_, old), new in zip(slots, types) if old != new}
    # The runtime itself casts around a float32 kernel for float16.
    if not changes or (legal and not chosen and changes == {(DataType.FLOAT16, DataType.FLOAT)}):
        return None
    rest = iter(types)
    new_inputs = tuple(dtype and next(rest) for dtype in inputs)
    exact = cost < _LOSS
    lost = {
        old
        for old, new in changes
        if new in _NARROWER.get(old, ()) and new not in _WIDER.get(old, ())
    }
    return Retyping(
        new_inputs,
        next(rest, None),
        exact,
        possible=True,
        expand=not exact,
        lost=tuple(sorted(lost)),
    )


def _kernels(known: OpSignature) -> list[Kernel]:
    if known.since_version > NEWEST_RUNNABLE:
        return [{}]  # only the schema can judge
    if (found := kernels(known.name, known.since_version)) or not has_body(known):
        return found
    # The runtime expands the operator, and the parts of a float operator run in float32.
    # A boolean stays one: as a mask it means something else than a number does.
    kept = frozenset({DataType.FLOAT, DataType.BOOL})
    return [{x.type_variable or "": kept for x in known.inputs if DataType.FLOAT in x.dtypes}]


def _pick(name: str, dtype: DataType, allowed: frozenset[DataType]) -> list[tuple[int, DataType]]:
    """The allowed stand-ins for a type, each with its cost, best first."""
    exact, lossy = [dtype, *_WIDER.get(dtype, ())], _NARROWER.get(dtype, ())
    if name in _FIXED_WIDTH and dtype.is_integer():
        exact, lossy = [dtype], ()
    elif name in ("ReduceSum", "ReduceProd") and dtype in _NARROW_INTEGERS:
        exact = [DataType.INT64]  # the int32 kernels saturate where a narrow type would wrap
    elif name in _SIGN_BLIND and dtype in (DataType.INT64, DataType.UINT64):
        exact += _types("int64 uint64")
    ranked = [*enumerate(exact), *enumerate(lossy, _LOSS)]
    return [(cost, candidate) for cost, candidate in ranked if candidate in allowed]
