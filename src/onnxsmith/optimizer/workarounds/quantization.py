"""Rounding that the runtime drops or adds around quantizing nodes."""

from __future__ import annotations

from onnxsmith.ir import Node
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


RULES = [keep_both_roundings, keep_float_operand]
