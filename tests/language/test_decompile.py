import runpy
import subprocess
import sys

import numpy as np
import onnx
import pytest
from language.scripts_kit import assert_same, f32, i64, model_for, run, run_cell
from language.test_programs import Program
from onnx import TensorProto, helper, numpy_helper
from typer.testing import CliRunner

import onnxsmith
from onnxsmith.cli import app

HEADER = '<ir_version: 10, opset_import: ["" : 18, "local" : 1]>'
MODELS = {
    "branch": """m (float[3] x, int64 n) => (float[?] y) {
        two = Constant <value = int64 {2}> ()
        c = Less(n, two)
        y = If(c) <then_branch = a () => (float[?] p) { p = Concat <axis = 0> (x, x) },
                   else_branch = b () => (float[?] q) { q = Neg(x) }> }""",
    "loop": """m (float[3] x, int64 n) => (float[3] y, float[?, 3] steps) {
        y, steps = Loop(n, "", x) <body = b (int64 i, bool c, float[3] v)
            => (bool d, float[3] w, float[3] s) { d = Identity(c) w = Mul(v, x) s = Neg(w) }> }""",
    "constants only": """m (float[3] x, int64 n) => (int64[2] y, int64[2] a)
        <int64[2] a = {7, -7}, int64[2] b = {2, 2}> { y = Div(a, b) }""",
    "literal types": """m (float[3] x, int64 n) => (double[3] y, float[3] z) <double k = {0.1},
        int32 e = {2}> { d = Cast <to = 11> (x) y = Mul(d, k) z = Pow(x, e) }""",
    "outputs left out": """m (float[3] x, int64 n) => (float[?] u, int64[?] counts) {
        u, "", "", counts = Unique(x) }""",
    "functions": """m (float[3] x, int64 n) => (float[3] y) {
        t = local.leak <alpha = 0.5> (x) y = local.leak(t) }
        <domain: "local", opset_import: ["" : 18]>
        leak <alpha> (a) => (b) { b = LeakyRelu <alpha: float = @alpha> (a) }""",
    "tensor attribute": """m (float[3] x, int64 n) => (float[3] y) {
        y = local.add <value = float {3}> (x) }
        <domain: "local", opset_import: ["" : 18]>
        add <value> (a) => (b) { k = Constant <value: tensor = @value> () b = Add(a, k) }""",
}


def rebuilt(source):
    return run_cell(source, "<decompiled>", {"__name__": "rebuilt"})["main"].to_model_proto()


def interface(model):
    return [(x.name, x.type) for x in (*model.graph.input, *model.graph.output)]


def linear(size, name="weight"):
    weight = np.random.default_rng(0).normal(size=(3, size)).astype(np.float32)
    node = helper.make_node("MatMul", ["x", name], ["y"])
    x, y = (helper.make_tensor_value_info(n, 1, [k]) for n, k in (("x", 3), ("y", size)))
    graph = helper.make_graph([node], "g", [x], [y], [numpy_helper.from_array(weight, name)])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


@pytest.mark.parametrize("name", MODELS)
def test_the_rebuilt_model_is_equivalent(name):
    model = onnx.parser.parse_model(HEADER + MODELS[name])
    again = rebuilt(onnxsmith.decompile(model))
    onnx.checker.check_model(again, full_check=True)
    assert interface(again) == interface(model)
    for n in (1, 3):
        arrays = f32(2, -1, 2), i64(n)
        for got, want in zip(run(again, *arrays), run(model, *arrays), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


def test_the_source_is_readable():
    source = onnxsmith.decompile(onnx.parser.parse_model(HEADER + MODELS["literal types"]))
    assert "def main(x: FLOAT[3], n: INT64) -> tuple[DOUBLE[3], FLOAT[3]]:" in source
    assert "    d = op.Cast(x, to=DOUBLE.dtype)\n    y = d * 0.1\n" in source


@pytest.mark.parametrize(
    "text",
    ["a.b/c:0", "class", "op", "np", "1", "ﬁ", '"""\'\n)\nraise SystemExit #', "\\", "FLOAT"],
)
def test_text_from_the_model_stays_text(text):
    nodes = [
        helper.make_node("Constant", [], [text + "k"], value_strings=[text]),
        helper.make_node("Neg", [text], [text + "y"], name=text, doc_string=text),
        helper.make_node(text, [text], ["custom"], domain=text, **{text: text}),
    ]
    x, y, z = (helper.make_tensor_value_info(n, 1, [text]) for n in (text, text + "y", "custom"))
    k = helper.make_tensor_value_info(text + "k", TensorProto.STRING, [1])
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid(text, 1)]
    model = helper.make_model(
        helper.make_graph(nodes, text, [x], [y, k, z]), opset_imports=opsets, doc_string=text
    )
    again = rebuilt(onnxsmith.decompile(model))
    assert interface(again) == interface(model) and again.doc_string == text
    for old, new in zip(model.graph.node, again.graph.node, strict=True):
        assert (old.domain, old.op_type, old.attribute) == (new.domain, new.op_type, new.attribute)


def test_large_weights_go_to_a_file_beside_the_script(tmp_path):
    model, folder = linear(5000), tmp_path / "mé odel"
    folder.mkdir()
    assert len(onnxsmith.decompile(model, folder / "net.py")) < 1000
    folder = folder.rename(tmp_path / "moved")
    subprocess.run([sys.executable, folder / "net.py", tmp_path / "out.onnx"], check=True)
    again = onnx.load(tmp_path / "out.onnx")
    assert [x.name for x in again.graph.initializer] == ["weight"]
    assert_same(run(again, f32(1, 2, 3)), run(model, f32(1, 2, 3)))
    assert_same(
        runpy.run_path(str(folder / "net.py"))["main"](f32(1, 2, 3)), run(model, f32(1, 2, 3))
    )


def test_the_command_prints_a_script_that_reads_the_models_weights(tmp_path):
    onnx.save(model := linear(500), tmp_path / "m.onnx")
    result = CliRunner().invoke(app, ["decompile", str(tmp_path / "m.onnx")])
    assert result.exit_code == 0 and len(result.stdout) < 1000
    assert_same(run(rebuilt(result.stdout), f32(1, 2, 3)), run(model, f32(1, 2, 3)))


def test_an_input_keeps_its_default():
    model = linear(2)
    model.graph.input.insert(0, helper.make_tensor_value_info("weight", 1, [3, 2]))
    again = rebuilt(onnxsmith.decompile(model))
    assert interface(again) == interface(model)
    assert list(again.graph.initializer) == list(model.graph.initializer)


def test_refusals(tmp_path):
    onnx.save(linear(2), tmp_path / "m.onnx")
    with pytest.raises(onnxsmith.ScriptError, match="overwrite"):
        onnxsmith.decompile(tmp_path / "m.onnx", tmp_path / "m.onnx")
    with pytest.raises(onnxsmith.ScriptError, match="too large"):
        onnxsmith.decompile(linear(400_000))
    with pytest.raises(onnxsmith.ScriptError, match="unknown operator"):
        onnxsmith.decompile(
            onnx.parser.parse_model(HEADER + "m (float x) => (float y) { y = No(x) }")
        )


@pytest.mark.parametrize("seed", range(12))
def test_models_with_nested_control_flow_survive_the_round_trip(seed):
    function = onnxsmith.script(run_cell(Program(seed).source(), f"<random {seed}>")["f"])
    arrays = i64([3, -5, seed]), i64(seed - 4), i64(2)
    again = rebuilt(onnxsmith.decompile(model_for(function, *arrays)))
    assert_same(run(again, *arrays), function.function(*arrays))
