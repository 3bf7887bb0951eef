"""Scales and shifts, folded into the weights before them."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from onnxsmith import ir
from onnxsmith.ir import DataType, Node, Tensor, Value
from onnxsmith.ir.deferred import elementwise, is_shallow
from onnxsmith.ir.tensors import Array
from onnxsmith.optimizer.rules.graph_queries import (
    FLOATS,
    VIEWS,
    derived_name,
    held,
    is_private,
    is_tied,
    made_by,
    operand,
)
from onnxsmith.rewriter import Match, either, rule

_LAYERS = ("Conv", "ConvTranspose", "Gemm")
_MOST_MOVES = 4
_ALWAYS_READ = 1024  # elements of a weight
# A larger scale could push a weight out of range, and a larger shift may be there to round.
_LARGEST = {
    DataType.FLOAT16: 2**8,
    DataType.BFLOAT16: 2**6,
    DataType.FLOAT: 2**20,
    DataType.DOUBLE: 2**40,
}


@rule.on("BatchNormalization", since=7)
def fold_batch_norm(node: Node, match: Match) -> Value | None:
    """BatchNormalization after a Conv, ConvTranspose or Gemm goes into its weight and bias."""
    layer = made_by(node.inputs[0], *_LAYERS, private=True)
    statistics = [held(value) for value in node.inputs[1:]]
    vectors = [tensor for tensor in statistics if tensor is not None and len(tensor.shape) == 1]
    training = node.attributes.get("training_mode") or len(node.outputs) > 1
    if layer is None or training or len(vectors) < len(statistics):
        return None
    # A shared weight stays one tensor, so all its layers must be normalized alike.
    recipe = _recipe(layer)
    weight = operand(layer, 1)
    folded = match.state
    if twin := folded.get(recipe):
        arguments, attributes = twin
        inputs = [layer.inputs[0], *arguments]
        return match.builder.add_node("", layer.op_type, inputs, dict(attributes)).outputs[0]
    if is_tied(weight) and any(_recipe(reader) != recipe for reader in weight.consumers()):
        return None
    gain, offset, mean, variance = map(_wide, vectors)
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
        result = _absorbed(layer, scale, offset - mean * scale, match)
    if result is not None and (made := result.producer()):
        folded[recipe] = made.inputs[1:], made.attributes
    return result


@rule.on("Mul", "Div", "Add", "Sub", since=7)
def fold_affine_into_layer(node: Node, match: Match) -> Value | None:
    """A constant scale or shift per channel goes into the Conv, ConvTranspose or Gemm before it."""
    if (found := _with_constant(node)) is None:
        return None
    value, _, constant = found
    if (layer := made_by(value, *_LAYERS, private=True)) is None or not value.rank:
        return None
    aligned = (1,) * (value.rank - len(constant.shape)) + constant.shape
    if len(aligned) > value.rank or any(size != 1 for size in (aligned[0], *aligned[2:])):
        return None
    numbers = _wide(constant).reshape(-1)
    if node.op_type in ("Add", "Sub"):
        return _absorbed(layer, None, numbers if node.op_type == "Add" else -numbers, match)
    if is_tied(operand(layer, 1)):
        return None
    with np.errstate(all="ignore"):
        return _absorbed(layer, numbers if node.op_type == "Mul" else 1 / numbers, None, match)


@rule.on("Mul", "Div", since=7)
def fold_scale_into_matmul(node: Node, match: Match) -> Value | None:
    """A scalar factor goes into a MatMul's weight and bias, also past reshapes and transposes."""
    if (found := _with_constant(node)) is None or (factor := _factor(node, found.tensor)) is None:
        return None
    value = found.variable
    moves: list[Node] = []
    while len(moves) < _MOST_MOVES and (move := made_by(value, *VIEWS, "Transpose", private=True)):
        moves.append(move)
        value = operand(move, 0)
    bias = None
    if add := made_by(value, "Add", private=True):
        if (shifted := _with_constant(add)) is None:
            return None
        value, bias, _ = shifted
    product = made_by(value, "MatMul", private=True)
    if product is None or not _is_scalable(operand(product, 1), factor):
        return None
    if bias is not None and not _is_scalable(bias, factor):
        return None
    result = operand(product, 0) @ _scaled(operand(product, 1), factor)
    if bias is not None:
        result = result + _scaled(bias, factor)
    for move in reversed(moves):
        inputs = [result, *move.inputs[1:]]
        result = match.builder.add_node("", move.op_type, inputs, dict(move.attributes)).outputs[0]
    return result


@rule(lambda x, number, weight: either(x * number, x / number) @ weight, since=7)
def fold_scale_before_matmul(x: Value, number: Value, weight: Value, match: Match) -> Value | None:
    """A scalar factor on a MatMul's input goes into its weight."""
    scaling = match.nodes[1]
    if (tensor := held(number)) is None or (factor := _factor(scaling, tensor)) is None:
        return None
    if not (is_private(scaling) and _is_scalable(weight, factor)):
        return None
    return x @ _scaled(weight, factor)


