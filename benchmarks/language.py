"""Beside onnxscript: an eager operator, and a fresh process that saves a script as a model."""

import importlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np

import onnxsmith

PROGRAM = """
import onnx
from {tool} import FLOAT, INT64, opset18 as op, script

@script()
def gelu(x):
    return 0.5 * x * (1.0 + op.Erf(x / 1.4142135))

@script()
def model(x: FLOAT["n", 8], w: FLOAT[8, 8], steps: INT64) -> FLOAT["n", 8]:
    for i in range(steps):
        x = gelu(op.MatMul(x, w))
    return op.Softmax(x, axis=-1)

onnx.save(model.to_model_proto(), "model.onnx")
"""


def eager_operator(tool):
    op, x = importlib.import_module(tool).opset18, np.ones((8, 8), np.float32)
    return min(timeit.repeat(lambda: op.Add(x, x), number=100, repeat=10)) / 100


def fresh_process(tool, bytecode=True):
    times = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "program.py").write_text(PROGRAM.format(tool=tool))
        if bytecode:  # as an installed package has; the first run here makes it for both tools
            env = {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        else:  # only onnxsmith goes without, as a checkout may
            source = Path(onnxsmith.__file__).parent
            shutil.copytree(source, Path(folder, source.name), ignore=lambda *_: ["__pycache__"])
            env = {"PYTHONDONTWRITEBYTECODE": "1"}
        env = os.environ | env
        for _ in range(8):
            start = time.perf_counter()
            subprocess.run([sys.executable, "program.py"], cwd=folder, env=env, check=True)
            times.append(time.perf_counter() - start)
    return min(times)


def no_bytecode(tool):
    return fresh_process(tool, bytecode=False)


if __name__ == "__main__":
    print(f"{'':16}{'onnxsmith':>14}{'onnxscript':>14}{'ratio':>8}")
    for job in (eager_operator, fresh_process, no_bytecode):
        ours, theirs = job("onnxsmith"), job("onnxscript")
        print(f"{job.__name__:16}{ours * 1e3:11.3f} ms{theirs * 1e3:11.3f} ms{theirs / ours:7.1f}x")
