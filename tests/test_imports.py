"""Packages load their names on first use."""

import ast
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import onnxsmith

ROOT = Path(onnxsmith.__file__).parent
SCRIPT = """
from onnxsmith import FLOAT, INT64, opset18 as op, script

@script
def f(x: FLOAT["n"], n: INT64):
    for i in range(n):
        x = op.Relu(x) * 0.5
    return x

f.to_model_proto()
"""
EXPORT = """
import io, onnxsmith, torch

onnxsmith.export(torch.nn.Linear(2, 2), (torch.ones(3, 2),), io.BytesIO())
"""
NOT_FOR_A_PLAIN_EXPORT = """
z3 onnxsmith.exporter.operators.linalg onnxsmith.exporter.operators.aten.complex_math
onnxsmith.exporter.capture.torchscript.interpreter onnxsmith.exporter.verification.blame
onnxsmith.optimizer.dead_work.flow onnxsmith.optimizer.runtime_fusions onnxsmith.quantize.layers
onnxsmith.exporter.capture.control.loop_tracing
"""


@pytest.mark.parametrize("stub", sorted(ROOT.rglob("__init__.pyi")), ids=lambda x: x.parent.name)
def test_each_name_that_editors_see_is_there(stub):
    package = import_module(".".join(stub.parent.relative_to(ROOT.parent).parts))
    for line in ast.parse(stub.read_text()).body:
        for name in filter(None, (alias.asname for alias in line.names)):
            assert getattr(package, name) is getattr(import_module(line.module), name)
            assert name in dir(package)
    assert not hasattr(package, "absent") and not hasattr(package, "a.b")


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import onnxsmith", "numpy onnxsmith.diagnostics"),
        ("import onnxsmith.cli", "numpy rich jinja2"),
        ("from onnxsmith import *; script, FLOAT, opset18, optimize", "torch"),
        (SCRIPT, "onnxruntime onnxsmith.ir.io.saving onnxsmith.ops.adapters"),
        (EXPORT, NOT_FOR_A_PLAIN_EXPORT),
    ],
    ids=["package", "command", "star", "script", "export"],
)
def test_only_what_is_used_is_loaded(code, absent, tmp_path):
    path = tmp_path / "program.py"
    path.write_text(f"{code}\nimport sys\nprint(*sys.modules)")
    loaded = subprocess.check_output([sys.executable, path], text=True).split()
    assert not set(loaded) & set(absent.split())


def test_the_index_names_the_families_of_every_operator():
    script = Path(__file__).parents[1] / "scripts" / "make_operator_index.py"
    subprocess.run([sys.executable, script, "--check"], check=True)
