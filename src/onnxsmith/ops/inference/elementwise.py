"""Rules for operators that keep or broadcast shapes, and for arithmetic on sizes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator

from onnxsmith.ir import DataType, Dim, Node, dims
from onnxsmith.ops.inference.rules import (
    Dims,
    Unknown,
    broadcast,
    constant_of,
    dtype_rule,
    elements,
    elements_rule,
    given,
    known,
    length,
    shape,
    shape_rule,
)

_UNARY = """
    Abs Acos Acosh Asin Asinh Atan Atanh Bernoulli BitCast BitwiseNot Cast CastLike Ceil Celu Clip
    Cos Cosh CumProd CumSum DequantizeLinear Elu Erf Exp Expm1 EyeLike Floor Gelu HardSigmoid
    HardSwish Hardmax IsInf IsNaN LRN LeakyRelu Log Log1p LogCumSumExp LogSoftmax LpNormalization
    MeanVarianceNormalization Mish Neg Not PRelu QuantizeLinear RandomNormalLike RandomUniformLike
    Reciprocal RegexFullMatch Relu ReverseSequence RotaryEmbedding Round Scatter ScatterElements
    Selu Shrink Sigmoid Sign Sin Sinh Softmax Softplus Softsign Sqrt Swish Tan Tanh TensorScatter
    ThresholdedRelu Trilu
"""
_BROADCASTING = """
    Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal GeGLU Greater GreaterOrEqual Less
    LessOrEqual Max Mean Min Mod Mul Or Pow StringConcat Sub Sum SwiGLU Where Xor
"""
BROADCASTING = frozenset(_BROADCASTING.split())
SIZED_BY_INPUTS = BROADCASTING.union(_UNARY.split())


@shape_rule(_UNARY)
def _same(node: Node, version: int) -> Dims:
    return shape(node)


@shape_rule(_BROADCASTING)
def _broadcast(node: Node, version: int) -> Dims:
    result = shape(node)
    if version >= 7:  # before that, the first operand set the shape
        for position in range(1, len(node.inputs)):
            result = broadcast(result, shape(node, position))
    return result


@shape_rule("Identity")
def _identity(node: Node, version: int) -> None:
    source = given(node, 0)
    node.outputs[0].type, node.outputs[0].symbolic = source.type, elements(source)


@shape_rule("Dropout")
def _dropout(node: Node, version: int) -> list[Dims]:
    return [shape(node)] * 2


@shape_rule("DynamicQuantizeLinear")
def _dynamic_quantize(node: Node, version: int) -> list[Dims]:
    return [shape(node), (), ()]


def _named(node: Node, name: str, default: DataType | None) -> DataType | None:
    code = node.attributes.get(name)
    if not code:
        return default
    return DataType[code] if isinstance(code, str) else DataType(code)


def _dtype(node: Node, position: int) -> DataType | None:
    return given(node, position).dtype


dtype_rule("Cast BitCast")(lambda node: _named(node, "to", None))
dtype_rule("RandomNormal RandomUniform")(lambda node: _named(node, "dtype", DataType.FLOAT))
dtype_rule("Multinomial")(lambda node: _named(node, "dtype", DataType.INT32))
dtype_rule("DequantizeLinear")(lambda node: _named(node, "output_dtype", _dtype(node, 1)))
dtype_rule("Bernoulli EyeLike RandomNormalLike RandomUniformLike")(
    lambda node: _named(node, "dtype", _dtype(node, 0))
)
dtype_rule("BlackmanWindow HammingWindow HannWindow MelWeightMatrix")(
    lambda node: _named(node, "output_datatype", DataType.FLOAT)
)


@dtype_rule("QuantizeLinear")
def _quantized(node: Node) -> DataType | None:
    if node.input(2) is not None:
        return _dtype(node, 2)
    return _named(node, "output_dtype", DataType.UINT8)


@elements_rule("Cast CastLike Reshape Squeeze Unsqueeze")
def _same_elements(node: Node) -> Dims:
    return known(node, 0)


def _rows(node: Node, first: int = 0) -> Iterator[Dims]:
    """For each element of the output, those of the inputs from `first` on."""
    columns = [known(node, position) for position in range(first, len(node.inputs))]
    count = dims.product(node.outputs[0].shape or ())  # type: ignore[arg-type]
    return zip(*[column * dims.static(count) if len(column) == 1 else column for column in columns])


def _sign(dim: Dim) -> int:
    if dims.less_equal(0, dim):
        return 1
    if dims.less_equal(dim, 0):
        return -1
    raise Unknown


def _divide(a: Dim, b: Dim) -> Dim:
    """ONNX's integer division rounds toward zero."""
    if (exact := dims.divide_exactly(a, b)) is not None:
        return exact
    return _sign(a) * _sign(b) * ((a * _sign(a)) // (b * _sign(b)))


_ARITHMETIC: dict[str, Callable[..., Dim]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Neg": operator.neg,
    "Abs": lambda a: dims.maximum(a, -a),
    "Relu": lambda a: dims.maximum(a, 0),
    "Min": dims.minimum,
    "Max": dims.maximum,
}


@elements_rule(" ".join(_ARITHMETIC))
def _arithmetic(node: Node) -> list[Dim]:
    return [_ARITHMETIC[node.op_type](*row) for row in _rows(node)]


@elements_rule("Mod")
def _mod(node: Node) -> list[Dim]:
    fmod = node.attributes.get("fmod", 0)
    if not isinstance(fmod, int):
        raise Unknown
    return [a - _divide(a, b) * b if fmod else a % b for a, b in _rows(node)]


@elements_rule("Clip")
def _clip(node: Node) -> Dims:
    result = known(node, 0)
    for position, clamp in ((1, dims.maximum), (2, dims.minimum)):
        if node.input(position) is not None:
            result = tuple(clamp(x, *known(node, position)) for x in result)
    return result


_COMPARISONS: dict[str, Callable[[Dim, Dim], bool | None]] = {
    "Equal": dims.equal,
    "LessOrEqual": dims.less_equal,
    "GreaterOrEqual": lambda a, b: dims.less_equal(b, a),
    "Less": lambda a, b: dims.less_equal(a + 1, b),
    "Greater": lambda a, b: dims.less_equal(b + 1, a),
}


@elements_rule("Where")
def _where(node: Node) -> list[Dim]:
    condition, rows = given(node, 0), list(_rows(node, 1))
    answers: list[bool | None]
    if (held := constant_of(condition)) is not None:
        answers = held.numpy().reshape(-1).tolist()
    elif (test := condition.producer()) and not test.domain:
        answers = [_COMPARISONS[test.op_type](*row) for row in _rows(test)]
    else:
        raise Unknown
    answers *= len(rows) if length(node, 0) == 1 else 1
    return [_choose(answer, *row) for answer, row in zip(answers, rows)]


def _choose(answer: bool | None, a: Dim, b: Dim) -> Dim:
    if answer is not None or a == b:
        return a if answer else b
    return dims.symbol(low=min(dims.bounds(a)[0], dims.bounds(b)[0]))


@elements_rule("ReduceProd ReduceSum")
def _total(node: Node) -> list[Dim]:
    combine, start = (operator.mul, 1) if node.op_type == "ReduceProd" else (operator.add, 0)
    return [functools.reduce(combine, known(node, 0), start)]
