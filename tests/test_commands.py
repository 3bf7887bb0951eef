"""What holds for every graph command."""

import json

import pytest
from typer.testing import CliRunner

import onnxsmith
from onnxsmith import ir
from onnxsmith.cli import app


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("Relu", "Abs", "custom.Unknown"):
        header = '<ir_version: 10, opset_import: ["": 20, "custom": 1]>'
        model = ir.parse(f"{header} g (float[n, 4] x) => (float[n, 4] y) {{ y = {name}(x) }}")
        model.graph.outputs[0].name = "\x1b[2Jy"
        onnxsmith.save(model, f"{name}.onnx")


def invoke(line):
    return CliRunner().invoke(app, line.split())


def test_the_version():
    assert invoke("--version").output == f"onnxsmith {onnxsmith.__version__}\n"


@pytest.mark.parametrize("command", ["inspect", "decompile", "compare Relu.onnx"])
@pytest.mark.parametrize("model", ["Relu.onnx", "absent.onnx"])
def test_a_report_is_written_and_names_cannot_drive_the_terminal(command, model, tmp_path):
    result = invoke(f"{command} {model} --report out.sarif")
    (run,) = json.loads((tmp_path / "out.sarif").read_text())["runs"]
    succeeded = run["invocations"][0]["executionSuccessful"]
    assert succeeded == (model == "Relu.onnx") == (result.exit_code == 0)
    assert "\x1b" not in result.output and ("\\x1b[2Jy" in result.output) == succeeded


@pytest.mark.parametrize(
    "line", ["decompile Relu.onnx -o .", "compare Relu.onnx Abs.onnx --artifacts-dir Abs.onnx"]
)
def test_a_place_that_cannot_be_written_is_named(line):
    result = invoke(line)
    assert result.exit_code != 0
    assert "error[file-access]: cannot write" in f"{result.output}{result.exception}"


def test_inputs_are_not_suggested_for_an_unknown_operator():
    output = invoke("optimize custom.Unknown.onnx out.onnx").output
    assert "not verified" in output and "--inputs" not in output
