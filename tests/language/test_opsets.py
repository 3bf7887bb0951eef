import pickle
import runpy
from pathlib import Path

import onnx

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


def test_operators_and_scripts_describe_their_parameters():
    assert (op.Elu.domain, op.Elu.op_signature.domain) == ("", "")
    assert [each.name for each in op.Elu.op_signature.params] == ["X", "alpha"]

    @script(Opset("org.example.described", 1))
    def scaled(x, factor: float = 2):
        return x * factor

    assert scaled.op_schema is None and scaled.op_signature.domain == "org.example.described"
    assert not scaled.op_signature.params_map["factor"].required
    assert FLOAT[2].to_string() == "tensor(float)"
