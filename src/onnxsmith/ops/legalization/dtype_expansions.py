"""Exact forms of operators for element types that no cast can carry through them.

Each is tried on a node that cannot run as it is, and returns None where a cast will do.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxsmith.ir import DataType, Value, dims
from onnxsmith.ops.adapters.versioned_call import Step, VersionedCall
from onnxsmith.ops.inference.rules import known_sizes
from onnxsmith.ops.opsets import Opset, op

_FLOAT32_EXACT = 2**24
_RUN_IN_FLOAT = (DataType.FLOAT, DataType.FLOAT16, DataType.BFLOAT16)


def same_operator(call: VersionedCall, *inputs: object) -> Any:
    """The call's operator and attributes, on other inputs."""
    operator = getattr(Opset("", call.version), call.name)
    return operator(*inputs, _outputs=call.outputs, **call.attributes)


def _logical(call: VersionedCall) -> Value | None:
    if call.dtype() != DataType.BOOL:
        return None
    return getattr(op, call.name.removeprefix("Bitwise"))(*call.inputs)


def _boolean_where(call: VersionedCall) -> Value | None:
    condition, first, second = call.operands()
    return (condition & first) | (~condition & second) if call.dtype(1) == DataType.BOOL else None


def _already_whole(call: VersionedCall) -> Value | None:
    return None if call.dtype().is_floating_point() else op.Identity(call.operand(0))


def _never_special(call: VersionedCall) -> Value | None:
    if call.dtype().is_floating_point():
        return None
    return op.Expand(False, op.Shape(call.operand(0)))


def _relu(call: VersionedCall) -> Value | None:
    return op.Max(call.operand(0), 0) if call.dtype().is_integer() else None


def _integer_extreme(call: VersionedCall) -> Value | None:
    """Before opset 12, Max, Min and Clip take only floats, and no float holds every int64."""
    if call.version >= 12 or call.dtype() != DataType.INT64:
        return None
    steps = ["Max", "Min"] if call.name == "Clip" else [call.name] * len(call.inputs)
    result = op.Identity(call.operand(0)) if len(call.inputs) == 1 else call.operand(0)
    for step, other in zip(steps, call.inputs[1:]):
        if other is not None:
            result = op.Where(other > result if step == "Max" else other < result, other, result)
    return result


def _non_zero(call: VersionedCall) -> Value:
    return op.NonZero(op.Cast(call.operand(0), to=DataType.BOOL))


def _max_pool(call: VersionedCall) -> Sequence[Value] | None:
    """Pool each element's rank among the distinct values, which a double holds exactly."""
    if call.dtype() != DataType.INT64:
        return None
    x = call.operand(0)
    distinct, _, ranks = op.Unique(x, _outputs=3)
    ranks = op.Reshape(op.Cast(ranks, to=DataType.DOUBLE), op.Shape(x), allowzero=1)
    pooled, *indices = (
        same_operator(call, ranks) if call.outputs > 1 else [same_operator(call, ranks)]
    )
    return [op.Gather(distinct, op.Cast(pooled, to=DataType.INT64)), *indices]


def _global_pool(call: VersionedCall) -> Value | None:
    if call.dtype() in _RUN_IN_FLOAT:
        return None
    reduce = op.ReduceMax if call.name == "GlobalMaxPool" else op.ReduceMean
    return reduce(call.operand(0), list(range(2, call.rank())))


def _sum(call: VersionedCall) -> Value | None:
    if call.dtype() in _RUN_IN_FLOAT:
        return None
    total = functools.reduce(op.Add, call.operands()[1:], op.Identity(call.operand(0)))
    return total / len(call.inputs) if call.name == "Mean" else total


def _integer_gemm(call: VersionedCall) -> Value | None:
    alpha = call.get("alpha")
    beta = call.get("beta")
    if not call.dtype().is_integer() or alpha % 1 or beta % 1:
        return None
    a = call.operand(0)
    b = call.operand(1)
    if call.get("transA"):
        a = op.Transpose(a, perm=[*range(call.rank() - 2), call.rank() - 1, call.rank() - 2])
    if call.get("transB"):
        b = op.Transpose(b, perm=[1, 0])
    result = a @ b if alpha == 1 else (a @ b) * int(alpha)
    if (bias := call.input(2)) is None:
        return result
    return result + (bias if beta == 1 else bias * int(beta))


def _integer_prelu(call: VersionedCall) -> Value | None:
    x, slope = call.operands()
    return op.Where(x < 0, x * slope, x) if call.dtype().is_integer() else None


