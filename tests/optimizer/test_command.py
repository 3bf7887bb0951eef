import numpy as np
import pytest
from rule_kit import op_types, parse
from typer.testing import CliRunner

from onnxsmith import ir
from onnxsmith.cli import app
from onnxsmith.diagnostics import VerificationError
from onnxsmith.optimizer import pipeline
from onnxsmith.rewriter import rule

TEXT = "(float[n, 4] x) => (float[n, 4] y) { a = Identity(x) b = Tanh(a) y = Neg(b) }"


@pytest.fixture
def source(tmp_path):
    ir.save(parse(TEXT), path := tmp_path / "my [bold] model.onnx")
    return path


def run(*arguments):
    return CliRunner().invoke(app, ["optimize", *map(str, arguments)])


def test_prints_a_table_and_verifies(source):
    result = run(source, source, "--report", report := source.with_suffix(".html"))
    rows = [line.split() for line in result.stdout.splitlines()]
    assert ["Identity", "1", "0", "-1"] in rows
    assert ["all", "nodes", "3", "2", "-1"] in rows
    assert "[bold] model.onnx: verified on" in result.stdout
    assert op_types(ir.load(source)) == ["Tanh", "Neg"]
    assert "remove_identity" in report.read_text(encoding="utf-8")


def test_options(source, tmp_path):
    np.savez(inputs := tmp_path / "inputs.npz", x=np.ones((2, 4), np.float32))
    options = "--skip remove_identity --input-shape x=2,? --opset 13 --inputs"
    result = run(source, out := tmp_path / "out.onnx", *options.split(), inputs)
    assert "verified on 1 input set" in result.stdout
    model = ir.load(out)
    assert (model.graph.outputs[0].shape, model.opset_imports[""]) == ((2, 4), 13)
    assert "Identity" in op_types(model)
    assert run(source, out, "--input-shape", "x=two").exit_code == 2


def test_a_wrong_rule_is_named_and_nothing_is_written(source, monkeypatch):
    @rule.on("Tanh")
    def drop_tanh(node):
        return node.inputs[0]

    monkeypatch.setattr(pipeline, "FINISHING", [drop_tanh])
    data = source.read_bytes()
    error = run(source, source).exception
    assert isinstance(error, VerificationError)
    assert "--skip drop_tanh" in str(error)
    assert (source.read_bytes(), list(source.parent.iterdir())) == (data, [source])


def test_an_output_of_random_length_is_no_mismatch(tmp_path):
    text = """(float[999] x) => (int64[1, k] y) {
        a = RandomNormalLike(x) b = RandomNormalLike(x) c = Less(a, b) y = NonZero(c) }"""
    ir.save(parse(text, 20), source := tmp_path / "in.onnx")
    result = run(source, tmp_path / "out.onnx")
    assert "inconclusive" in result.stdout  # both draws are the same, so nothing passes the filter


def test_a_model_that_cannot_run_is_written_with_a_warning(tmp_path):
    text = '<ir_version: 10, opset_import: ["" : 20, "vendor" : 1]> g '
    ir.save(parse(text + TEXT.replace("Tanh", "vendor.Op")), source := tmp_path / "in.onnx")
    result = run(source, out := tmp_path / "out.onnx")
    assert "not verified" in result.stdout
    assert "original-not-runnable" in result.stderr
    assert op_types(ir.load(out)) == ["Op", "Neg"]
