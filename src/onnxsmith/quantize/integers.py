"""Storing weights as 4-bit or 8-bit integers. A weight with several readers is stored once."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxsmith import ir
from onnxsmith.ir import DataType, Graph, LazyTensor, Model, Node, Origin, Value
from onnxsmith.ir.tensors import Array
from onnxsmith.ops import GraphBuilder, op
from onnxsmith.ops.conversion import replace_node
from onnxsmith.optimizer.constants import used_constants
from onnxsmith.optimizer.rules.graph_queries import derived_name, held
from onnxsmith.optimizer.runtime_fusions.common import runtime, typed
from onnxsmith.quantize.balancing import balance
from onnxsmith.quantize.blocks import BLOCKS, Quantized, columns_of
from onnxsmith.targets import IntegerWeights, Target

_SMALLEST = 1024
_HEAD_ASPECT, _OUTLYING_GAIN, _STEPS_TO_NORM = 8, 8, 6
_MOST_MOVED = 16  # a larger gain would leave the weights beside its own too few of the 8 bits
_INTEGER_ARITHMETIC = 4  # MatMulNBits then rounds its input to 8 bits, which is what makes it fast


class _Use(NamedTuple):
    """A node that reads a weight, perhaps through casts and transposes, as the value `view`."""

    node: Node
    kind: str  # "product", "lookup" or "kernel"
    view: Any
    by_columns: bool  # whether each result is made from a column of the weight, and not a row


class _Plan(NamedTuple):
    weight: Value
    uses: list[_Use]
    matrix: Quantized
    divisors: Array | None  # of its columns, which each reader must make up for


def to_integers(model: Model, bits: int, target: Target) -> int:
    """Returns the number of weights that changed."""
    plans = list(_plans(model, bits, target))
    form = target.integer_weights
    if bits == 4:
        balance({plan.uses[0].node: plan.matrix for plan in plans if _may_balance(plan)})
    for plan in plans:
        # No standard operator looks up a row of 4-bit integers, and ONNX Runtime fails to load a
        # DequantizeLinear of a weight in a subgraph. Such weights are kept as bytes.
        is_matrix = form is IntegerWeights.DEQUANTIZE_LINEAR and all(
            use.kind == "product" and use.node.graph is model.graph for use in plan.uses
        )
        stored = _Stored(plan, form, is_matrix)
        for use in plan.uses:
            with GraphBuilder(Graph(), model.opset_imports, origin=_origin(use.node)) as builder:
                result = getattr(stored, use.kind)(use)
            replace_node(use.node, builder.graph, [result])
    return len(plans)


def _plans(model: Model, bits: int, target: Target) -> Iterator[_Plan]:
    for weight in used_constants(model.graph):
        tensor = held(weight)
        if tensor is None or len(tensor.shape) < 2 or tensor.size < _SMALLEST:
            continue
        uses = _uses(weight) if tensor.dtype.is_floating_point() else []
        if len({(use.by_columns, use.view.dtype) for use in uses}) != 1:
            continue
        rows = _rows(tensor, uses[0].by_columns)
        if rows.shape[1] < BLOCKS[4] or uses[0].view.dtype not in target.activation_types:
            continue
        # Only products run faster with fewer bits, so the others keep more.
        products = [use for use in uses if use.kind == "product"]
        found = (_outlying_gains(use, rows) for use in products)
        divisors = next((1 / gains for gains in found if gains is not None), None)
        keeps_more = not products or divisors is not None
        matrix = Quantized(rows, 8 if keeps_more else bits, uses[0].view.dtype)
        if divisors is not None:
            matrix.divide_columns(divisors)
        yield _Plan(weight, uses, matrix, divisors)


def _may_balance(plan: _Plan) -> bool:
    """An output head may not: its largest columns are those that meet the largest inputs."""
    use, *others = plan.uses
    is_plain = use.kind == "product" and not use.node.attributes.get("transA")
    return is_plain and not others and not _is_head(use.node, plan.matrix.rows)


def _is_head(product: Node, rows: ir.Tensor) -> bool:
    """It is wide, and no other product follows it, as one does the wide half of a gated layer."""
    if rows.shape[0] < _HEAD_ASPECT * rows.shape[1]:
        return False
    later, seen = [product], {product}
    for node in later:
        for reader in (x for result in node.outputs for x in result.consumers() if x not in seen):
            if reader.op_type in ("MatMul", "Gemm"):
                return False
            seen.add(reader)
            later.append(reader)
    return True


def _origin(node: Node) -> Origin:
    return (node.origin or Origin())._replace(rule="precision")


def _uses(weight: Value) -> list[_Use]:
    """All readers of a weight, or none if one of them needs it as it is."""
    uses, views = [], [(weight, False)]
    while views:
        view, flipped = views.pop()
        if view.is_graph_output() or view.dtype is None or not view.dtype.is_floating_point():
            return []
        for node, position in view.uses():
            name, get = "" if node.domain else node.op_type, node.attributes.get
            if name == "Cast" or (name == "Transpose" and get("perm", [1, 0]) == [1, 0]):
                views.append((node.outputs[0], flipped ^ (name == "Transpose")))
            elif (name, position) in (("Conv", 1), ("ConvTranspose", 1)) and not flipped:
                uses.append(_Use(node, "kernel", view, False))
            elif view.rank != 2:
                return []
            elif (name, position) == ("Gather", 0) and get("axis", 0) == 0:
                uses.append(_Use(node, "lookup", view, flipped))
            elif name in ("MatMul", "Gemm") and position == 1:
                uses.append(_Use(node, "product", view, flipped == bool(get("transB"))))
            else:
                return []
    return uses


def _outlying_gains(use: _Use, rows: ir.Tensor) -> Array | None:
    """For an output head after a norm with a few huge gains, as GPT-2's is: how huge each is.

    Left in the input, they would multiply the rounding errors of their columns, and set the step
    to which the runtime rounds the inputs beside them. Either swamps the logits.
    """
    node, width = use.node if _is_head(use.node, rows) else None, rows.shape[1]
    for _ in range(_STEPS_TO_NORM):
        source = node.input(0) if node else None
        if source is None or (node := source.producer()) is None:
            break
        vectors = [x for x in map(held, node.inputs) if x and x.shape == (width,)]
        if vectors and node.op_type != "Add":
            gains = np.abs(vectors[0].numpy().astype(np.float32))
            usual = np.median(gains)
            is_outlying = 0 < _OUTLYING_GAIN * usual < gains.max() < np.inf
            return np.clip(gains / usual, 1, _MOST_MOVED) if is_outlying else None
    return None


def _rows(weight: ir.Tensor, by_columns: bool) -> ir.Tensor:
    if by_columns:
        return columns_of(weight)
    if len(weight.shape) == 2:
        return weight
    shape = weight.shape[0], math.prod(weight.shape[1:])
    return LazyTensor(lambda array: array.reshape(shape), [weight], weight.dtype, shape)


class _Stored:
    """The constants that stand for one weight, and what each kind of reader does with them."""

    def __init__(self, plan: _Plan, form: IntegerWeights, is_matrix: bool) -> None:
        weight, _, quantized, self.divisors = plan
        self.quantized, self.is_matrix = quantized, is_matrix
        self.is_standard = form is IntegerWeights.DEQUANTIZE_LINEAR
        tensors = quantized.by_columns() if self.is_matrix else quantized.by_rows()
        names = f"int{quantized.bits}", "scales"
        self.codes, self.scales = (
            ir.constant(tensor, name=derived_name(weight, name))
            for tensor, name in zip(tensors, names)
        )

    def product(self, use: _Use) -> Value:
        x, bias, get = use.node.inputs[0], use.node.input(2), use.node.attributes.get
        assert x is not None
        result = self._times(self._undo_divisors(op.Transpose(x) if get("transA") else x), use)
        result = result if get("alpha", 1) == 1 else result * get("alpha")
        if bias is None or not get("beta", 1):
            return result
        return result + (bias if get("beta", 1) == 1 else bias * get("beta"))

    def lookup(self, use: _Use) -> Value:
        return self._undo_divisors(self._rows_at(use.node.inputs[1]))

    def _undo_divisors(self, x: Value) -> Value:
        dtype = self.quantized.dtype.numpy()
        return x if self.divisors is None else x * self.divisors.astype(dtype)

    def _rows_at(self, indices: Any) -> Value:
        if self.is_standard or indices.shape is None:
            return self._restored(op.Gather(self.codes, indices), op.Gather(self.scales, indices))
        # The runtime's operator gives zeros for an index that is out of range. Gather refuses it.
        checked = op.Gather(op.Range(0, self.quantized.shape[0], 1), indices)
        blocks = runtime.GatherBlockQuantized(
            self.codes,
            checked,
            op.Unsqueeze(self.scales, [-1]),
            bits=self.quantized.bits,
            block_size=self.quantized.block,
            quantize_axis=2,
        )
        typed(blocks, self.scales, (*indices.shape, self.quantized.count, self.quantized.block))
        return self._joined(blocks, [0] * indices.rank)

    def kernel(self, use: _Use) -> Value:
        x, _, *rest = use.node.inputs
        weight = op.Reshape(self._restored(self.codes, self.scales), list(use.view.shape))
        return getattr(op, use.node.op_type)(x, weight, *rest, **use.node.attributes)

    def _times(self, x: Value, use: _Use) -> Value:
        block = self.quantized.block
        if self.is_matrix:
            return x @ op.DequantizeLinear(self.codes, self.scales, axis=0, block_size=block)
        if self.is_standard:
            return x @ op.Transpose(self._restored(self.codes, self.scales), perm=[1, 0])
        rows, columns = self.quantized.shape
        result = runtime.MatMulNBits(
            x,
            self.codes,
            self.scales,
            K=columns,
            N=rows,
            bits=self.quantized.bits,
            block_size=block,
            accuracy_level=_INTEGER_ARITHMETIC,
        )
        return typed(result, use.node.outputs[0])

    def _restored(self, codes: Value, scales: Value) -> Value:
        """Rows as floats. Where they are all constant, a runtime does this once, as it loads."""
        dtype = self.quantized.dtype
        if self.quantized.bits == 8:
            blocks = (op.Cast(codes, to=dtype) - 128) * op.Unsqueeze(scales, [-1])
        else:
            pairs = np.array(
                [(byte % 16 - 8, byte // 16 - 8) for byte in range(256)], dtype.numpy()
            )
            levels = op.Gather(pairs, op.Cast(codes, to=DataType.INT32))
            blocks = levels * op.Unsqueeze(scales, [-2, -1])
        leading = [op.Shape(scales, end=-1)] if scales.rank is None else [0] * (scales.rank - 1)
        return self._joined(blocks, leading)

    def _joined(self, blocks: Value, leading: Sequence[Value | int]) -> Value:
        columns = self.quantized.shape[1]
        padded = columns + -columns % self.quantized.block
        rows = op.Reshape(blocks, [*leading, padded])
        return rows if padded == columns else op.Slice(rows, [0], [columns], [-1])
