import json

import ml_dtypes
import numpy as np
import pytest
from typer.testing import CliRunner

import onnxsmith
from onnxsmith import VerificationError, ir, ops
from onnxsmith.cli import app
from onnxsmith.optimizer import fusions
from onnxsmith.verifier import bisect_optimizer, generate_inputs, measure_drift
from onnxsmith.verifier.archives import write_arrays


def parse(text):
    return ir.parse(f'<ir_version: 10, opset_import: ["" : 20]> g {text}')


def chain(length, wrong=None):
    steps = (f"v{i + 1} = {'Abs' if i == wrong else 'Neg'}(v{i})" for i in range(length))
    return parse(f"(float[n, 4] v0) => (float[n, 4] v{length}) {{ {' '.join(steps)} }}")


TEXT = """(int64[batch, seq] ids, int64[batch, "past + seq"] keep, float[batch, past] cache)
    => (float[batch, seq, 1] y, float[batch, ?] z) <float[3, 1] table = {1, 2, 3}> {
    copy = Identity(ids)  y = Gather(table, copy)  z = Cast <to = 1> (keep) }"""


def test_generated_inputs_are_valid_and_vary_in_size():
    sets = [feeds for _, feeds in generate_inputs(parse(TEXT))][:3]
    assert [feeds["ids"].shape for feeds in sets] == [(2, 5), (1, 1), (3, 16)]
    for feeds in sets:
        assert set(feeds["ids"].flat) <= {0, 1, 2} and feeds["keep"][:, 0].all()
        assert feeds["keep"].shape[1] == feeds["ids"].shape[1] + feeds["cache"].shape[1]
    assert set(sets[2]["ids"].flat) == {0, 1, 2} and set(sets[2]["keep"].flat) == {0, 1}
    assert next(generate_inputs(parse(TEXT), {"seq": 9}))[1]["ids"].shape == (2, 9)


def test_a_model_equals_itself_in_every_form(tmp_path):
    model = parse(TEXT)
    before = ir.to_text(model)
    ir.save(model, tmp_path / "a.onnx")
    assert len(onnxsmith.compare(model, tmp_path / "a.onnx").compared) == 3
    assert onnxsmith.compare(ir.to_proto(model), model)
    assert ir.to_text(model) == before


def test_sizes_that_the_reference_rejects_are_skipped():
    model = parse("(float[b, n] x, float[b, m] y) => (float[b, n] z) { z = Add(x, y) }")
    result = onnxsmith.compare(model, model)
    assert result and len(result.compared) == 3 and result.trials[0].skipped


def test_a_fault_at_one_size_only():
    head = "(float[n, 4] x) => (float[?, ?] y)"
    result = onnxsmith.compare(
        parse(head + "{ y = Identity(x) }"), parse(head + "{ y = Squeeze(x) }")
    )
    assert [trial.ok for trial in result.trials] == [True, False, True]


def test_the_first_differing_value_takes_few_runs(monkeypatch, tmp_path):
    runs = []
    monkeypatch.setattr(
        ops.Session, "run", lambda *a, run=ops.Session.run: runs.append(1) or run(*a)
    )
    result = onnxsmith.compare(chain(2000), chain(2000, wrong=1234), artifacts_dir=tmp_path)
    assert result.first_difference.name == "v1235" and len(runs) < 25
    pair = [ir.load(result.reproducer / f"{name}.onnx") for name in ("reference", "candidate")]
    assert [[node.op_type for node in model.graph] for model in pair] == [["Neg"], ["Abs"]]
    assert not onnxsmith.compare(*pair, result.reproducer / "inputs.npz")


def test_a_harmless_inner_difference_is_not_blamed():
    text = "(float[8] x) => (float[8] y) {{ a = {}(x)  b = Abs(a)  c = {}(b)  y = Neg(c) }}"
    result = onnxsmith.compare(
        parse(text.format("Neg", "Sin")), parse(text.format("Identity", "Cos"))
    )
    assert result.first_difference.name == "c"


