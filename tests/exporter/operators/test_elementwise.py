"""Elementwise operators and activations, on the values where they most easily go wrong."""

import math
import operator
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from export_kit import check_export, op_types

SIZES = [0.0, 1e-30, 1e-6, 0.1, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 8.0, 30.0, 100.0, 1e30, math.inf]
FLOATS = [*SIZES, *(-size for size in SIZES), math.nan]
INTEGERS = [0, 1, -1, 2, -2, 3, -7, 12, 39, 63, 64, 2**31 + 5, 2**62 + 1, -(2**62) - 3]
TOLERANCES = {torch.float32: 1e-5, torch.float64: 1e-12, torch.float16: 2e-3, torch.bfloat16: 2e-2}

UNARY = [
    "abs",
    "acos",
    "acosh",
    "angle",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "ceil",
    "cos",
    "cosh",
    "deg2rad",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "frac",
    "frexp",
    "isfinite",
    "isinf",
    "isnan",
    "isneginf",
    "isposinf",
    "log",
    "log10",
    "log1p",
    "log2",
    "logical_not",
    "logit",
    "nan_to_num",
    "neg",
    "rad2deg",
    "reciprocal",
    "round",
    "rsqrt",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "tan",
    "tanh",
    "trunc",
]
BINARY = [
    "add",
    "atan2",
    "copysign",
    "div",
    "eq",
    "floor_divide",
    "fmax",
    "fmin",
    "fmod",
    "ge",
    "gt",
    "heaviside",
    "hypot",
    "isclose",
    "le",
    "logaddexp",
    "logaddexp2",
    "logical_and",
    "logical_xor",
    "lt",
    "maximum",
    "minimum",
    "mul",
    "ne",
    "nextafter",
    "pow",
    "remainder",
    "sub",
    "xlogy",
]
ACTIVATIONS = [
    *(F.celu, F.elu, F.hardshrink, F.hardsigmoid, F.hardswish, F.hardtanh, F.leaky_relu, F.relu),
    *(F.logsigmoid, F.mish, F.relu6, F.rrelu, F.selu, F.silu, F.softplus, F.softshrink, F.sigmoid),
    partial(F.celu, alpha=-2.0),
    partial(F.softplus, beta=-3, threshold=0.2),
    partial(F.threshold, threshold=0.5, value=-9),
    lambda x: F.gelu(x.clamp(-100, 100)),
    lambda x: F.gelu(x.clamp(-100, 100), approximate="tanh"),
    lambda x: F.prelu(x, x.new_full([1], 0.25)),
]


def pairs(values, dtype):
    x = torch.tensor(values, dtype=torch.float64 if dtype.is_floating_point else None).to(dtype)
    return x[:, None].clone(), x


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_unary_operators(dtype):
    check_export(
        lambda x: [getattr(torch, name)(x) for name in UNARY],
        pairs(FLOATS, dtype)[1:],
        rtol=TOLERANCES[dtype],
        atol=0,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", BINARY)
def test_binary_operators(name, dtype):
    rtol, atol = (0, 0) if name == "nextafter" else (TOLERANCES[dtype], torch.finfo(dtype).tiny)
    atol = torch.finfo(dtype).eps if name == "logaddexp2" else atol  # it cancels to 0 at (-1, -1)
    # Torch's vectorized remainders turn to NaN where the quotient overflows.
    values = [x for x in FLOATS if not (abs(x) == 1e30 and name in ("fmod", "remainder"))]
    check_export(
        lambda a, b: getattr(torch, name)(a, b), pairs(values, dtype), rtol=rtol, atol=atol
    )


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_activations(dtype):
    check_export(
        lambda x: [function(x) for function in ACTIVATIONS],
        pairs(FLOATS, dtype)[1:],
        rtol=TOLERANCES[dtype],
        atol=TOLERANCES[dtype] / 10,
    )


@pytest.mark.parametrize(
    "function",
    [
        torch.atan2,
        torch.copysign,
        torch.floor_divide,
        torch.nextafter,
        partial(torch.div, rounding_mode="trunc"),
        lambda a, b: torch.trunc(a * b),
        lambda a, b: torch.nan_to_num(a * b),
    ],
)
def test_zeros_keep_their_sign(function):
    operands = pairs([0.0, -0.0, 0.25, -0.25, 3.0, -3.0], torch.float32)
    check_export(lambda a, b: 1 / function(a, b), operands)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8])
def test_integers_are_exact_and_wrap_round(dtype):
    def forward(a, b):
        divisor = torch.where(b == 0, 5, b)
        return [
            *(f(a, b) for f in (operator.and_, operator.or_, operator.xor, torch.gcd, torch.pow)),
            *(f(a, b) for f in (operator.lshift, operator.rshift, torch.maximum, torch.mul)),
            *(f(a, divisor) for f in (operator.floordiv, operator.mod, torch.fmod)),
            torch.div(a, divisor, rounding_mode="trunc"),
            *(a**39, a**0, 3**b, ~a, -a, a.abs(), a.sign(), a + 300, a == -1, a.clamp(1, 9)),
            torch.lcm(a % 11, b % 7),
            torch.sub(a, b, alpha=3),
        ]

    check_export(forward, pairs(INTEGERS, dtype))


def test_booleans():
    functions = [torch.add, torch.mul, torch.maximum, torch.minimum, torch.lt, torch.ge, torch.div]
    check_export(
        lambda a, b: [*(f(a, b) for f in functions), torch.where(a, b, ~b), a & True, a * 2.5],
        pairs([True, False], torch.bool),
    )


def test_numbers_keep_their_precision_beside_half_tensors():
    x = torch.tensor([1e-3, 0.25, 6e4], dtype=torch.float16)
    check_export(
        lambda x: (x * 1e-8, x / 1e5, x * 1e5, x / x.float().sum() ** 2), (x,), rtol=2e-3, atol=0
    )


def test_clamping_keeps_infinities_and_nan():
    def forward(a, b):
        return a.clamp(min=0), a.clamp(max=0), a.clamp(2, 1), a.clamp(b, -b), a.clamp(math.nan, 1)

    check_export(forward, pairs(FLOATS, torch.float32))


def test_logarithms_are_whole_at_powers_of_their_base():
    x = torch.cat([2.0 ** torch.arange(-30, 31), 10.0 ** torch.arange(10)])
    check_export(lambda x: (x.log2().floor(), x.log2().ceil(), x.log10().floor()), (x,))


def test_log_of_sigmoid_far_from_zero():
    check_export(lambda x: x.sigmoid().log(), (torch.tensor([-80.0, -20.0, -12.0, 0.0, 9.0]),))


def test_sizes_as_operands():
    def forward(x):
        n = x.shape[0]
        return x / n, x * n**-0.5, x > n, x.clamp(max=n), x**n, n - x, torch.where(x > 0, x, n)

    runs = [(torch.randn(n) * 3,) for n in (4, 1, 7)]
    check_export(forward, *runs, dynamic_shapes=({0: "n"},))


@pytest.mark.parametrize(
    ("function", "nodes"),
    [
        (lambda x: x + 1, ["Add"]),
        (lambda x: x * 0.125, ["Mul"]),
        (lambda x: x.mean(-1, keepdim=True), ["ReduceMean"]),
        (lambda x: x.softmax(-1), ["Softmax"]),
        (F.gelu, ["Gelu"]),
        (F.relu6, ["Clip"]),
        (F.softplus, ["Softplus"]),
    ],
)
def test_common_operators_take_one_node(function, nodes):
    assert op_types(check_export(lambda x: function(x), (torch.randn(2, 3),))) == nodes
