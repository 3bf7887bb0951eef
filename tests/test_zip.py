"""The package works from a zip file."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import onnxsmith

PROGRAM = """
import onnxsmith
from onnxsmith import diagnostics

assert ".zip" in onnxsmith.__file__
with diagnostics.reporting("report.html"):
    diagnostics.report("graph-cycle", "a note")
print(diagnostics.explain("graph-cycle"))

import torch

model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU())
program = onnxsmith.export(model, (torch.randn(2, 64),), "m.onnx", precision="int8")
assert program.verification and program.drift.ok
onnxsmith.optimize(onnxsmith.load("m.onnx"), verify=True)  # in a worker, which uses the zip too
"""


def test_reports_exports_and_checks_work_from_a_zip(tmp_path):
    root = Path(onnxsmith.__file__).parent
    with zipfile.ZipFile(tmp_path / "package.zip", "w") as archive:
        for file in root.rglob("*"):
            if "__pycache__" not in file.parts:
                archive.write(file, file.relative_to(root.parent))
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "package.zip")}
    printed = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, text=True
    )
    assert "ONNX graphs are acyclic" in printed
    assert "a note" in (tmp_path / "report.html").read_text(encoding="utf-8")
