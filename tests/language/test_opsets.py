import ast
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import onnxsmith
from onnxsmith import FLOAT, Opset, script
from onnxsmith import opset18 as op

ROOT = Path(__file__).parents[2]


def test_there_is_one_opset_for_each_domain_and_version():
    assert op is Opset("", 18) is Opset("ai.onnx", 18) is pickle.loads(pickle.dumps(op))
    assert onnxsmith.opset_ai_onnx_ml3 is Opset("ai.onnx.ml", 3)
    assert hasattr(onnxsmith, f"opset{onnx.defs.onnx_opset_version()}")
    assert not hasattr(onnxsmith, "opset0") and not hasattr(onnxsmith, "opset999")


def test_lookup():
    assert op["Relu"] is op.Relu and "Relu" in op and "Relu" in dir(op)
    assert op["Gelu"] is None and "Gelu" not in op and "Gelu" in onnxsmith.opset20
    assert (op.Relu.name, op.Relu.opset, op.Relu.op_schema.since_version) == ("Relu", op, 14)
    assert [x.name for x in op.Clip.op_signature.inputs] == ["input", "min", "max"]
    assert "rectified" in op.Relu.__doc__


def test_an_opset_holds_its_functions():
    custom = Opset("org.example.holder", 2)
    assert custom["twice"] is None

    @script(custom)
    def twice(x: FLOAT["n"], by: int = 2):
        return x * by

    assert custom.twice is custom["twice"] is twice and "twice" in custom
    assert list(twice.op_signature.attributes) == ["by"]


def test_the_stubs_are_current():
    for name, text in runpy.run_path(str(ROOT / "scripts/make_stubs.py"))["stubs"]().items():
        compile(text, name, "exec")
        assert (ROOT / "src/onnxsmith" / name).read_text(encoding="utf-8") == text


def test_editors_see_every_public_name():
    tree = ast.parse((ROOT / "src/onnxsmith/_public.pyi").read_text())
    declared = {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias)}
    errors = {name for name in onnxsmith.diagnostics.__all__ if name.endswith("Error")}
    assert declared - {None} == {*onnxsmith._HOMES, *errors}


@pytest.mark.parametrize(
    ("code", "absent"),
    [("import onnxsmith", "numpy"), ("from onnxsmith import script, FLOAT", "onnxruntime")],
)
def test_imports_are_lazy(code, absent):
    subprocess.run(
        [sys.executable, "-c", f"{code}\nimport sys\nassert {absent!r} not in sys.modules"],
        check=True,
    )
