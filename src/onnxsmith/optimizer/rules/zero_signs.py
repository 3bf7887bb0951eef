"""Where the sign of a zero can be told."""

from __future__ import annotations

import math

from onnxsmith.ir import DataType, Value
from onnxsmith.optimizer.rules.graph_queries import UNARY, VIEWS
from onnxsmith.rewriter import Match, is_scalar

# What these give does not depend on the sign of a zero, or does so only as the runtime pleases.
_BLIND_TO_ZERO_SIGN = frozenset(
    """
    Abs Cos Exp Log Sigmoid Softplus Softmax LogSoftmax IsNaN IsInf
    Equal Less LessOrEqual Greater GreaterOrEqual ArgMax ArgMin Shape
    MatMul Gemm Conv ConvTranspose ReduceSum ReduceMean GlobalAveragePool
    LayerNormalization BatchNormalization InstanceNormalization Attention
""".split()  # noqa: SIM905
)
# In these, it can change nothing but the sign of a zero in the result.
_PASSING_ON_ZERO_SIGN = (UNARY | VIEWS) - {"Reciprocal"} | frozenset(
    """
    Add Sub Mul Max Min Clip Where Identity MaxPool Pad
    Transpose Slice Split Concat Gather Expand Tile RMSNormalization
""".split()  # noqa: SIM905
)
_SEARCHED_VALUES = 100


def clears_zero_sign(op_type: str, operand: object) -> bool:
    """Whether adding or subtracting `operand` changes nothing, except that -0.0 becomes 0.0."""
    if not isinstance(operand, float) or operand != 0:
        return False
    return (math.copysign(1, operand) > 0) == (op_type == "Add")


def zero_sign_matters(start: Value, match: Match) -> bool:
    """Whether a -0.0 here could change a number further on, as in 1 / x."""
    values = [start]
    for value in values:
        if value.use_count() + len(values) > _SEARCHED_VALUES or value.dtype == DataType.STRING:
            return True
        if any(graph is not match.model.graph for graph in value._output_of):
            return True
        for reader, position in value.uses():
            kind = "" if reader.domain else reader.op_type
            dividend = kind == "Div" and position == 0
            base = kind == "Pow" and is_scalar(reader.inputs[1], lambda power: power > 0)
            if kind in _BLIND_TO_ZERO_SIGN:
                continue
            if not (dividend or base or kind in _PASSING_ON_ZERO_SIGN):
                return True
            values += [output for output in reader.outputs if output not in values]
    return False
