"""`export` with a target or a precision."""

import io

import pytest
import torch

import onnxsmith
from onnxsmith.diagnostics import OnnxsmithError


@pytest.fixture
def call():
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 128), torch.nn.GELU(), torch.nn.Linear(128, 64)
    return torch.nn.Sequential(*layers).eval(), (torch.randn(2, 3, 64),)


def error(got, want):
    return ((got - want).norm() / want.norm()).item()


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
def test_the_drift_is_that_of_the_file(call, precision, target, tmp_path):
    (model, args), path = call, tmp_path / "m.onnx"
    program = onnxsmith.export(model, args, path, precision=precision, target=target)
    (got,) = onnxsmith.ops.Session(path, optimize=True).run(program.feeds(args))
    assert program.verification
    assert program.drift.error == pytest.approx(error(torch.tensor(got), model(*args)), rel=0.02)
    assert program.drift.weight_bytes[1] < path.stat().st_size < 0.6 * program.drift.weight_bytes[0]


def test_too_much_drift_writes_nothing(call, tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(b"old")
    for destination in (path, stream := io.BytesIO()):
        with pytest.raises(OnnxsmithError, match="drift-too-large"):
            onnxsmith.export(*call, destination, precision="int4", max_drift=0.01)
    assert (path.read_bytes(), list(tmp_path.iterdir()), stream.getvalue()) == (b"old", [path], b"")


def test_new_weights_get_the_same_precision(call):
    model, args = call
    program = onnxsmith.export(model, args, precision="int8", verify=False)
    weights = {name: -x for name, x in model.state_dict().items()}
    program.apply_weights(weights)
    want = torch.func.functional_call(model, weights, args)
    assert 1e-4 < error(program(*args)[0], want) < 0.02


@pytest.mark.parametrize(
    "options",
    [
        {"max_drift": 0.1},
        {"precision": "int8", "max_drift": -1},
        {"target": "onnxruntime", "optimize": False},
        {"precision": "fp16", "export_modules_as_functions": True},
    ],
)
def test_bad_options(call, options):
    with pytest.raises(OnnxsmithError, match="bad-deployment-option"):
        onnxsmith.export(*call, **options)


def test_calls_calibrate_and_a_part_of_them_measures(call):
    model, args = call
    batches = iter([args, *torch.randn(15, 2, 3, 64)])
    program = onnxsmith.export(model, args, precision="int8", calibration=batches, opset_version=13)
    assert program.drift.basis == "8 inputs not calibrated on"
    weights = {name: x * 4 for name, x in model.state_dict().items()}
    program.apply_weights(weights)  # the ranges of the old weights would clip
    want = torch.func.functional_call(model, weights, args)
    assert 1e-4 < error(program(*args)[0], want) < 0.04
