import numpy as np
import pytest
from rule_kit import assert_declines, assert_rewrites, op_types

from onnxsmith.optimizer.fusions import STANDARD

LOWEST = float(np.finfo(np.float32).min)
CONSTANTS = f"""float scale = {{0.5}}, float zero = {{0}}, float lowest = {{{LOWEST!r}}},
    float never = {{-inf}}, float rarely = {{-10000}}, float cap = {{2}}, float minus = {{-1}}"""
SCORES = "t = Transpose<perm=[0, 1, 3, 2]>(k)  p = MatMul(q, t)  s = Mul(p, scale) "
PLAIN = "w = Softmax(m)  y = MatMul(w, v)"
GUARDED = "u = Softmax(m)  nan = IsNaN(u)  w = Where(nan, zero, u)  y = MatMul(w, v)"
QKV = "float[n, 2, i, 4] q, float[n, 2, j, 4] k, float[n, 2, j, 6] v"


def graph(body, inputs="", qkv=QKV, y="float[n, 2, i, 6] y", more=""):
    return f"({qkv}{inputs}) => ({y}) <{CONSTANTS}{more}> {{ {body} }}"


def fused(text, **options):
    model = assert_rewrites(STANDARD, text, None, **options)
    assert "Attention" in op_types(model) and not {"Softmax", "MatMul"} & set(op_types(model))
    return model


def with_empty_rows(shape):
    """Which keys each query keeps. The first batch item keeps none."""
    keep = np.random.default_rng(0).random(shape) < 0.6
    keep[0] = False
    return keep


@pytest.mark.parametrize(
    "scores",
    [
        SCORES.replace(" s =", " m ="),
        "t = Transpose<perm=[0, 1, 3, 2]>(k)  p = MatMul(q, t)  m = Div(p, cap)",
        "t = Transpose<perm=[0, 1, 3, 2]>(k)  p = Mul(scale, q)  m = MatMul(p, t)",
    ],
)
def test_without_a_mask(scores):
    text = graph(f"{scores} {PLAIN}")
    assert_rewrites(STANDARD, text, "{ y = Attention<scale=0.5>(q, k, v) }")
    assert_declines(STANDARD, text, opset=22)


@pytest.mark.parametrize("opset", [23, 25])
@pytest.mark.parametrize("ending", [PLAIN, GUARDED])
@pytest.mark.parametrize("fill", ["lowest", "never"])
@pytest.mark.parametrize(
    "masking",
    [
        "bias = Where(keep, zero, {})  m = Add(s, bias) ",
        "m = Where(keep, s, {}) ",
        "drop = Not(keep)  m = Where(drop, {}, s) ",
    ],
)
def test_fully_masked_rows_stay_as_they_were(masking, fill, ending, opset):
    text = graph(SCORES + masking.format(fill) + ending, ", bool[n, 1, i, j] keep")
    fused(text, feeds={"keep": with_empty_rows((3, 1, 5, 2))}, opset=opset)


@pytest.mark.parametrize("opset", [23, 25])
@pytest.mark.parametrize("ending", [PLAIN, GUARDED])
@pytest.mark.parametrize("shape", ["n, 1, 1, j", "n, 2, i, j", "i, j", "j", "2, i, 1"])
def test_a_mask_that_may_hold_anything(shape, ending, opset):
    sizes = [{"n": 3, "i": 5, "j": 2}.get(size) or int(size) for size in shape.split(", ")]
    keep = with_empty_rows(sizes)
    masks = [np.where(keep, 0.5, fill).astype("f") for fill in (-np.inf, LOWEST, -3)]
    masks.append(np.where(keep, LOWEST, -np.inf).astype("f"))
    text = graph(f"{SCORES} m = Add(bias, s) {ending}", f", float[{shape}] bias")
    fused(text, feeds=[{"bias": mask} for mask in masks], opset=opset)


def test_an_ordinary_mask_costs_no_nodes():
    body = f"{SCORES} bias = Where(keep, zero, minus)  m = Add(s, bias) {PLAIN}"
    assert op_types(fused(graph(body, ", bool[i, j] keep"))) == ["Where", "Attention"]


def test_a_position_bias_joins_the_mask():
    body = f"{SCORES} b = Add(s, bias)  pad = Where(keep, zero, lowest)  m = Add(b, pad) {PLAIN}"
    text = graph(body, ", float[1, 2, i, j] bias, bool[n, 1, 1, j] keep")
    fused(text, feeds={"keep": with_empty_rows((3, 1, 1, 2))})