def _in_double(formula: Callable[[Value], Value]) -> Step:
    return lambda call: formula(call.operand(0)) if call.dtype() == DataType.DOUBLE else None


def _one_hot(call: VersionedCall) -> Value:
    indices, depth = (op.Cast(x, to=DataType.INT64) for x in call.operands()[:2])
    return op.Gather(
        call.operand(2), same_operator(call, indices, depth, np.arange(2, dtype=np.int64))
    )


def _moved(call: VersionedCall) -> Value | None:
    """Move the elements' positions instead of the elements."""
    cropped = call.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    blends = call.name == "Resize" and (call.get("mode") != "nearest" or cropped)
    if call.dtype().bitwidth < 64 or blends:
        return None
    x = call.operand(0)
    positions = op.Cast(op.Range(0, op.Size(x), 1), to=DataType.INT32)
    positions = op.Reshape(positions, op.Shape(x), allowzero=1)
    return op.Gather(op.Reshape(x, [-1]), same_operator(call, positions, *call.inputs[1:]))


def _integer_conv(call: VersionedCall) -> Value | None:
    """Convolve digits so small that float32 sums their products exactly, then recombine them."""
    if not (dtype := call.dtype()).is_integer():
        return None
    x = call.operand(0)
    weights = call.operand(1)
    bias = call.input(2)
    rank = call.rank(1)
    axis = int(call.name == "ConvTranspose")  # where the weights have their output channels
    summed = known_sizes((call.shape(1)[1 - axis], *call.shape(1)[2:]))
    terms = None if summed is None else dims.product(summed)
    bits = int(math.log2(_FLOAT32_EXACT / max(terms, 1)) // 2) if isinstance(terms, int) else 1
    bits = min(max(bits, 1), dtype.bitwidth)
    shifts = range(0, dtype.bitwidth, bits)
    y = same_operator(call, _digits(x, 0, rank, shifts), _digits(weights, axis, rank, shifts))
    count, sizes = len(shifts), op.Shape(y)
    pairs = [op.Shape(x, end=1), [count], op.Slice(sizes, [1], [2]) / count, [count]]
    y = op.Reshape(y, op.Concat(*pairs, op.Slice(sizes, [2], [rank]), axis=0), allowzero=1)
    y = op.Transpose(op.Cast(y, to=DataType.INT64), perm=[0, 2, *range(4, rank + 2), 1, 3])
    worth = (np.uint64(1) << np.array(shifts, np.uint64)).view(np.int64)
    y = y @ worth @ worth
    if bias is not None:
        y = y + op.Unsqueeze(op.Cast(bias, to=DataType.INT64), list(range(1, rank - 1)))
    return op.Cast(y, to=dtype)


def _digits(x: Value, axis: int, rank: int, shifts: range) -> Value:
    """The digits of each element as floats, side by side along `axis`."""
    places = np.array(shifts, np.uint64).reshape(-1, *[1] * (rank - axis - 1))
    wide = op.Unsqueeze(op.Cast(x, to=DataType.UINT64), [axis + 1])
    digits = op.Mod(op.BitShift(wide, places, direction="RIGHT"), 1 << shifts.step)
    sizes = op.Shape(x) * [len(shifts) if position == axis else 1 for position in range(rank)]
    return op.Reshape(op.Cast(digits, to=DataType.FLOAT), sizes, allowzero=1)


DTYPE_EXPANSIONS: dict[str, Step] = {
    **dict.fromkeys(("BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"), _logical),
    **dict.fromkeys(("Ceil", "Floor", "Round"), _already_whole),
    **dict.fromkeys(("IsInf", "IsNaN"), _never_special),
    **dict.fromkeys(("Conv", "ConvTranspose"), _integer_conv),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _global_pool),
    **dict.fromkeys(("Mean", "Sum"), _sum),
    **dict.fromkeys(("DepthToSpace", "Resize", "SpaceToDepth"), _moved),
    **dict.fromkeys(("Clip", "Max", "Min"), _integer_extreme),
    "Gemm": _integer_gemm,
    "PRelu": _integer_prelu,
    "MaxPool": _max_pool,
    "NonZero": _non_zero,
    "Relu": _relu,
    "Where": _boolean_where,
    "OneHot": _one_hot,
    "Softplus": _in_double(lambda x: op.Relu(x) + op.Log1p(op.Exp(-op.Abs(x)))),
    "Tan": _in_double(lambda x: op.Sin(x) / op.Cos(x)),
    "Sinh": _in_double(lambda x: (op.Expm1(x) - op.Expm1(-x)) / 2),
    "Cosh": _in_double(lambda x: (op.Exp(x) + op.Exp(-x)) / 2),
}
