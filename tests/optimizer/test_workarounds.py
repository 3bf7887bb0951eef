"""Graphs that a default session of ONNX Runtime miscompiles, against one without its rewrites."""

import numpy as np
import onnx
import pytest
import torch
from graph_kit import build, floats, op_types

import onnxsmith
from onnxsmith import ir, ops
from onnxsmith.diagnostics import OnnxsmithError
from onnxsmith.ir import DataType
from onnxsmith.ops import op
from onnxsmith.optimizer.workarounds import avoid_miscompiles

VECTOR, MATRIX, CUBE = floats(3), floats(3, 3), floats(3, 3, 3)
INTEGERS = np.array([2, 3, 1])


def constant(data, dtype=np.float32):
    return ir.constant(np.array(data, dtype))


def swapped(x):
    return op.Transpose(x, perm=[1, 0])


def length(x):
    return op.Gather(op.Shape(x), 0)


def rounded(x, scale, zero=128, dtype=np.uint8):
    grid = constant(scale), constant(zero, dtype)
    return op.DequantizeLinear(op.QuantizeLinear(x, *grid), *grid)


def mean(x, keepdims=1):
    return op.ReduceMean(x, [-1], keepdims=keepdims)


def normalized(centered, power=2.0, keepdims=1, epsilon=1e-5, scale=VECTOR):
    return centered / op.Sqrt(mean(centered**power, keepdims) + epsilon) * scale + scale


def inverted(x):
    centered = x - mean(x)
    return op.Sqrt(mean(centered**2.0) + 1e-5) / centered * VECTOR + VECTOR


def from_integers(n):
    x = op.Cast(n, to=DataType.FLOAT)
    return normalized(x - mean(x))


def after_sum(x, scale, axis):
    made = op.LayerNormalization(x + op.Sin(x), scale, scale, axis=axis)
    return made[0] if isinstance(made, tuple | list) else made


def padded_kernel(x):
    return op.Conv(x, op.Pad(x, [0, 0, 1, 0, 0, 1]), pads=[1, 1])


HAZARDS = {
    "integer reciprocal": (lambda n: 1 - n * op.Div(1, n), INTEGERS),
    "reciprocal behind no-ops": (
        lambda n: n * op.Cast(op.Identity(op.Div(op.Abs(constant(-1, int)), n)) + 0, to=7),
        INTEGERS,
    ),
    "reciprocal with more axes": (lambda x: op.Div(constant([[1]]), x) * op.Sin(x), VECTOR),
    "scalar that gains an axis": (lambda x: x * op.Sigmoid(x * constant([1.7])), VECTOR[0, ...]),
    "zero that clears a sign": (lambda x: op.Reciprocal(x * 0.0 + 0.0), floats(20)),
    "relu and clip": (lambda x: op.Clip(op.Relu(x), -1.0, 0.5), floats(9, dtype=np.float64)),
    "tiny scales": (lambda x: (x * 1e-25) @ (op.Abs(x) * 1e-25), MATRIX * 1e25),
    "transpose and vector": (lambda a, v: swapped(a) @ v, MATRIX, VECTOR),
    "pushed transpose": (lambda a, v: (swapped(a) * 2.0) @ v, MATRIX, VECTOR),
    "range down": (lambda x: op.Gather(x, op.Range(length(x) - 1, -1, -1)), VECTOR),
    "range from the end": (lambda x: op.Gather(x, op.Range(-length(x), 0, 1)), VECTOR),
    "expand to nothing": (lambda x: op.Abs(op.Expand(op.Neg(x), [0, 3])), floats(1, 3)),
    "pad with axes": (lambda x: swapped(op.Pad(swapped(x), [1, 2], None, [-1])), MATRIX),
    "pad by input": (lambda x, n: swapped(op.Pad(swapped(x), n, 1.0, [0])), MATRIX, INTEGERS[:2]),
    "padded kernel": (padded_kernel, CUBE),
    "fourth power": (lambda x: normalized(x - mean(x), power=4.0), CUBE),
    "mean minus x": (lambda x: normalized(mean(x) - x), CUBE),
    "mean without its axis": (lambda x: normalized(x - mean(x, 0)), CUBE),
    "mean square without its axis": (lambda x: normalized(x, keepdims=0), CUBE),
    "epsilon with more axes": (lambda x: normalized(x, epsilon=constant([[[1e-5]]])), MATRIX),
    "scale wider than x": (normalized, floats(3, 1)),
    "inverted quotient": (inverted, CUBE),
    "normalized integers": (from_integers, INTEGERS),
    "two axes after a sum": (lambda x: after_sum(x, VECTOR, 1), CUBE),
    "one scale after a sum": (lambda x: after_sum(x, VECTOR[:1], -1), CUBE),
    "two roundings": (lambda x: rounded(rounded(x, 0.5), 0.0213), CUBE),
    "roundings that come to meet": (
        lambda x: rounded(op.Reshape(rounded(x, 0.5) * op.Abs(constant(1)), [-1]), 0.0213),
        CUBE,
    ),
}


