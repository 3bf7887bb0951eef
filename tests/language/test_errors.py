"""Each mistake is reported at the marked expression."""

import numpy as np
import pytest
from language.scripts_kit import f32, i64, run_cell

import onnxsmith
from onnxsmith import FLOAT, INT64, ScriptError, script

MISTAKES = [
    ("type-mismatch", "return 1 + («x * n»)"),
    ("type-mismatch", "return «n * 0.5»"),
    ("type-mismatch", "if «x > 0»:; \tx = -x; return x"),
    ("type-mismatch", "return «x if n else n»"),
    ("type-mismatch", "for i in «range(x[0])»:; \tx = -x; return x"),
    ("type-mismatch", "if «n»:; \treturn x; return n"),
    ("bad-operator-call", "return «op.Softmax(x, axes=0)»"),
    ("bad-operator-call", "return «op.Softmax(x, axis=0.5)»"),
    ("bad-operator-call", "return «op.Rectify»(x)"),
    ("bad-operator-call", "a, b = «op.Split(x, num_outputs=3)»; return a"),
    ("bad-index", "return «x[3]»"),
    ("bad-index", "return «x[0, 0]»"),
    ("variable-undefined", "if n > 0:; \ty = x; return «y» + 1"),
    ("variable-undefined", "for i in range(n):; \ty = x; return «y»"),
    ("variable-undefined", "y = n; if n > 0:; \ty = x; return «y»"),
    ("variable-undefined", "y = n; while n > 0:; \ty = x; return «y»"),
    ("variable-undefined", "mode = 'a'; if n > 0:; \tmode = 'b'; return x * len(«mode»)"),
    ("side-effect", "ys = []; for i in «range(n)»:; \tys.append(x); return x * len(ys)"),
    ("side-effect", "k = np.ones(3); if «n»:; \tk[0] = 2; return k"),
    ("not-a-constant", "return «op.Softmax(x, axis=n)»"),
    ("not-a-constant", "return «np.asarray(x)»"),
    ("not-a-constant", "return «[x for i in range(n)]»"),
]


def function(body, returns=""):
    lines = [line.replace("\t", "    ") for line in body.split("; ")]
    text = f"def f(x: FLOAT[3], n: INT64){returns}:\n" + "".join(f"    {x}\n" for x in lines)
    names = {"FLOAT": FLOAT, "INT64": INT64, "op": onnxsmith.opset18, "np": np}
    return script(run_cell(text.replace("«", "").replace("»", ""), "<mistake>", names)["f"])


def underlined(error):
    place = error.diagnostics[0].location
    assert place.file == "<mistake>" and "^" in str(error)
    return place.source()[place.column : place.end_column]


@pytest.mark.parametrize(("code", "body"), MISTAKES)
def test_mistakes_have_a_line_and_a_caret(code, body):
    with pytest.raises(ScriptError) as caught:
        function(body).to_model_proto()
    assert caught.value.code == code
    assert underlined(caught.value) == body[body.index("«") + 1 : body.index("»")]


@pytest.mark.parametrize("body", ["x = -x", "return", "if n:; \treturn x", "while n:; \treturn x"])
def test_a_missing_return(body):
    with pytest.raises(ScriptError, match="missing-return") as caught:
        function(body).to_model_proto()
    assert underlined(caught.value) in ("f", "def")


@pytest.mark.parametrize("returns", ["INT64[3]", "FLOAT[4]", "FLOAT[3, 1]", "tuple[FLOAT, FLOAT]"])
def test_a_wrong_return_annotation(returns):
    with pytest.raises(ScriptError) as caught:
        function("return -x", f" -> {returns}").to_model_proto()
    assert underlined(caught.value) == "f"


def test_eager_mode_reports_the_same_place():
    with pytest.raises(ScriptError, match="type-mismatch") as caught:
        function("return 1 + x * n")(f32(1, 2, 3), i64(1))
    assert underlined(caught.value) == "x * n"


def test_recursion_on_tensors_is_refused():
    with pytest.raises(ScriptError, match="calls itself"):
        run_cell("@script\ndef f(x):\n return f(x - 1) if x else x", "<f>", {"script": script})[
            "f"
        ].to_model_proto(io_types=FLOAT)


def test_a_traced_function_cannot_branch_on_tensors():
    with pytest.raises(ScriptError, match="value-as-condition"):
        onnxsmith.traced(lambda x: x if x == 0 else -x).to_model_proto(io_types=FLOAT)
