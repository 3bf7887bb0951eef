"""Calibration data, error feedback, layers to keep and the drift budget."""

import numpy as np
import pytest
from quantize_kit import N, calls, error, model_of, weight
from rule_kit import op_types
from typer.testing import CliRunner

import onnxsmith
from onnxsmith import diagnostics, ir, ops
from onnxsmith.cli import app
from onnxsmith.diagnostics import OnnxsmithError
from onnxsmith.ops import op
from onnxsmith.quantize import observing
from onnxsmith.targets import ONNX
from onnxsmith.verifier import measure_drift

NAMES = [f"block.{number}.weight" for number in range(6)]


def blocks(x):
    """A residual stream, to which the fifth block adds much more than the others."""
    total = x
    for number, name in enumerate(NAMES):
        matrix = weight(64 + number, 64)[:64] * (1 if number == 4 else 0.05)
        total = total + op.Tanh(
            op.LayerNormalization(x + number, weight(64) * 8) @ ir.constant(matrix, name=name)
        )
    return total


def convolutions(x):
    for number, name in enumerate(NAMES[:4]):
        kernel = weight(8 + number, 8, 3, 3)[:8]
        x = op.Relu(op.Conv(x, ir.constant(kernel, name=name), weight(8), pads=[1] * 4))
    return x


def correlated(count, seed):
    mixing = weight(12, 128) * 8
    return [{"x": call["x"] @ mixing} for call in calls((64, 12), count, seed)]


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize("width", [128, 121])
def test_error_feedback_beats_plain_rounding(width, target):
    model = model_of(lambda x: op.Slice(x, [0], [width], [1]) @ weight(width, 64), (N, 128))
    options, feeds = {"precision": "int4", "target": target}, correlated(1, 1)[0]
    plain = onnxsmith.optimize(ir.clone(model), **options)
    fitted = onnxsmith.optimize(ir.clone(model), calibration=iter(correlated(8, 0)), **options)
    assert error(model, fitted, feeds) < error(model, plain, feeds) / 2


def test_stretches_see_what_one_run_sees(monkeypatch):
    inner = []

    def layers(x):
        rows = op.SplitToSequence(x)
        for _ in range(3):
            inner.append(op.Tanh((inner or [x])[-1] @ weight(64, 64)))
        (y,) = ops.branch(op.ReduceSum(x) > 0, lambda: [inner[0] + x], lambda: [-inner[2]])
        inner.append(y + op.ConcatFromSequence(rows, axis=0))
        return inner[-1]

    model, data = model_of(layers, (N, 64)), calls((5, 64))
    watched = dict.fromkeys([*model.graph.inputs, *inner], 64)
    monkeypatch.setattr(observing, "_MOST_WATCHED", 1)
    seen = dict(observing.observe(model, data, watched, (), ONNX))
    results = np.concatenate([ops.Session(model).run(call)[0] for call in data])
    assert seen.keys() == watched.keys()
    np.testing.assert_allclose(seen[inner[-1]].take_samples(), results, atol=1e-5)
    np.testing.assert_allclose(seen[inner[-1]].mean, results.mean(0), atol=1e-5)


@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
def test_named_layers_stay_in_float(precision):
    model = model_of(blocks, (N, 64))
    onnxsmith.optimize(model, precision=precision, target="onnxruntime", keep=["block.[14]"])
    floats = [x for x in model.graph.initializers if x.rank == 2 and x.shape == (64, 64)]
    assert [x.name for x in floats if x.dtype == ir.DataType.FLOAT] == [NAMES[1], NAMES[4]]


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
def test_a_budget_widens_the_sensitive_layer_alone(precision, target):
    model, data = model_of(blocks, (N, 64)), calls((16, 64))
    options = {"precision": precision, "target": target, "calibration": data}
    limit = error(model, onnxsmith.optimize(ir.clone(model), **options), data[3]) / 2
    with diagnostics.Context() as context:
        result = onnxsmith.optimize(ir.clone(model), max_drift=limit, verify=True, **options)
    (note,) = [x.message for x in context.diagnostics if x.code == "layers-widened"]
    assert note.endswith(": block.4")
    assert error(model, result, calls((64, 64), seed=1)[0]) < limit


