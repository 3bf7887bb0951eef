"""Operators written out in older ones, for opsets that lack them."""

from __future__ import annotations

import math

import numpy as np

from onnxsmith import ir
from onnxsmith.ir import DataType, RefAttr, Value, dims
from onnxsmith.ops.adapters.versioned_call import Inexpressible, VersionedCall, expansion
from onnxsmith.ops.opsets import op

_HALVES = (DataType.FLOAT16, DataType.BFLOAT16)


def _cast(x: Value, dtype: DataType | None) -> Value:
    return x if dtype is None or x.dtype == dtype else op.Cast(x, to=dtype)


def _widened(x: Value) -> Value:
    """Several steps in half precision would round several times."""
    return _cast(x, DataType.FLOAT if x.dtype in _HALVES else None)


def _number(call: VersionedCall, name: str, like: Value) -> Value | float:
    if isinstance(given := call.attributes.get(name), RefAttr):
        return op.CastLike(op.Constant(value_float=given), like)
    return call.get(name)


@expansion("CastLike")
def _cast_like(call: VersionedCall) -> Value:
    return op.Cast(call.operand(0), to=call.dtype(1), **call.attributes)


@expansion("BitCast")
def _bit_cast(call: VersionedCall) -> Value:
    target = DataType(call.get("to"))
    if not (call.dtype().is_integer() and target.is_integer()):
        raise Inexpressible("it reads the bits of a float")
    return op.Cast(call.operand(0), to=target)


@expansion("Gelu")
def _gelu(call: VersionedCall) -> Value:
    x = _widened(call.operand(0))
    if call.get("approximate") == "tanh":
        odd = op.Tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi))
    else:
        odd = op.Erf(x / math.sqrt(2))
    return _cast(x * 0.5 * (odd + 1), call.operand(0).dtype)


@expansion("Swish")
def _swish(call: VersionedCall) -> Value:
    x = _widened(call.operand(0))
    scaled = x if call.attributes.get("alpha", 1) == 1 else x * _number(call, "alpha", x)
    return _cast(x * op.Sigmoid(scaled), call.operand(0).dtype)


@expansion("Mish")
def _mish(call: VersionedCall) -> Value:
    x = _widened(call.operand(0))
    return _cast(x * op.Tanh(op.Softplus(x)), call.operand(0).dtype)


@expansion("HardSwish")
def _hard_swish(call: VersionedCall) -> Value:
    x = _widened(call.operand(0))
    return _cast(x * op.HardSigmoid(x, alpha=1 / 6, beta=0.5), call.operand(0).dtype)


@expansion("Log1p")
def _log1p(call: VersionedCall) -> Value:
    """The ratio of x to what survives of it in 1 + x undoes the rounding of that sum."""
    x = _widened(call.operand(0))
    total = x + 1
    kept = total - 1
    corrected = op.Log(total) * op.Where(op.Equal(kept, x), 1, x / kept)
    return _cast(op.Where(op.Abs(kept) > 0, corrected, x), call.operand(0).dtype)


@expansion("Expm1")
def _expm1(call: VersionedCall) -> Value:
    """Near 0, the ratio of x to log(exp(x)) undoes the rounding of exp(x)."""
    x = _widened(call.operand(0))
    power = op.Exp(x)
    plain = power - 1
    corrected = plain * op.Where(op.Abs(x) > 0.5, 1, x / op.Log(power))
    return _cast(op.Where(op.Abs(plain) > 0, corrected, x), call.operand(0).dtype)


@expansion("LayerNormalization RMSNormalization")
def _layer_norm(call: VersionedCall) -> list[Value]:
    x = call.operand(0)
    scale = call.operand(1)
    bias = call.input(2)
    axis, stash = call.get("axis"), DataType(call.get("stash_type"))
    axes = list(range(axis, 0 if axis < 0 else call.rank()))
    y = _cast(x, x.dtype if x.dtype == DataType.DOUBLE else stash)
    statistics = []
    if call.name == "LayerNormalization":
        statistics.append(op.ReduceMean(y, axes))
        y = y - statistics[0]
    deviation = op.Sqrt(op.ReduceMean(y * y, axes) + _number(call, "epsilon", y))
    y = y / deviation * _cast(scale, y.dtype)
    y = y if bias is None else y + _cast(bias, y.dtype)
    if call.outputs > 2:
        statistics.append(op.Reciprocal(deviation))
    result = op.CastLike(y, scale) if scale.dtype is None else _cast(y, scale.dtype)
    return [result, *(_cast(value, stash) for value in statistics[: call.outputs - 1])]