@pytest.mark.parametrize(
    "ending", [f"m = Where(keep, s, never) {PLAIN}", GUARDED.replace("(m)", "(s)")]
)
def test_nan_scores_of_padding_stay_hidden(ending):
    def text(divisor):
        scores = SCORES.replace("(k)", "(unit)")
        norm = "size = ReduceL2(k, last)  safe = Max(size, scale)"
        body = f"{norm}  unit = Div(k, {divisor}) {scores} {ending}"
        return graph(body, ", bool[i, j] keep", more=", int64[1] last = {-1}")

    assert_declines(STANDARD, text("size"))
    fused(text("safe"))


def test_soft_cap():
    body = f"{SCORES} d = Div(s, cap)  h = Tanh(d)  m = Mul(h, cap) {PLAIN}"
    assert_rewrites(STANDARD, graph(body), "{ y = Attention<scale=0.5, softcap=2.0>(q, k, v) }")


def half(body, inputs=""):
    ending = "f = Cast<to=1>(m)  u = Softmax(f)  w = Cast<to=10>(u)  y = MatMul(w, v)"
    signature = f"({QKV}{inputs}) => (float[n, 2, i, 6] y)".replace("float", "float16")
    return f"{signature} {{ t = Transpose<perm=[0, 1, 3, 2]>(k) {body} {ending} }}"


def test_half_precision():
    after = "{ y = Attention<scale=1.0, softmax_precision=1>(q, k, v) }"
    assert_rewrites(STANDARD, half("m = MatMul(q, t)"), after, tolerance=5e-3)
    assert_declines(STANDARD, half("s = MatMul(q, t)  m = Add(s, bias)", ", float[i, j] bias"))


def test_one_key_head_for_all_queries():
    fused(graph(SCORES + PLAIN.replace("(m)", "(s)"), qkv=QKV.replace("2, j", "1, j")))


@pytest.mark.parametrize(
    "text",
    [
        graph(f"{SCORES} m = Where(keep, s, rarely) {PLAIN}", ", bool[i, j] keep"),
        graph(f"{SCORES} m = Add(s, bias) {PLAIN}", ", float[other, 1, i, j] bias"),
        graph(f"{SCORES} w = Softmax<axis=2>(s)  y = MatMul(w, v)"),
        graph(SCORES.replace("scale", "minus") + PLAIN.replace("(m)", "(s)")),
        graph(SCORES.replace("scale", "given") + PLAIN.replace("(m)", "(s)"), ", float given"),
        graph(SCORES + PLAIN.replace("(m)", "(s)"), qkv=QKV.replace("n, 2, j", "1, 2, j")),
        graph(SCORES + PLAIN.replace("(m)", "(s)"), y="float[n, 2, i, 6] y, float[n, 2, i, j] w"),
    ],
)
def test_near_misses(text):
    assert_declines(STANDARD, text)


def grouped(axis, expanded):
    repeat = "{0}1 = Unsqueeze({0}, axis)  {0}2 = Expand({0}1, wide)  {0}3 = Reshape({0}2, merged) "
    return graph(
        repeat.format("k") + repeat.format("v") + "y = Attention<is_causal=1>(q, k3, v3)",
        qkv="float[2, 6, 5, 4] q, float[2, 2, 5, 4] k, float[2, 2, 5, 4] v",
        y="float[2, 6, 5, 4] y",
        more=f""", int64[1] axis = {{{axis}}}, int64[5] wide = {{2, {expanded}, 5, 4}},
            int64[4] merged = {{2, 6, 5, 4}}""",
    )


def test_grouped_query():
    assert_rewrites(STANDARD, grouped(2, "2, 3"), "{ y = Attention<is_causal=1>(q, k, v) }")
    assert_declines(STANDARD, grouped(1, "3, 2"))


def test_keys_transposed_with_batch_and_heads_merged():
    text = """(float[2, 3, 5, 4] x) => (float[2, 3, 4, 5] y)
        <int64[3] flat = {-1, %s}, int64[4] full = {2, 3, 4, 5}> {
        a = Reshape(x, flat)  b = Transpose<perm=[0, 2, 1]>(a)  y = Reshape(b, full) }"""
    assert_rewrites(STANDARD, text % "5, 4", "{ y = Transpose<perm=[0, 1, 3, 2]>(x) }")
    assert_declines(STANDARD, text % "4, 5")
