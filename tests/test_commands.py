"""What holds for every graph command."""

import json
import re
import sys
import threading

import pytest
from typer.testing import CliRunner

import onnxsmith
from onnxsmith import diagnostics, ir
from onnxsmith.cli import app, progress
from onnxsmith.cli.shared import running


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


def test_help_groups_the_options_by_source():
    sections = re.split(r"^(\w.*):$", invoke("export --help").output, flags=re.MULTILINE)[1:]
    options = {
        heading: re.findall(r"^  (--[\w-]+)", text, flags=re.MULTILINE)
        for heading, text in zip(sections[::2], sections[1::2])
    }
    assert options["For a TorchScript file"] == ["--example"]
    assert "--opset" in options["Options"] and "--rtol" in options["Verification"]
    assert "--task" in options["For a Hugging Face model"]
    assert "x[0]=1" in invoke("edit --help").output


def test_long_work_shows_progress_in_a_log(monkeypatch, capsys):
    with running("short"), diagnostics.stage("load"):
        pass
    assert not capsys.readouterr().err

    written, write = threading.Event(), sys.stderr.write
    monkeypatch.setattr(sys.stderr, "write", lambda x: (write(x), "of 9" in x and written.set()))
    monkeypatch.setattr(progress, "_QUIET", 0)
    monkeypatch.setattr(progress, "_LOOK", 0.01)
    with running("long"), diagnostics.stage("quantize"):
        with diagnostics.stage("ended"):
            pass
        with diagnostics.stage("calibrate"):
            diagnostics.progress()("call 2 of 9")
            assert written.wait(60)
    assert " s] quantize: calibrate: call 2 of 9\n" in capsys.readouterr().err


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
