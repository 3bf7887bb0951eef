"""Which operators and element types ONNX Runtime's CPU provider has kernels for."""

from __future__ import annotations

import json
from functools import cache
from importlib.resources import files
from typing import TypeAlias

from onnxsmith.ir import DataType
from onnxsmith.ops.schemas import TENSOR_TYPES, OpSignature, Parameter, signature

NEWEST_RUNNABLE = 28  # the newest opset that the oldest supported runtime loads
RUNTIME_DOMAIN = "com.microsoft"  # of ONNX Runtime's own operators
Kernel: TypeAlias = dict[str, frozenset[DataType]]  # the types for each type variable


_F32 = {DataType.FLOAT}
_INTS = {DataType.INT32, DataType.INT64}
# What every supported runtime has from opset 13 on. It spares most exports the full table.
SURE_KERNELS: dict[str, set[DataType]] = {
    name: dtypes
    for names, dtypes in (
        (
            """Concat ConstantOfShape Equal Expand Flatten Gather GatherElements GatherND Identity
            Pad Reshape ScatterElements ScatterND Shape Size Slice Split Squeeze Tile Transpose
            Trilu Unsqueeze""",
            {*_F32, *_INTS, DataType.BOOL},
        ),
        (
            """Abs Add ArgMax Clip CumSum Div Einsum Greater GreaterOrEqual Less LessOrEqual MatMul
            Max Min Mod Mul Neg Pow Range ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Sign
            Sub TopK Where""",
            {*_F32, *_INTS},
        ),
        (
            """AveragePool BatchNormalization Ceil Conv ConvTranspose Cos Erf Exp Floor Gelu Gemm
            GlobalAveragePool HardSigmoid HardSwish InstanceNormalization IsInf IsNaN
            LayerNormalization LeakyRelu Log LogSoftmax MaxPool RMSNormalization Reciprocal ReduceL2
            Relu Resize Sigmoid Sin Softmax Softplus Sqrt Tanh""",
            _F32,
        ),
    )
    for name in names.split()
} | {name: set() for name in ("And", "Not", "Or", "Xor")}


def runs_everywhere(known: OpSignature, slots: list[tuple[Parameter, DataType]]) -> bool:
    """Whether these types, which the schema allows, are sure to have a kernel."""
    sure = SURE_KERNELS.get(known.name)
    if sure is None or (known.since_version < 13 and signature("", known.name, 13) is not known):
        return False
    return all(dtype in sure or len(formal.dtypes) == 1 for formal, dtype in slots)


@cache
def kernels(name: str, since_version: int) -> list[Kernel]:
    """The kernels for the standard operator's schema that dates from `since_version`."""
    return [
        {
            variable: frozenset(TENSOR_TYPES[x] for x in types if x in TENSOR_TYPES)
            for variable, types in constraints.items()
        }
        for first, last, constraints in _kernel_table().get(name, ())
        if _serves(first, last, since_version)
    ]


def _serves(first: int, last: int, since_version: int) -> bool:
    # A kernel without an end was written before any later schema, and does not serve it.
    return first == since_version or first < since_version <= last < 2**31 - 1


@cache
def _kernel_table() -> dict[str, list[tuple[int, int, dict[str, list[str]]]]]:
    """That of the oldest supported runtime, from scripts/make_kernel_table.py.

    The installed one is not asked: a build for GPUs crashes on that, unless TensorRT is there too.
    """
    return json.loads(files(__package__).joinpath("cpu_kernels.json").read_text("utf-8"))


def runnable_opset(name: str, version: int) -> int | None:
    """The newest opset up to `version` in which the operator has a kernel."""
    version = min(version, NEWEST_RUNNABLE)
    while (known := signature("", name, version)) is not None:
        if kernels(name, known.since_version):
            return version
        version = known.since_version - 1
    return None


def opset_advice(name: str, version: int) -> str | None:
    older = runnable_opset(name, version)
    return f"use opset {older} or older" if older not in (None, version) else None
