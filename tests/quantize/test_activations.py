"""Integer activations: the kernels that run, and how near their results stay."""

import numpy as np
import onnx
import pytest
from quantize_kit import N, calls, error, kernels, model_of, weight
from rule_kit import op_types

import onnxsmith
from onnxsmith import diagnostics, ir, ops
from onnxsmith.ops import op
from onnxsmith.quantize.feedback import Feedback
from onnxsmith.quantize.grids import row_grid

TARGETS = ["onnx", "onnxruntime"]
OUTLYING = np.where(np.arange(128) % 64 == 0, 60, 1).astype(np.float32)


def quantized(model, **options):
    return onnxsmith.optimize(ir.clone(model), precision="int8", **options)


def two_layers(x):
    return op.Tanh(x @ weight(128, 64) + weight(64)) @ weight(64, 40) + weight(40)


def conv(x, inputs, outputs, size=3, group=1, **attributes):
    kernel = weight(outputs, inputs // group, size, size)
    return op.Conv(x, kernel, weight(outputs), pads=[size // 2] * 4, group=group, **attributes)


def residual(x):
    x = op.MaxPool(op.Relu(conv(x, 3, 16)), kernel_shape=[2, 2], strides=[2, 2])
    x = op.Relu(conv(op.Relu(conv(x, 16, 24, 1)), 24, 16) + x)
    x = op.Relu(conv(x, 16, 16, 5) + x)
    return op.Flatten(op.GlobalAveragePool(x)) @ weight(16, 10)


def mobile(x):
    x = op.Clip(conv(x * 8, 3, 16), 0.0, 6.0)
    x = op.Relu(conv(op.Relu(conv(x, 16, 16, group=16)), 16, 32, 1, group=2))
    return conv(x * op.Sigmoid(conv(op.GlobalAveragePool(x), 32, 32, 1)), 32, 8)


def branching(x):
    y = conv(x, 3, 16)
    joined = op.Concat(y * op.Sigmoid(y), op.LeakyRelu(conv(x, 3, 8)), axis=1)
    return op.Reshape(conv(joined, 24, 16), op.Shape(y)) + op.Tanh(y)


CONVOLUTIONAL = {"residual": (residual, 4), "mobile": (mobile, 5), "branching": (branching, 3)}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shape", [(N, 128), (N, 3, 128), (2, 3, 128), (128,)])
@pytest.mark.parametrize("activations", ["dynamic", "static"])
def test_products_run_on_integer_kernels(activations, shape, target, tmp_path):
    model, sizes = model_of(two_layers, shape), [4 if size is N else size for size in shape]
    data = calls(sizes, 64)
    result = quantized(model, target=target, activations=activations, calibration=data)
    running = kernels(result, tmp_path)
    assert running["MatMulIntegerToFloat"] + running["DynamicQuantizeMatMul"] == 2
    assert ("QuantizeLinear" in op_types(result)) == (activations == "static")
    assert error(model, result, data[0]) < 0.03
    again = kernels(onnxsmith.optimize(result, target=target), tmp_path)
    assert again["MatMulIntegerToFloat"] + again["DynamicQuantizeMatMul"] == 2


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", CONVOLUTIONAL)
def test_convolutions_run_on_integer_kernels(case, target, tmp_path):
    function, count = CONVOLUTIONAL[case]
    model = model_of(function, (N, 3, 8, 8))
    result = quantized(model, target=target, calibration=calls((8, 3, 8, 8)))
    assert kernels(result, tmp_path)["QLinearConv"] == count
    assert error(model, result, calls((4, 3, 8, 8), seed=1)[0]) < 0.05
    assert kernels(onnxsmith.optimize(result, target=target), tmp_path)["QLinearConv"] == count


def test_convolutions_without_data_say_what_they_lack():
    with diagnostics.Context() as context:
        result = quantized(model_of(residual, (N, 3, 8, 8)))
    assert "QuantizeLinear" not in op_types(result)
    assert [x.code for x in context.diagnostics] == ["not-calibrated"]


@pytest.mark.parametrize("data", [False, True])
@pytest.mark.parametrize(("function", "shape"), [(two_layers, (4, 128)), (residual, (2, 3, 8, 8))])
def test_the_standard_form_is_of_opset_13_with_positive_scales(function, shape, data):
    model = model_of(function, shape, opset=13)
    result = quantized(model, calibration=calls(shape) if data else None)
    onnx.checker.check_model(ir.to_proto(result), full_check=True)
    assert result.opset_imports == {"": 13}
    scales = [node.inputs[1] for node in result.graph if node.op_type == "DequantizeLinear"]
    assert all((x.const_value.numpy() > 0).all() for x in scales if x.const_value)
    assert error(model, result, calls(shape)[0]) < 0.05


@pytest.mark.parametrize("width", [64, 65])
def test_no_pair_of_weights_can_saturate(width):
    rows = np.abs(weight(40, width)) * np.where(np.arange(40) % 2, 1, -1)[:, None].astype("f")
    samples = calls((200, 1))[0]["x"] + weight(200, width)
    grid = row_grid(rows)
    feedback = Feedback(samples, np.ones(1, np.float32))
    for integers in (grid.nearest(rows[:, None]), feedback.round(rows, grid, width)):
        pairs = integers[:, :64].astype(int).reshape(40, 32, 2).sum(-1)
        assert 120 < abs(pairs).max() <= 128 and abs(integers).max() > 64
        assert abs(integers * grid.steps - rows).max() < 3 * grid.steps.max()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("channels", [1, 3, 8])
def test_the_largest_inputs_on_weights_of_one_sign_come_out_right(channels, target):
    """This is where an x86 without VNNI saturates."""

    def layers(x):
        y = op.Conv(x, np.abs(weight(32, channels, 3, 3)) + 1)
        return op.Reshape(y, [-1, 128]) @ (np.abs(weight(128, 32)) + 1)

    model, ones = model_of(layers, (N, channels, 4, 4)), {"x": np.ones((2, channels, 4, 4), "f")}
    assert error(model, quantized(model, target=target, calibration=[ones] * 2), ones) < 0.01


SMOOTHED = {
    "norm": lambda x: op.LayerNormalization(x, OUTLYING, weight(128)),
    "activation": lambda x: op.Tanh(x * OUTLYING / 60) + op.Softsign(x * OUTLYING * 9) * OUTLYING,
    "gate": lambda x: op.Tanh(x) * (x @ (weight(128, 128) * OUTLYING)),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", SMOOTHED)
def test_calibration_moves_outliers_into_the_weights(case, target):
    model = model_of(lambda x: SMOOTHED[case](x) @ (weight(128, 64) / OUTLYING[:, None]), (N, 128))
    feeds = calls((32, 128), seed=1)[0]
    calibrated = quantized(model, target=target, calibration=calls((32, 128)))
    plain = quantized(model, target=target)
    assert error(model, calibrated, feeds) < error(model, plain, feeds) / 3


@pytest.mark.parametrize("target", TARGETS)
def test_an_empty_batch_and_zeros_pass(target):
    model = model_of(two_layers, (N, 128))
    session = ops.Session(result := quantized(model, target=target), optimize=True)
    assert session.run({"x": np.zeros((0, 128), "f")})[0].shape == (0, 40)
    assert error(model, result, {"x": np.zeros((2, 128), "f")}) < 0.02


def test_a_model_with_a_cache_and_float_activations_keep_blocks():
    model = model_of(two_layers, (N, 3, 128))
    asked = quantized(model, target="onnxruntime", activations="float")
    model.graph.inputs[0].name = "past_state"
    for result in (asked, quantized(model, target="onnxruntime")):
        assert op_types(result).count("MatMulNBits") == 2