def test_numbered_names_do_not_pair_unrelated_values():
    head = "(float[3, 4] x) => (float[4] y) <int64 i = {0}, int64 j = {1}>"
    reference = parse(
        head
        + """{ gather = Gather(x, i)  gather_1 = Gather(x, j)
        sin = Sin(gather_1)  neg = Neg(sin)  y = Sub(gather, neg) }"""
    )
    candidate = parse(
        head
        + """{ gather = Gather(x, j)  gather_1 = Gather(x, i)
        val_3 = Sin(gather)  neg = Abs(val_3)  y = Sub(gather_1, neg) }"""
    )
    result = onnxsmith.compare(reference, candidate)
    assert [(layer.name, layer.ok) for layer in result.layers if layer.name != "y"] == [
        ("gather", True),
        ("gather_1", True),
        ("val_3", True),
        ("neg", False),
    ]


def test_values_pair_by_module_across_a_fusion():
    def model(text, *modules):
        made = parse(f"(float[n, 4] x) => (float[n, 4] y) {{ {text} }}")
        for node, module in zip(made.graph, modules):
            node.name = f"{module}/{node.op_type}"
        return made

    text = "v1 = Neg(x)  v2 = Neg(v1)  v3 = Relu(v2)  v4 = Exp(v3)  v5 = Sin(v4)  y = Neg(v5)"
    reference = model(text, "a", "a", "a", "b", "c", "d")
    candidate = model("v1 = Relu(x)  v2 = Cos(v1)  v3 = Sin(v2)  y = Neg(v3)", "a", "b", "c", "d")
    assert onnxsmith.compare(reference, candidate).first_difference.name == "v2"


def test_mapped_outputs_with_cosine_and_labels():
    first = parse("(float[2, 2] x) => (float[2, 2] a, float[2, 2] b) { a = Neg(x) b = Abs(x) }")
    second = parse("(float[2, 2] x) => (float[2, 2] c) { c = Relu(x) }")
    with pytest.raises(VerificationError, match="--output"):
        onnxsmith.compare(first, second)
    feeds = {"x": np.float32([[-4, 3], [0, 0]])}
    (found,) = onnxsmith.compare(first, second, feeds, outputs={"b": "c"}).trials[0].outputs
    assert (found.name, found.ok, found.label_agreement) == ("b", False, 0.5)
    assert found.cosine == pytest.approx(3 / 5)