def run(model, arrays, *, rewrites):
    session = ops.Session(model, optimize=rewrites, threads=1)
    return session.run(dict(zip(session.input_names, arrays)))[0]


def assert_repaired(repair, function, arrays, dynamic):
    model = build(function, *arrays, dynamic=dynamic)
    wanted = run(model, arrays, rewrites=False)
    repair(model)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    got = run(model, arrays, rewrites=True)
    np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, strict=True)
    once = op_types(model)
    avoid_miscompiles(model)
    assert op_types(model) == once


@pytest.mark.parametrize("repair", [avoid_miscompiles, onnxsmith.optimize])
@pytest.mark.parametrize("name", HAZARDS)
def test_hazard_is_respelled(name, repair):
    function, *arrays = HAZARDS[name]
    assert_repaired(repair, function, arrays, dynamic=name.startswith("range"))


def test_a_range_past_the_end_still_fails():
    model = build(lambda x: op.Gather(x, op.Range(0, length(x) + 1, 1)), VECTOR, dynamic=True)
    avoid_miscompiles(model)
    with pytest.raises(OnnxsmithError, match="out of data bounds"):
        run(model, [VECTOR], rewrites=True)


def test_hazard_in_a_subgraph():
    def choose(n):
        is_positive = op.ReduceMax(n, keepdims=0) > 0
        return ops.branch(is_positive, lambda: [n * op.Div(1, n)], lambda: [-n])

    assert_repaired(avoid_miscompiles, choose, [INTEGERS], dynamic=False)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: normalized(x - mean(x)),
        normalized,
        lambda x: after_sum(x, VECTOR, -1),
        lambda x: op.Gather(x, op.Range(0, length(x), 1)),
        lambda x: x @ VECTOR,
        lambda x: op.Div(1.0, x) * x,
        lambda x: rounded(op.Reshape(rounded(x, 0.5), [-1]), 0.5),
    ],
)
def test_sound_fusions_are_left_to_the_runtime(function):
    model = build(function, CUBE, dynamic=True)
    before = op_types(model)
    avoid_miscompiles(model)
    assert op_types(model) == before


def fake_quantized(x, scale):
    return torch.fake_quantize_per_tensor_affine(x, scale, 0, -128, 127)


WEIGHT = torch.from_numpy(floats(96, 64))


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.roll(-1, 0),
        lambda x: x.T @ x[:, 0],
        lambda x: x.index_select(0, torch.arange(x.size(0) - 1, -1, -1)),
        lambda x: fake_quantized(fake_quantized(x, 0.5), 0.0213),
        lambda x: x.repeat(1, 32) @ fake_quantized(WEIGHT, 0.1),
        lambda x: fake_quantized(torch.addmm(WEIGHT[0], fake_quantized(x, 0.5), WEIGHT[:3]), 0.1),
    ],
)
def test_export_is_right_in_a_default_session(function, optimize):
    x = torch.from_numpy(MATRIX)
    options = {"dynamic_shapes": ({0: "n"},), "optimize": optimize, "verify": False}
    got = run(onnxsmith.export(function, (x,), **options).model, [MATRIX], rewrites=True)
    torch.testing.assert_close(torch.from_numpy(got), function(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_precision_keeps_its_integer_kernels(precision):
    layer, x = torch.nn.Linear(256, 256), torch.randn(2, 256)
    model = onnxsmith.export(layer, (x,), precision=precision, verify=False).model
    before = op_types(model)
    avoid_miscompiles(model)
    assert op_types(model) == before
