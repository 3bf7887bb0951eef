"""Rounding that the runtime drops or adds around quantizing nodes."""

from __future__ import annotations

from collections.abc import Iterable

from onnxsmith.ir import DataType, Node, Value
from onnxsmith.ops import op
from onnxsmith.optimizer.workarounds.adjacency import REMOVABLE, sources
from onnxsmith.rewriter import rule
from onnxsmith.rewriter.constants import same_constant

# QDQPropagationTransformer copies quantizing pairs across these.
_CROSSED = REMOVABLE | {"Reshape", "Squeeze", "Unsqueeze", "MaxPool"}


@rule.on("QuantizeLinear")
def keep_both_roundings(node: Node) -> bool | None:
    """DoubleQDQPairsRemover makes two roundings in a row into one, on a third grid."""
    for earlier in sources(node.inputs[0], "DequantizeLinear", past=_CROSSED):
        if not _same_grid(earlier, node):
            return _copy_input(node, 0)
    return None


@rule.on("Conv", "ConvTranspose", "Gemm", "MatMul", since=10)
def keep_float_operand(node: Node) -> bool | None:
    """If one operand of a layer is quantized, the runtime rounds the other to 8 bits too.

    WeightBiasQuantization does so to a weight, and the MatMulNBits kernel to an input. PyTorch does
    not. A file that came quantized, or got a `precision`, counts on it for speed and is left alone.
    """
    data, weight = (sources(x, "DequantizeLinear", past=_CROSSED) for x in node.inputs[:2])
    if not weight and any(map(_is_from_pytorch, data)):
        return _copy_input(node, 0)
    if not data and any(map(_is_from_pytorch, weight)) and node.op_type in ("Gemm", "MatMul"):
        return _copy_input(node, 1)
    return None


@rule.on("Conv", "ConvTranspose", "Gemm", "MatMul", since=10)
def keep_products_from_saturating(node: Node) -> bool | None:
    """On x86 without VNNI, the fused kernel for signed weights adds pairs of products in 16 bits.

    The one for unsigned weights does not, but it takes only unsigned data.
    """
    data, weight = (sources(x, "DequantizeLinear", past=_CROSSED) for x in node.inputs[:2])
    signed = [each for each in weight if _is_from_pytorch(each) and _has_eight_bits(each)]
    if not data or not signed:
        return None
    (levels, scale), zero = signed[0].inputs[:2], signed[0].input(2)
    is_unsigned = all(x is not None and x.dtype == DataType.UINT8 for x in _levels(data))
    if not is_unsigned or zero is None or node.inputs[1] is not signed[0].outputs[0]:
        return _copy_input(node, 1)
    levels, zero = (
        op.Cast(op.Cast(x, to=DataType.INT32) + 128, to=DataType.UINT8) for x in (levels, zero)
    )
    node.replace_input_with(1, op.DequantizeLinear(levels, scale, zero, **signed[0].attributes))
    return True


def _levels(dequantizers: Iterable[Node]) -> list[Value | None]:
    return [node.inputs[0] for node in dequantizers]


def _has_eight_bits(dequantizer: Node) -> bool:
    """Whether its levels are signed bytes, and may be too large for two products to fit."""
    (levels,) = _levels([dequantizer])
    if levels is None or levels.dtype != DataType.INT8:
        return False
    if levels.const_value is None:
        return True
    array = levels.const_value.numpy()
    return bool(array.min(initial=0) < -64 or array.max(initial=0) > 64)


def _is_from_pytorch(node: Node) -> bool:
    return node.origin is not None and node.origin.op is not None and node.origin.rule is None


def _same_grid(first: Node, second: Node) -> bool:
    pairs = [(first.input(position), second.input(position)) for position in (1, 2)]
    return all(
        a is b or (a is not None and b is not None and same_constant(a, b)) for a, b in pairs
    )


def _copy_input(node: Node, position: int) -> bool:
    """A Sum of one tensor, since quantizing pairs cross the Reshape that fences other patterns."""
    node.replace_input_with(position, op.Sum(node.inputs[position]))
    return True


RULES = [keep_both_roundings, keep_float_operand, keep_products_from_saturating]