@expansion("GroupNormalization")
def _group_norm(call: VersionedCall) -> Value:
    groups = call.get("num_groups")
    dtype = call.dtype()
    trailing = list(range(1, call.rank() - 1))
    x, scale, bias = map(_widened, call.operands())
    y = op.Reshape(x, [0, groups, -1])
    if x.dtype == DataType.FLOAT:
        epsilon = call.attributes.get("epsilon")
        y = op.InstanceNormalization(y, [1.0] * groups, [0.0] * groups, epsilon=epsilon)
    else:
        y = y - op.ReduceMean(y, [2])
        y = y / op.Sqrt(op.ReduceMean(y * y, [2]) + _number(call, "epsilon", y))
    if trailing:
        scale, bias = op.Unsqueeze(scale, trailing), op.Unsqueeze(bias, trailing)
    return _cast(op.Reshape(y, op.Shape(x), allowzero=1) * scale + bias, dtype)


@expansion("Trilu")
def _trilu(call: VersionedCall) -> Value:
    x, offset = call.operand(0), call.input(1)
    rows, columns = (op.Range(0, op.Gather(op.Shape(x), axis), 1) for axis in (-2, -1))
    rows = op.Unsqueeze(rows if offset is None else rows + offset, [1])
    kept = columns >= rows if call.get("upper") else columns <= rows
    return kept & x if call.dtype() == DataType.BOOL else op.Where(kept, x, 0)


@expansion("CumProd")
def _cumulative_product(call: VersionedCall) -> Value:
    x, dtype, reverse = call.operand(0), call.dtype(), call.get("reverse")
    axis = (call.constant(1) or [0])[0] % call.rank()
    # A leading slice of ones makes the scan exclusive, and never empty.
    sizes = op.ScatterElements(op.Shape(x), [axis], [1])
    ones = op.Expand(ir.constant(1, dtype), sizes)
    item = call.shape()[:axis] + call.shape()[axis + 1 :]
    product, factor = Value("product", dtype, item), Value("factor", dtype, item)
    with call.building().subgraph([product, factor], "body") as body:
        carried = body.graph.add_output(product * factor)
        body.graph.add_output(carried)  # stacked too
    factors = op.Concat(x, ones, axis=axis) if reverse else op.Concat(ones, x, axis=axis)
    # Scan's own transposing crashes ONNX Runtime on an empty tensor.
    order = [axis, *(other for other in range(call.rank()) if other != axis)]
    _, products = op.Scan(
        op.Squeeze(ones, [axis]),
        op.Transpose(factors, perm=order) if axis else factors,
        body=body.graph,
        num_scan_inputs=1,
        scan_input_directions=[reverse],
        scan_output_directions=[reverse],
    )
    products = op.Transpose(products, perm=np.argsort(order)) if axis else products
    drops_last = bool(reverse) != bool(call.get("exclusive"))
    start, end = (0, -1) if drops_last else (1, dims.INT64_MAX)
    return op.Slice(products, [start], [end], [axis])


@expansion("BitwiseNot")
def _bitwise_not(call: VersionedCall) -> Value:
    return _cast(-1 - _cast(call.operand(0), DataType.INT64), call.dtype())


@expansion("BitwiseAnd BitwiseOr BitwiseXor")
def _bitwise(call: VersionedCall) -> Value:
    places = np.arange(call.dtype().bitwidth, dtype=np.uint64)
    a, b = (_cast(x, DataType.UINT64) for x in call.operands())
    bits = [op.BitShift(op.Unsqueeze(x, [-1]), places, direction="RIGHT") % 2 for x in (a, b)]
    both = (bits[0] * bits[1]) @ (np.uint64(1) << places)
    if call.name != "BitwiseAnd":
        both = a + b - (both if call.name == "BitwiseOr" else both + both)
    return _cast(both, call.dtype())
