"""The delivery path, as `optimize` and its command take it."""

import numpy as np
import pytest
from rule_kit import op_types, parse
from typer.testing import CliRunner

import onnxsmith
from onnxsmith import OnnxsmithError, VerificationError, diagnostics, ir, ops
from onnxsmith.cli import app
from onnxsmith.optimizer import pipeline
from onnxsmith.rewriter import rule
from onnxsmith.verifier import equivalence

TANH = "(float[n, 4] x) => (float[n, 4] y) { a = Identity(x) b = Tanh(a) y = Neg(b) }"
ENDLESS = """(float[1] x) => (float[1] y) <bool yes = {1}> {
    y = Loop("", yes, x) <body = turn (int64 i, bool go, float[1] a) => (bool on, float[1] b) {
        on = Identity(go)  b = Neg(a)
    }>
}"""
# A default session makes x / n of this, and fails to load the next.
RECIPROCAL = """(int64[6] x, int64[6] n) => (int64[6] y) <int64 one = {1}> {
    r = Div(one, n) y = Mul(x, r) }"""
RELU_INTO_CLIP = """(double[4] x) => (double[4] y) <double low = {-1}, double high = {1}> {
    r = Relu(x) y = Clip(r, low, high) }"""


def command(text, folder, *options):
    ir.save(parse(text, 20), source := folder / "in.onnx")
    arguments = ["optimize", source, folder / "out.onnx", *options]
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture
def wrong_rule(monkeypatch):
    @rule.on("Tanh")
    def drop_tanh(node):
        return node.inputs[0]

    monkeypatch.setattr(pipeline, "FINISHING", [drop_tanh])


def test_the_function_verifies_on_request():
    model = parse(TANH)
    with diagnostics.Context() as context:
        assert onnxsmith.optimize(model, verify=True) is model
    assert op_types(model) == ["Tanh", "Neg"]
    assert [bool(verification) for verification in context.verifications] == [True]


def test_a_failed_check_leaves_the_model_and_a_tolerance_is_honoured(wrong_rule):
    model = parse(TANH)
    inputs = [{"x": np.full((2, 4), 0.5, np.float32)}]
    with pytest.raises(VerificationError, match="drop_tanh"):
        onnxsmith.optimize(model, verify=True, inputs=iter(inputs))
    assert op_types(model) == ["Identity", "Tanh", "Neg"]
    onnxsmith.optimize(model, verify=True, inputs=inputs, atol=0.1)
    assert op_types(model) == ["Neg"]


def test_a_tolerance_without_a_check_is_refused():
    with pytest.raises(OnnxsmithError, match="need verify=True"):
        onnxsmith.optimize(parse(TANH), rtol=0.1)


def test_the_function_holds_a_precision_to_its_drift():
    model = parse("(float[n, 64] x, float[64, 64] w) => (float[n, 64] y) { y = MatMul(x, w) }")
    weight = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    model.graph.nodes()[0].replace_input_with(1, ir.constant(ir.ArrayTensor(weight), name="v"))
    with pytest.raises(VerificationError, match="too far"):
        onnxsmith.optimize(model, precision="int4", verify=True, max_drift=1e-4)
    assert op_types(model) == ["MatMul"]


def test_an_original_that_hangs_is_an_error_after_one_try(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXSMITH_MAX_SECONDS", "0.5")
    monkeypatch.delattr(equivalence, "_compare_as_written")
    assert command(ENDLESS, tmp_path).exception.code == "runtime-limit"
    assert not (tmp_path / "out.onnx").exists()


def test_repairing_a_miscompiled_original_is_no_mismatch(tmp_path):
    feeds = {"x": np.arange(10, 16), "n": np.arange(1, 7)}
    np.savez(tmp_path / "inputs.npz", **feeds)
    result = command(RECIPROCAL, tmp_path, "--inputs", tmp_path / "inputs.npz")
    assert "verified on" in result.stdout
    before, after = (
        ops.Session(tmp_path / name, optimize=True).run(feeds)[0].tolist()
        for name in ("in.onnx", "out.onnx")
    )
    assert before != after == [10, 0, 0, 0, 0, 0]


def test_an_original_that_only_loads_as_written_is_verified(tmp_path):
    assert "verified on" in command(RELU_INTO_CLIP, tmp_path).stdout
