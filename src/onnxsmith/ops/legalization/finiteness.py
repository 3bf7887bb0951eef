"""Which values can hold an infinity or NaN. Overflow is left aside, as a matter of rounding."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from enum import IntEnum

import numpy as np

from onnxsmith.ir import Node, Tensor, Value
from onnxsmith.ops.inference.rules import constant_of
from onnxsmith.ops.legalization.uses import MOVERS, is_float, names, number_in


class Range(IntEnum):
    """What a value may hold. Each range lies inside the one before."""

    ANYTHING = 0
    FINITE = 1
    NOT_NEGATIVE = 2
    POSITIVE = 3


# Their inputs after the first are weights, which are too large to read for this.
_LAYERS = names("""
    BatchNormalization Conv ConvTranspose DequantizeLinear Gemm InstanceNormalization
    LayerNormalization MatMul RMSNormalization
""")
_SIGN_KEEPING = (MOVERS - {"Pad", "Resize", "Trilu"}) | names("Cast MaxPool Min Mul ReduceMax")
_SUMS = names("AveragePool GlobalAveragePool ReduceMean ReduceSum")
_NEVER_NEGATIVE = names("Abs Exp ReduceL2 ReduceSumSquare Relu Sigmoid Softmax Softplus")
_PARTIAL = names("Acos Acosh Asin Atanh BitCast ConstantOfShape Mod ReduceLogSum")
_HUGE = 1e38  # masks use the lowest float too, and two of those add up to -inf


class Ranges:
    """The ranges of the `wanted` values, given the `finite` inputs."""

    def __init__(
        self, nodes: Sequence[Node], wanted: Collection[Value | None], finite: Collection[Value]
    ) -> None:
        self._known: dict[Value | None, Range] = dict.fromkeys(finite, Range.FINITE)
        needed = set(wanted)
        makers = []
        for node in reversed(nodes):
            if not needed.isdisjoint(node.outputs):
                makers.append(node)
                needed.update(filter(is_float, node.inputs))
        for node in reversed(makers):
            if node.op_type != "Constant":
                self._known.update(dict.fromkeys(node.outputs, self._of_results(node)))

    def of(self, value: Value | None) -> Range:
        if not is_float(value):
            return Range.FINITE
        if value not in self._known:
            held = constant_of(value)
            self._known[value] = Range.ANYTHING if held is None else _range_of(held)
        return self._known[value]

    def _of_results(self, node: Node) -> Range:
        name = node.op_type
        inputs = [x for x in node.inputs if x is not None and is_float(x)]
        if name in _LAYERS:
            inputs = [x for x in inputs if x is node.inputs[0] or x.const_value is None]
        if name == "Clip" and len(inputs) > 1 and (low := number_in(node.inputs[1])) is not None:
            high = number_in(node.inputs[2]) if len(node.inputs) > 2 else low
            bound = _range_of_number(min(low, high or 0))
            return (
                Range.ANYTHING if self.of(inputs[0]) == Range.ANYTHING else max(bound, Range.FINITE)
            )
        ranges = [self.of(x) for x in inputs]
        least = min(ranges, default=Range.FINITE)
        if least == Range.ANYTHING or name in _PARTIAL or node.subgraphs:
            return Range.ANYTHING
        if name in ("Div", "Log", "Reciprocal"):
            is_safe = ranges[-1] == Range.POSITIVE or (name == "Div" and number_in(inputs[-1]))
            return (Range.FINITE if name == "Log" else least) if is_safe else Range.ANYTHING
        if name == "Sqrt":
            return least if least >= Range.NOT_NEGATIVE else Range.ANYTHING
        if name == "Pow":
            return _range_of_power(self.of(node.inputs[0]), number_in(node.inputs[1]))
        if name in _NEVER_NEGATIVE or (name == "Mul" and inputs[0] is inputs[1]):
            return Range.NOT_NEGATIVE
        if name == "Max" or (name == "Add" and least >= Range.NOT_NEGATIVE):
            return max(ranges)
        return least if name in _SIGN_KEEPING or name in _SUMS else Range.FINITE


def _range_of_power(base: Range, exponent: float | None) -> Range:
    if base == Range.POSITIVE or exponent is None or exponent < 0:
        return base if base == Range.POSITIVE else Range.ANYTHING
    if exponent % 2 == 0 or base == Range.NOT_NEGATIVE:
        return Range.NOT_NEGATIVE
    return Range.FINITE if exponent.is_integer() else Range.ANYTHING


def _range_of_number(least: float) -> Range:
    if least >= 0:
        return Range.POSITIVE if least > 0 else Range.NOT_NEGATIVE
    return Range.FINITE if least > -_HUGE else Range.ANYTHING


def _range_of(tensor: Tensor) -> Range:
    found = Range.POSITIVE
    for block in tensor.blocks() if tensor.size else ():
        if not np.isfinite(block).all():
            return Range.ANYTHING
        found = min(found, _range_of_number(float(block.min())))
    return found