@pytest.mark.parametrize(
    "condition",
    [
        "c = Equal(rate, k)",
        "n = Size(x)  c = Equal(n, m)",
        "n = Size(x)  a = Equal(n, m)  b = Equal(rate, k)  c = And(a, b)",
        "top = ReduceMax <keepdims = 0> (x)  c = Greater(top, t)",
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_generated_inputs_take_each_side(condition, nested):
    def model(rare):
        body = f"""{condition}  z = If(c) <then_branch = a () => (float[?] p) {{ p = {rare}(x) }},
            else_branch = b () => (float[?] q) {{ q = Neg(x) }}>"""
        if nested:
            body = f"""o = Equal(mode, m)
                y = If(o) <then_branch = c () => (float[?] z) {{ {body} }},
                else_branch = d () => (float[?] r) {{ r = Abs(x) }}>"""
        return parse(f"""(float[n] x, int64 rate, int64 mode) => (float[?] {"y" if nested else "z"})
            <int64 k = {{16000}}, int64 m = {{37}}, float t = {{50.0}}> {{ {body} }}""")

    same = onnxsmith.compare(model("Sin"), model("Sin"))
    assert same and not same.notes
    assert onnxsmith.compare(model("Sin"), model("Cos")).mismatch


def test_a_side_that_nothing_takes_is_named():
    model = parse("""(float[n] x) => (float[?] y) { n = Size(x)  c = Less(n, n)
        y = If(c) <then_branch = a () => (float[?] p) { p = Abs(x) },
            else_branch = b () => (float[?] q) { q = Neg(x) }> }""")
    assert "no input took 1 of 2 If sides" in str(onnxsmith.compare(model, model))


def test_names_pair_before_positions(tmp_path):
    first = parse(
        "(float[2] a, float[2] b) => (float[2] d, float[2] e) { d = Sub(a, b) e = Neg(a) }"
    )
    text = "(float[2] b, float[2] p) => (float[2] q, float[2] d) {{ d = Sub(p, b) q = {}(p) }}"
    assert onnxsmith.compare(first, parse(text.format("Neg")))
    assert not onnxsmith.compare(first, parse(text.format("Exp")), artifacts_dir=tmp_path)


def test_random_outputs_are_compared_on_the_same_numbers():
    text = """(float[n] x) => (float[?] y, float[n] z) {{
        r = RandomNormalLike(x)  y = Concat <axis = 0> ({})  z = {}(x) }}"""
    reference = parse(text.format("r", "Neg"))
    assert onnxsmith.compare(reference, reference)
    assert onnxsmith.compare(reference, parse(text.format("x", "Neg"))).mismatch
    assert not onnxsmith.compare(reference, parse(text.format("r, r", "Neg")))
    assert not onnxsmith.compare(reference, parse(text.format("r", "Exp")))


@pytest.mark.parametrize("opset", [12, 20])
@pytest.mark.parametrize(
    "draw",
    [
        "r = RandomUniform <shape = [3, 4], low = 2.0, high = 3.0> ()",
        "r = RandomNormalLike <scale = 2.0> (x)",
        "p = Constant <value_float = 0.3> ()"
        " t = Constant <value = bool {1}> () r = Dropout(x, p, t)",
        "i = Multinomial <sample_size = 4> (x) r = Cast <to = 1> (i)",
    ],
)
def test_a_silent_copy_of_a_random_model_differs(draw, opset):
    def model(last):
        body = f"(float[3, 4] x) => (float[3, 4] y) {{ {draw} y = {last}(r, r) }}"
        return ir.parse(f'<ir_version: 8, opset_import: ["" : {opset}]> g {body}')

    assert onnxsmith.compare(model("Add"), model("Add"))
    assert onnxsmith.compare(model("Add"), model("Sub")).mismatch
    with pytest.raises(VerificationError, match="too far"):
        measure_drift(model("Add"), model("Sub"), "int4")


def test_near_ties_excuse_only_the_order():
    text = """(float[300] x, float[300, 4] b) => (float[300, 4] y)
        <int64[1] k = {{300}}, float c = {{3.0}}, float d = {{{}}}> {{
        {}  v, i = TopK(s, k)  moved = Add(b, d)  y = Gather(moved, i) }}"""
    random = np.random.default_rng(0)
    feeds = {"x": 1 + random.random(300, np.float32) * 1e-5, "b": random.random((300, 4), "f")}
    reference, other = (
        parse(text.format(1, "s = Sqrt(x)")),
        "r = Sqrt(x) t = Add(r, c) s = Sub(t, c)",
    )
    assert "in steps" in str(onnxsmith.compare(reference, parse(text.format(1, other)), feeds))
    assert onnxsmith.compare(reference, parse(text.format(1.01, other)), feeds).mismatch


def test_an_offset_hides_nothing():
    text = "(float[8] x) => (float[8] y) <float c = {{1e5}}> {{ s = {}(x)  y = Add(s, c) }}"
    assert onnxsmith.compare(parse(text.format("Sin")), parse(text.format("Cos"))).mismatch


def test_an_output_that_is_always_empty_is_inconclusive():
    model = parse("""(float[n] x) => (float[?] y) <float c = {99.0}> {
        keep = Greater(x, c)  y = Compress(x, keep) }""")
    with pytest.warns(UserWarning, match="inconclusive"):
        result = onnxsmith.compare(model, model)
    assert not result and str(result).startswith("inconclusive")
    assert onnxsmith.compare(model, model, {"x": np.float32([100])})


@pytest.mark.parametrize(
    ("kind", "array"),
    [("bfloat16", np.ones(1, ml_dtypes.bfloat16)), ("string", np.array(["é"], object))],
)
def test_npz_inputs_keep_odd_names_and_types(tmp_path, kind, array):
    model = parse(f"({kind}[1] file) => ({kind}[1] y) {{ y = Identity(file) }}")
    write_arrays(tmp_path / "in.npz", {"file": array})
    assert onnxsmith.compare(model, model, tmp_path / "in.npz")
    assert onnxsmith.compare(model, model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": {"other": np.zeros(1)}}, "the model takes"),
        ({"inputs": {"v0": np.zeros((1, 4))}}, "was rejected"),
        ({"inputs": [np.zeros(1)]}, "not f64"),
        ({"inputs": []}, "no inputs"),
        ({"inputs": __file__}, "cannot read arrays"),
        ({"sizes": {"m": 1}}, "the dynamic axes are"),
        ({"sizes": {"n": 2**40}}, "the limit is"),
        ({"rtol": float("nan")}, "0 or more"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(VerificationError, match=message):
        onnxsmith.compare(chain(1), chain(1), **options)


def test_bisecting_names_the_rule(monkeypatch):
    model = parse("""(float[4] x) => (float[4] y) {
        a = Identity(x)  b = Identity(a)  c = Sin(b)  d = Identity(c)  y = Exp(d) }""")

    def is_right(candidate):
        return bool(onnxsmith.compare(model, candidate))

    @onnxsmith.rule(lambda x: ops.op.Sin(x))
    def small_angle(x):
        return x

    assert bisect_optimizer(model, is_right) is None
    monkeypatch.setattr(fusions, "STANDARD", [*fusions.STANDARD, small_angle])
    culprit = bisect_optimizer(model, is_right)
    assert (culprit.rule, culprit.definition.file) == ("small_angle", __file__)
    assert is_right(culprit.before) and not is_right(culprit.after)


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ir.save(chain(3), "a.onnx")
    ir.save(chain(3, wrong=1), "b.onnx")
    np.savez("in.npz", v0=np.ones((1, 4), np.float32))
    run = CliRunner().invoke
    same = run(app, ["compare", "a.onnx", "a.onnx", "--size", "n=7"])
    assert same.exit_code == 0 and "f32[7, 4]" in same.output and "verified on 3" in same.output
    differ = run(app, ["compare", "a.onnx", "b.onnx", "--report", "r.sarif"])
    assert differ.exit_code == 1 and "first value that differs: 'v2'" in str(differ.exception)
    (found,) = json.loads((tmp_path / "r.sarif").read_text())["runs"][0]["results"]
    assert found["ruleId"] == "models-differ"
    assert found["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "b.onnx"
    assert run(app, ["compare", "a.onnx", "b.onnx", "--output", "v1"]).exit_code == 0
    assert run(app, ["compare", "a.onnx", "b.onnx", "--output", "v1=absent"]).exit_code == 2
    absent = run(app, ["compare", "absent.onnx", "none.onnx", "--report", "r.sarif"])
    assert absent.exit_code == 2 and "absent.onnx" in absent.output
    (found,) = json.loads((tmp_path / "r.sarif").read_text())["runs"][0]["results"]
    assert found["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "r.sarif"
    assert run(app, ["compare", "a.onnx", "b.onnx", "--inputs", "in.npz"]).exit_code == 0
    assert run(app, ["compare", "a.onnx", "b.onnx", "--atol", "100"]).exit_code == 0
    assert run(app, ["compare", "a.onnx", "b.onnx", "--size", "n"]).exit_code == 2


def test_an_output_of_another_float_type_differs_and_is_measured():
    wide = parse("(float[64] x) => (float[64] y) { y = Tanh(x) }")
    half = parse("(float[64] x) => (float16[64] y) { t = Tanh(x)  y = Cast<to = 10>(t) }")
    (found,) = onnxsmith.compare(wide, half).mismatch.outputs
    assert "f16" in found.problem and 0 < found.max_abs <= 2**-11 and found.cosine > 0.9999
