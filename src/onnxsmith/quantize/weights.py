"""Integer weights in layers that take floats. A weight with several readers is stored once."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxsmith import ir
from onnxsmith.ir import DataType, Shape, Value
from onnxsmith.ops import op
from onnxsmith.optimizer.rules.graph_queries import derived_name
from onnxsmith.optimizer.runtime_fusions.common import runtime, typed
from onnxsmith.quantize.blocks import Quantized
from onnxsmith.targets import IntegerWeights, Target

_INTEGER_ARITHMETIC = 4  # MatMulNBits then rounds its input to 8 bits, which is what makes it fast


class Stored:
    """The constants that stand for one weight, and what each kind of reader does with them.

    They are a matrix of integers if `is_matrix`, and else rows of bytes.
    """

    def __init__(
        self, weight: Value, quantized: Quantized, target: Target, is_matrix: bool
    ) -> None:
        self.quantized, self.is_matrix = quantized, is_matrix
        self.is_standard = target.integer_weights is IntegerWeights.DEQUANTIZE_LINEAR
        self._gathers_blocks = target.gathers_blocks and not self.is_standard
        tensors = quantized.by_columns() if is_matrix else quantized.by_rows()
        names = f"int{quantized.bits}", "scales"
        self.codes, self.scales = (
            ir.constant(tensor, name=derived_name(weight, name))
            for tensor, name in zip(tensors, names)
        )

    def rows_at(self, indices: Value) -> Value:
        if not self._gathers_blocks or indices.shape is None:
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
        return self._joined(blocks, [0] * len(indices.shape))

    def kernel(self, shape: Shape) -> Value:
        return op.Reshape(self._restored(self.codes, self.scales), list(shape))

    def times(self, x: Value, like: Value) -> Value:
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
        return typed(result, like)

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
