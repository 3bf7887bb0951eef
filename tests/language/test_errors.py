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
    ("side-effect", "if n < 0:; \t«raise ValueError(1)»; return x"),
    ("value-as-condition", "assert «n > 0»; return x"),
    ("type-mismatch", "return «x + np.ones(4, 'f')»"),
    ("type-mismatch", "return «op.MatMul(x, np.ones((4, 2), 'f'))»"),
    ("type-mismatch", "k = n if n > 0 else 7; return «k / 2»"),
    ("type-mismatch", "k = 7; if n:; \tk = n; return «(k + 1) / len(x)»"),
    ("type-mismatch", "k = 7; for i in range(n):; \tk += n; return «k / 2»"),
    ("type-mismatch", "k = n; for i in range(n):; \tn = «k / 2»; \tk = 7; return n"),
    ("type-mismatch", "return «2 ** min(n, -1)»"),
    ("type-mismatch", "k = x if n else 7; return «op.Div(k, 2)»"),
    ("type-mismatch", "k = n > 1 if n else True; return «~k»"),
    ("python-error", "return op.Relu(«y»)"),
    ("python-error", "return «x.sum»()"),
    ("python-error", "return «np.exp(x)»"),
    ("python-error", "«a, b» = x, x, x; return a"),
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


def test_a_failing_kernel_has_a_place():
    with pytest.raises(onnxsmith.OnnxsmithError, match="runtime-failed") as caught:
        function("return op.Reshape(x, [7])")(f32(1, 2, 3), i64(1))
    assert underlined(caught.value) == "op.Reshape(x, [7])"


def test_the_scripts_own_exception_is_left_alone():
    with pytest.raises(KeyError):
        function("if len(x) == 3:; \traise KeyError(1); return x").to_model_proto()
    with pytest.raises(KeyError):
        function("if n:; \traise KeyError(1); return x")(f32(1, 2, 3), i64(1))


def test_sizes_may_clash_in_a_branch_that_is_not_taken():
    model = function("return x + np.ones(4, 'f') if n else x").to_model_proto()
    assert model.graph.node[-1].op_type == "If"


@pytest.mark.parametrize(
    "options", [{"opset_version": 999}, {"io_types": float}, {"input_types": FLOAT}]
)
def test_wrong_model_options(options):
    with pytest.raises(ScriptError, match="bad-signature"):
        function("return -x").to_model_proto(**options)


def test_a_mistake_in_a_model_builder_has_a_place():
    code = "with onnxsmith.ModelBuilder() as b:\n    y = b.input('x', FLOAT) + b.input('n', INT64)"
    with pytest.raises(onnxsmith.BuildError) as caught:
        run_cell(code, "<mistake>", {"onnxsmith": onnxsmith, "FLOAT": FLOAT, "INT64": INT64})
    assert underlined(caught.value) == "b.input('x', FLOAT) + b.input('n', INT64)"
