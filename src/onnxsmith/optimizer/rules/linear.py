"""Nodes beside a Conv, Gemm or MatMul that it can do itself."""

from __future__ import annotations

from typing import Any

from onnxsmith.ir import DataType, Node, Value
from onnxsmith.ops import op
from onnxsmith.optimizer.rules.graph_queries import fits_in, is_private, made_by, operand, uniform
from onnxsmith.optimizer.rules.transposes import permutation
from onnxsmith.rewriter import Match, either, get_dim, int_list, rule, same_dim, same_shape

_GEMM_TYPES = (DataType.FLOAT, DataType.DOUBLE, DataType.FLOAT16)


@rule(
    lambda x, pads, fill, weight, bias, **options: op.Conv(
        op.Pad(x, pads, fill), weight, bias, **options
    ),
    exclusive=True,
)
def fold_pad_into_conv(
    x: Value,
    pads: Value,
    fill: Value | None,
    weight: Value,
    bias: Value | None,
    options: dict[str, Any],
) -> Value | None:
    """Zero padding of the spatial axes becomes the Conv's own."""
    amounts = int_list(pads)
    if not amounts or min(amounts) < 0 or (fill is not None and uniform(fill) != 0):
        return None
    before, after = amounts[: len(amounts) // 2], amounts[len(amounts) // 2 :]
    if any(before[:2] + after[:2]) or options.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    spatial = before[2:] + after[2:]
    total = [a + b for a, b in zip(spatial, options.get("pads") or [0] * len(spatial))]
    options = options | {"pads": total, "auto_pad": None}
    return op.Conv(x, weight, bias, **options)


@rule.on("Conv", "ConvTranspose", "Gemm", since=11)
def remove_zero_bias(node: Node) -> bool | None:
    """A bias of zeros is left out."""
    if uniform(node.input(2)) != 0:
        return None
    node.set_inputs(node.inputs[:2])
    return True


@rule.on("Reshape", since=7)
def unwrap_gemm(node: Node) -> Value | None:
    """Reshape, Gemm and a Reshape back become MatMul and Add."""
    gemm = made_by(node.inputs[0], "Gemm", private=True)
    if gemm is None or (flat := made_by(gemm.inputs[0], "Reshape", "Flatten")) is None:
        return None
    x = operand(flat, 0)
    weight = operand(gemm, 1)
    bias = gemm.input(2)
    get = gemm.attributes.get
    if (get("alpha", 1), get("beta", 1), get("transA", 0), get("transB", 0)) != (1, 1, 0, 0):
        return None
    if not x.shape or not same_dim(x.shape[-1], get_dim(weight, 0)):
        return None
    if not same_shape((*x.shape[:-1], get_dim(weight, 1)), node.outputs[0]):
        return None
    if bias is None:
        return x @ weight
    return x @ weight + bias if bias.rank in (0, 1) else None


@rule(lambda a, b, bias, **options: either(a @ b, op.Gemm(a, b, **options)) + bias, since=7)
def fuse_gemm(
    a: Value, b: Value, bias: Value, options: dict[str, Any] | None, match: Match
) -> Value | None:
    """A product of two matrices and an Add become a Gemm."""
    product = match.nodes[1]
    if not (_suits_gemm(a, b) and is_private(product)):
        return None
    if not fits_in(bias.shape, product.outputs[0].shape):
        return None
    kept = {name: value for name, value in (options or {}).items() if name != "beta"}
    return op.Gemm(a, b, bias, **kept)


@rule.on("Gemm", "MatMul", since=7)
def fold_transpose_into_gemm(node: Node, match: Match) -> Value | None:
    """A transposed matrix becomes the Gemm's transA or transB."""
    for position, flag in enumerate(("transA", "transB")):
        transpose = made_by(node.inputs[position], "Transpose")
        if transpose is None or permutation(transpose) != [1, 0]:
            continue
        if not _suits_gemm(operand(node, 0), operand(node, 1)):
            continue
        if node.input(2) is not None or match.opset_version >= 11:  # C was required before
            inputs = list(node.inputs)
            inputs[position] = transpose.inputs[0]
            return op.Gemm(*inputs, **{**node.attributes, flag: not node.attributes.get(flag)})
    return None


def _suits_gemm(a: Value, b: Value) -> bool:
    # Runtimes have their own kernels for a MatMul between quantizing nodes.
    quantized = made_by(a, "DequantizeLinear") or made_by(b, "DequantizeLinear")
    return a.rank == b.rank == 2 and a.dtype in _GEMM_TYPES and not quantized


RULES = [fold_pad_into_conv, remove_zero_bias, unwrap_gemm]
FINISHING = [fuse_gemm, fold_transpose_into_gemm]