def _absorbed(layer: Node, scale: Array | None, shift: Array | None, match: Match) -> Value | None:
    """The layer, with its result times `scale` plus `shift`. Both go by output channel."""
    weight = operand(layer, 1)
    bias = layer.input(2)
    weights = held(weight)
    biases = held(bias)
    if weights is None or weights.dtype not in FLOATS or (bias is not None and biases is None):
        return None
    attributes = dict(layer.attributes)
    groups = attributes.get("group", 1)
    first_axis = layer.op_type == "Conv" or attributes.get("transB", 0)
    channels = weights.shape[0] if first_axis else weights.shape[1] * groups
    given = [numbers for numbers in (scale, shift) if numbers is not None]
    if any(
        n.size not in (1, channels) or not (abs(n) <= _LARGEST[weights.dtype]).all() for n in given
    ):
        return None
    if bias is not None and bias.shape not in ((), (1,), (channels,), (1, channels)):
        return None
    total = np.zeros(channels)
    beta = attributes.pop("beta", 1)
    if biases is not None:
        total += _wide(biases).reshape(-1) * beta
    new_weight = weight
    if scale is not None:
        if not (is_shallow(weights) and _stays_in_range(weights, scale)):
            return None
        total *= scale
        factor = np.broadcast_to(scale, channels)
        if first_axis:
            factor = factor.reshape(channels, 1)
        else:  # each group of rows feeds its own channels
            rows = weights.shape[0] // groups if groups > 1 else 1
            factor = factor.reshape(groups, -1).repeat(rows, axis=0)
        new_weight = _scaled(weight, factor.reshape(*factor.shape, *[1] * (len(weights.shape) - 2)))
    new_bias = ir.tensor(total if shift is None else total + shift, weight.dtype)
    if not np.isfinite(new_bias.numpy()).all():
        return None
    inputs = [layer.inputs[0], new_weight]
    if bias is not None or shift is not None:
        name = derived_name(weight, "bias") if bias is None else derived_name(bias, "folded")
        inputs.append(ir.constant(new_bias, name=name))
    return match.builder.add_node("", layer.op_type, inputs, attributes).outputs[0]


def _recipe(layer: Node) -> Hashable:
    """All that a layer and the nodes that read it do to their input."""
    steps = layer, *layer.successors()
    return tuple((step.op_type, step.inputs[1:], repr(step.attributes)) for step in steps)


class _Operands(NamedTuple):
    variable: Value
    constant: Value
    tensor: Tensor  # what the constant holds


def _with_constant(node: Node) -> _Operands | None:
    """The operands of an arithmetic node, if one of them is a float constant."""
    a, b = operand(node, 0), operand(node, 1)
    for variable, constant in [(a, b)] if node.op_type in ("Sub", "Div") else [(a, b), (b, a)]:
        if (tensor := held(constant)) is not None and tensor.dtype in FLOATS:
            return _Operands(variable, constant, tensor)
    return None


def _factor(scaling: Node, constant: Tensor) -> Array | None:
    """The number by which a Mul or Div with this constant scales, if it is a moderate one."""
    if constant.shape != () or constant.dtype not in (DataType.FLOAT, DataType.DOUBLE):
        return None
    number = _wide(constant)
    if not 1e-6 < abs(number) < 1e6:
        return None
    return number if scaling.op_type == "Mul" else 1 / number


def _is_scalable(weight: Value, factor: Array) -> bool:
    if (tensor := held(weight)) is None or is_tied(weight):
        return False
    return is_shallow(tensor) and _stays_in_range(tensor, factor)


def _stays_in_range(weight: Tensor, scale: Array) -> bool:
    """Whether the scaled weight neither overflows nor loses its digits near zero.

    Only float16 is so narrow that large weights are worth reading for this.
    """
    if not weight.size or (weight.dtype != DataType.FLOAT16 and weight.size > _ALWAYS_READ):
        return True
    peak = max(float(abs(block.astype(np.float64)).max()) for block in weight.blocks())
    peak *= float(abs(scale).max())
    limits = ml_dtypes.finfo(weight.dtype.numpy())
    return peak == 0 or float(limits.smallest_normal) <= peak <= float(limits.max)


def _scaled(weight: Value, factor: Array) -> Value:
    weights = weight.const_value
    assert weights is not None
    factor_type = DataType.DOUBLE if weights.dtype == DataType.DOUBLE else DataType.FLOAT
    tensor = elementwise(np.multiply, [weights, ir.tensor(factor, factor_type)], weights.dtype)
    return ir.constant(tensor, name=derived_name(weight, "folded"))


def _wide(constant: Tensor) -> Array:
    return np.asarray(constant.numpy(), np.float64)


FINISHING = [
    fold_batch_norm,
    fold_affine_into_layer,
    fold_scale_into_matmul,
    fold_scale_before_matmul,
]