@pytest.mark.parametrize(("function", "shape"), [(blocks, (8, 64)), (convolutions, (8, 8, 6, 6))])
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_layers_in_float_keep_the_factors_of_their_neighbours(function, shape, precision):
    from onnxsmith.options import Options
    from onnxsmith.quantize.calibration import Data
    from onnxsmith.quantize.quantization import Quantization

    model, data = model_of(function, shape), calls(shape)
    planned = Quantization([model], Data(data), Options(precision=precision))
    assert error(model, planned.build(floats=planned.layers)[0], data[0]) < 1e-5
    for layer in planned.layers:
        assert error(model, planned.build(widened=[layer])[0], data[0]) < 0.1


def test_a_budget_that_needs_most_layers_is_refused():
    model = model_of(blocks, (N, 64))
    with pytest.raises(OnnxsmithError, match="even with 3 of its layers kept wider"):
        onnxsmith.optimize(model, precision="int8", verify=True, max_drift=1e-7)
    assert "DequantizeLinear" not in op_types(model)


@pytest.mark.parametrize(
    ("shape", "stored"), [((N, 64), (32, 64)), ((1, 64), (32, 64)), ((2, 64), (16, 2, 64))]
)
def test_the_command_cuts_an_archive_into_calls_and_holds_some_back(shape, stored, tmp_path):
    ir.save(model_of(blocks, shape), source := tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", x=calls(stored)[0]["x"].astype(float), labels=np.arange(3))
    command = ["optimize", source, tmp_path / "out.onnx", "--precision=int8", "--keep=block.0"]
    command += ["--calibration", tmp_path / "x.npz", "--report", page := tmp_path / "r.html"]
    printed = CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False).stdout
    assert "mean cosine" in printed and "on 8 inputs not calibrated on" in printed
    assert all(text in page.read_text() for text in ("Drift by layer", "block.5", "m.onnx"))


def test_drift_is_given_in_the_terms_of_the_task():
    feeds = {"x": np.array([[1, 0], [0, 1], [2, 1], [1, 3]], np.float32)}
    factors = np.array([[1, 1], [1, 3]], np.float32)
    for name, figure, want in (("logits", "top1", 0.75), ("y", "cosine", 0.9617)):
        first, second = (model_of(lambda x, k=k: x * k, (N, 2), name=name) for k in factors)
        drift = measure_drift(first, second, "int8", feeds, max_drift=np.inf)
        assert getattr(drift, figure) == pytest.approx(want, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "holds no calls"),
        ({"calibration": 3}, "an iterable of calls"),
        ({"calibration": [np.zeros((2, 64))]}, "a dict of arrays"),
        ({"calibration": [{"z": np.zeros(3)}]}, "lacks the input 'x'"),
        ({"calibration": [{"x": np.zeros((2, 64), int)}]}, "takes float32"),
        ({"calibration": [{"x": np.full((2, 64), np.nan)}]}, "NaN"),
        ({"calibration": calls((2, 63))}, "fails on a call"),
        ({"calibration": "missing.npz"}, "cannot read"),
        ({"calibration": "texts.txt"}, "no preprocessor"),
        ({"calibration": "sample"}, "only a language model"),
        ({"activations": "static"}, "need calibration"),
        ({"activations": "int"}, "must be one of"),
        ({"activations": "dynamic", "precision": "int4"}, "for the precision int8"),
        ({"keep": ["blok.1"]}, "nearest names are: block.1"),
        ({"keep": "block.1"}, "a list of names"),
        ({"keep": ["block.1"], "precision": None}, "none is given"),
    ],
)
def test_bad_options_and_data(options, message):
    with pytest.raises(OnnxsmithError, match=message):
        onnxsmith.optimize(model_of(blocks, (N, 64)), **{"precision": "int8"} | options)
