"""`onnxsmith bench`."""

import itertools
import re

import numpy as np
import pytest
from typer.testing import CliRunner

import onnxsmith
from onnxsmith import OnnxsmithError, benchmarking, ir
from onnxsmith.benchmarking.profiling import Kernel, own_times
from onnxsmith.benchmarking.timing import estimate
from onnxsmith.cli import app

GRAPHS = {
    "relu": "(float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }",
    "sum": "(float[n, 4] x, float[n, 4] z) => (float[n, 4] y) { t = Sin(x) y = Add(t, z) }",
    "other": "(float[n, 4] w) => (float[n, 4] y) { y = Relu(w) }",
    "three": """(float[n, 4] x) => (float[12] y) {
        s = Constant<value_ints=[12]>() y = Reshape(x, s) }""",
}


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in GRAPHS.items():
        model = ir.parse(f'<ir_version: 10, opset_import: ["": 20]> g {text}')
        for number, node in enumerate(model.graph):
            node.name = f"blocks.{number}.\x1b[2J/{node.op_type}"
        onnxsmith.save(model, f"{name}.onnx")


def bench(line):
    return CliRunner().invoke(app, f"bench {line} --seconds 0 --threads 1".split())


def test_two_models_with_a_profile():
    output = bench("relu.onnx sum.onnx --size n=7").output
    assert "generated, n=7" in output
    assert re.search(r"^sum.onnx( +[\d.e-]+ \(\S+ to \S+\)| +[\d,]+){3}", output, re.MULTILINE)
    assert re.search(r"^Sin +\S+ ms \(\d+%\)", output, re.MULTILINE)
    assert re.search(r"^blocks\.\*\.\S+ .*100%.*100%", output, re.MULTILINE)
    assert "\x1b" not in output


def test_given_inputs(tmp_path):
    for rows in (3, 5):
        np.savez(f"{rows}.npz", x=np.ones((rows, 4), np.float32), unused=np.ones(1))
    files = [tmp_path / "3.npz", tmp_path / "5.npz"]
    (workload,), label = benchmarking.prepare([tmp_path / "relu.onnx"], files)
    assert (workload.items, len(workload.calls), label) == (8, 2, "2 files")


def test_sizes_are_found_that_the_model_accepts():
    output = bench("three.onnx --no-profile").output
    assert "n=3" in output and "operator" not in output


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("relu.onnx other.onnx", "other.onnx needs the input 'w'"),
        ("three.onnx --size n=2", "three.onnx: ONNX Runtime cannot run"),
        ("relu.onnx --size n=2 --inputs x.npz", "sizes are for generated inputs"),
        ("absent.onnx", "cannot read absent.onnx"),
    ],
)
def test_what_cannot_be_timed(line, message):
    error = bench(line).exception
    assert isinstance(error, OnnxsmithError) and message in str(error)


def test_turns_cancel_a_machine_that_slows_down():
    now, calls = 0.0, itertools.count()

    def taking(seconds):
        def run():
            nonlocal now
            now += seconds * (1 + next(calls) / 50)

        return run

    slow, fast = benchmarking.time_in_turns([taking(0.3), taking(0.1)], 30, lambda: now)
    assert slow.seconds.high > 1.1 * slow.seconds.low
    assert 2.9 < fast.speedup.low < 3 < fast.speedup.high < 3.1


@pytest.mark.parametrize("count", [6, 9, 20, 101])
def test_the_interval_holds_the_true_median(count):
    draws = np.random.default_rng(count).exponential(size=(2000, count))
    found = [estimate(row.tolist()) for row in draws]
    assert 0.94 < np.mean([x.low <= np.log(2) <= x.high for x in found]) < 0.995


def test_a_loop_is_not_charged_for_its_body():
    kernels = [("Loop", 1, 8), ("If", 0, 10), ("Add", 2, 3), ("Mul", 5, 2), ("Sin", 10, 4)]
    times = own_times(Kernel("", *kernel) for kernel in kernels)
    assert {x.operator: time for x, time in times.items()} == {
        "If": 2, "Loop": 3, "Add": 3, "Mul": 2, "Sin": 4
    }  # fmt: skip
