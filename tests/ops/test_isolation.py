"""A graph that hangs, traps or fills the memory gets an error, and the process goes on."""

import platform
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from onnxsmith import ir, ops
from onnxsmith.cli import app
from onnxsmith.diagnostics import OnnxsmithError
from onnxsmith.ops.runtime.isolation import isolated

LOWEST = np.iinfo(np.int64).min
ENDLESS = """(float[1] x) => (float[1] y) <bool yes = {1}> {
    y = Loop("", yes, x) <body = turn (int64 i, bool go, float[1] a) => (bool on, float[1] b) {
        on = Identity(go)  b = Neg(a)
    }>
}"""
FILL = "(int64[1] n) => (float[?] y) { y = ConstantOfShape(n) }"


def model_of(graph):
    return ir.parse(f'<ir_version: 10, opset_import: ["": 20]> main {graph}')


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 traps in a division")
def test_a_trap_is_an_error_and_the_session_lives_on():
    model = model_of("(int64[1] a, int64[1] b) => (int64[1] y) { y = Div(a, b) }")
    with isolated():
        session = ops.Session(model, optimize=True)
        for divisor in (-1, 0):
            with pytest.raises(OnnxsmithError, match=r"by zero"):
                session.run({"a": np.array([LOWEST]), "b": np.array([divisor])})
        feeds = {"a": np.array([7]), "b": np.array([2])}
        assert session.run(feeds)[0] == 3
    assert session.run(feeds)[0] == 3


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports a process's memory")
def test_memory_is_limited(monkeypatch):
    monkeypatch.setenv("ONNXSMITH_MAX_GIGABYTES", "0.3")
    with isolated():
        session = ops.Session(model_of(FILL))
        for count, message in [(10**7, "outputs take"), (4 * 10**8, "GB"), (2**50, "cannot run")]:
            with pytest.raises(OnnxsmithError, match=message):
                session.run({"n": np.array([count])})
        assert session.run({"n": np.array([2])})[0].tolist() == [0, 0]


def test_an_endless_loop_ends_the_command(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXSMITH_MAX_SECONDS", "1")
    ir.save(model_of(ENDLESS), path := tmp_path / "m.onnx")
    run = CliRunner().invoke(app, ["compare", str(path), str(path)])
    assert run.exit_code == 2 and "a Loop may never end" in run.output


def test_a_bad_limit_is_refused(monkeypatch):
    monkeypatch.setenv("ONNXSMITH_MAX_SECONDS", "soon")
    with pytest.raises(OnnxsmithError, match="positive number"), isolated():
        pass
