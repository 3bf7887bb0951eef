"""Activations, norms and rotary embeddings."""

import pytest
from rule_kit import assert_declines, assert_rewrites

import onnxsmith
from onnxsmith.optimizer.fusions import STANDARD

NUMBERS = {
    "half": 0.5,
    "one": 1,
    "two": 2,
    "three": 3,
    "six": 6,
    "zero": 0,
    "minus_half": -0.5,
    "root2": 1.4142135,
    "over_root2": 0.70710678,
    "c": 0.044715,
    "s": 0.7978845608,
    "rough": 0.7978,
    "quick": 1.702,
    "eps": 0.001,
}


def graph(body, x="n, 2, 4", inputs="", y=None, dtype="float", more=""):
    """A graph from x to y, which can use `NUMBERS` and a few lists of axes."""
    constants = [f"float {name} = {{{number}}}" for name, number in NUMBERS.items()]
    if dtype == "double":
        constants = [text.replace("float", dtype) for text in constants]
    constants += ["int64[1] last = {-1}", "int64[1] middle = {1}", "int64[2] both = {2, 1}"]
    signature = f"({dtype}[{x}] x{inputs}) => ({y or f'{dtype}[{x}] y'})"
    return f"{signature} <{', '.join(constants)}{more}> {{ {body} }}"


ERF = "e = Erf(a)  g = Add(e, one) "
TANH = "t = Tanh(u)  g = Add(one, t)  h = Mul(x, half)  y = Mul(h, g)"
CUBIC = "q = Mul(p, c)  r = Add(x, q)  u = Mul(r, s) " + TANH
ACTIVATIONS = [
    (f"a = Div(x, root2) {ERF} m = Mul(x, g)  y = Mul(m, half)", "Gelu", 20),
    (f"a = Div(x, root2) {ERF} m = Mul(half, g)  y = Mul(x, m)", "Gelu", 20),
    (f"a = Mul(over_root2, x) {ERF} m = Div(x, two)  y = Mul(g, m)", "Gelu", 20),
    (f"p = Pow(x, three) {CUBIC}", 'Gelu<approximate="tanh">', 20),
    (f"o = Mul(x, x)  p = Mul(o, x) {CUBIC}", 'Gelu<approximate="tanh">', 20),
    (
        f"o = Mul(c, x)  p = Mul(o, x)  q = Add(one, p)  r = Mul(x, s)  u = Mul(r, q) {TANH}",
        'Gelu<approximate="tanh">',
        20,
    ),
    ("g = Sigmoid(x)  y = Mul(g, x)", "Swish", 24),
    ("a = Mul(quick, x)  g = Sigmoid(a)  y = Mul(x, g)", "Swish<alpha=1.702>", 24),
    ("g = HardSigmoid<alpha=0.16666667>(x)  y = Mul(x, g)", "HardSwish", 14),
    ("a = Add(x, three)  g = Clip(a, zero, six)  m = Mul(x, g)  y = Div(m, six)", "HardSwish", 14),
    ("p = Softplus(x)  g = Tanh(p)  y = Mul(x, g)", "Mish", 18),
]


@pytest.mark.parametrize(("body", "fused", "opset"), ACTIVATIONS)
def test_activations_fuse_where_the_opset_has_them(body, fused, opset):
    assert_rewrites(STANDARD, graph(body), f"{{ y = {fused}(x) }}", opset=opset)
    assert_declines(STANDARD, graph(body), opset=opset - 1)


@pytest.mark.parametrize(
    "text",
    [
        graph(f"a = Div(x, quick) {ERF} m = Mul(x, g)  y = Mul(m, half)"),
        graph(f"a = Div(x, root2) {ERF} m = Mul(a, g)  y = Mul(m, half)"),
        graph(ACTIVATIONS[0][0], y="float[n, 2, 4] y, float[n, 2, 4] e"),
        graph(f"p = Pow(x, two) {CUBIC}"),
        graph(f"p = Pow(x, three) {CUBIC.replace('r, s', 'r, rough')}"),
        graph("g = Sigmoid(x)  y = Mul(g, x)", dtype="double"),
        graph("a = Mul(k, x)  g = Sigmoid(a)  y = Mul(x, g)", inputs=", float k"),
        graph("g = HardSigmoid(x)  y = Mul(x, g)"),
        graph("p = Softsign(x)  g = Tanh(p)  y = Mul(x, g)"),
    ],
)
def test_activation_near_misses(text):
    assert_declines(STANDARD, text, opset=24)


def over_rms(x, y, axes="last", root="r = Sqrt(e)  {y} = Div({x}, r)"):
    mean = f"p = Pow({x}, two)  v = ReduceMean(p, {axes})  e = Add(v, eps) "
    return mean + root.format(x=x, y=y)


CENTRED = "m = ReduceMean(x, last)  d = Sub(x, m) "
AFFINE = ", float[4] w, float[4] b"
ROOTS = [
    "r = Sqrt(e)  {y} = Div({x}, r)",
    "r = Sqrt(e)  i = Reciprocal(r)  {y} = Mul({x}, i)",
    "r = Sqrt(e)  i = Div(one, r)  {y} = Mul(i, {x})",
    "i = Pow(e, minus_half)  {y} = Mul({x}, i)",
]


@pytest.mark.parametrize("root", ROOTS)
def test_layer_norm(root):
    before = graph(
        CENTRED + over_rms("d", "z", root=root) + " t = Mul(z, w)  y = Add(b, t)", inputs=AFFINE
    )
    after = "{ y = LayerNormalization<axis=-1, epsilon=0.001>(x, w, b) }"
    assert_rewrites(STANDARD, before, after, opset=18)


def test_layer_norm_with_axes_as_attributes():
    body = (CENTRED + over_rms("d", "y")).replace(", last", "").replace("Mean", "Mean<axes=[2]>")
    assert_rewrites(STANDARD, graph(body), ["LayerNormalization"], opset=17)
    assert_declines(STANDARD, graph(body), opset=16)


@pytest.mark.parametrize("root", ROOTS)
def test_rms_norm(root):
    before = graph(over_rms("x", "z", root=root) + " y = Mul(w, z)", inputs=AFFINE)
    assert_rewrites(STANDARD, before, "{ y = RMSNormalization<axis=-1, epsilon=0.001>(x, w) }")


def test_norm_over_two_axes_without_a_scale():
    (node,) = assert_rewrites(
        STANDARD, graph(over_rms("x", "y", "both")), ["RMSNormalization"]
    ).graph
    assert node.attributes["axis"] == -2


def in_float32(to):
    return f"f = Cast<to=1>(x) {over_rms('f', 'z')} h = Cast<to={to}>(z) "


def test_norm_of_half_precision_in_float32():
    before = graph(in_float32(10) + "y = Mul(w, h)", inputs=", float16[4] w", dtype="float16")
    after = "{ y = RMSNormalization<axis=-1, epsilon=0.001>(x, w) }"
    assert_rewrites(STANDARD, before, after, tolerance=2e-3)
    wider = graph(in_float32(11) + "y = Neg(h)", dtype="float16", y="double[n, 2, 4] y")
    assert_rewrites(STANDARD, wider, ["Cast", "RMSNormalization", "Cast", "Neg"])


@pytest.mark.parametrize(
    "text",
    [
        graph(over_rms("x", "y", "middle")),
        graph(over_rms("x", "y"), dtype="double"),
        graph(over_rms("x", "y").replace("v, eps", "v, k"), inputs=", float k"),
        graph(over_rms("x", "y").replace("Mean", "Mean<keepdims=0>"), x="4, 4"),
        graph("z = RMSNormalization(x, w)  y = Mul(z, b)", inputs=AFFINE),
        graph("z = LayerNormalization(x, w, b)  y = Add(z, b)", inputs=AFFINE),
        graph("z = LayerNormalization(x, w)  y = Add(z, x)", inputs=AFFINE),
        graph("z = LayerNormalization(x, u)  y = Mul(z, x)", more=", float[4] u = {1, 1, 1, 1}"),
    ],
)
def test_norm_near_misses(text):
    assert_declines(STANDARD, text)


def test_bfloat16_keeps_its_casts():
    text = graph(in_float32(16) + "y = Identity(h)", dtype="bfloat16")
    assert_rewrites(
        STANDARD, text, ["Cast", "RMSNormalization", "Cast", "Identity"], tolerance=1e-2
    )


def test_a_mean_over_other_axes_is_no_layer_norm():
    assert_declines(
        STANDARD, graph(CENTRED.replace("last", "middle") + over_rms("d", "y")), opset=18
    )


BOUNDS = ", int64[1] i0 = {0}, int64[1] i1 = {1}, int64[1] i2 = {2}, int64[1] end = {99}"
TABLES = "t = Concat<axis=-1>(f, f)  cos = Cos(t)  sin = Sin(t) "
SLICES = "a = Slice(x, i0, i2, last)  b = Slice(x, i2, end, last) "
SPLIT = "a, b = Split<axis=3, num_outputs=2>(x) "
ROTATE = "m = Neg(b)  r = Concat<axis=-1>(m, a)  p = Mul(x, cos)  q = Mul(r, sin)  y = Add(p, q)"
HALVES = """cos = Cos(f)  sin = Sin(f)  ac = Mul(a, cos)  bs = Mul(b, sin)  bc = Mul(b, cos)
    sa = Mul(sin, a)  re = Sub(ac, bs)  im = Add(sa, bc)  y = Concat<axis=3>(re, im)"""


def rotary(body, angles="1, 1, s, 2", x="n, 3, s, 4"):
    return graph(body, x, f", float[{angles}] f", more=BOUNDS)


def assert_rotates(text):
    kinds = [node.op_type for node in assert_rewrites(STANDARD, text, None).graph]
    assert kinds.count("RotaryEmbedding") == 1 and not {"Neg", "Add"} & set(kinds)


@pytest.mark.parametrize("angles", ["1, 1, s, 2", "n, 1, s, 2", "1, s, 2", "s, 2", "2"])
@pytest.mark.parametrize(
    "body", [TABLES + SLICES + ROTATE, TABLES + SPLIT + ROTATE, SPLIT + HALVES]
)
def test_rotary(body, angles):
    assert_rotates(rotary(body, angles))


@pytest.mark.parametrize("angles", ["n, s, 1, 2", "s, 1, 2"])
def test_rotary_with_the_heads_after_the_sequence(angles):
    assert_rotates(rotary(TABLES + SLICES + ROTATE, angles, "n, s, 3, 4"))


def test_rotary_computes_half_a_table_once():
    tables = "t = Concat<axis=-1>(f, f)  whole = Cos(t)  cos = Mul(half, whole)  sin = Sin(t) "
    result = assert_rewrites(STANDARD, rotary(tables + SPLIT + ROTATE, "n, 1, s, 2"), None)
    assert not {"Concat", "Slice"} & {node.op_type for node in onnxsmith.optimize(result).graph}


def test_rotary_with_rows_of_a_stored_table():
    body = "cos = Gather(table, at)  sin = Mul(cos, half) " + SLICES + ROTATE
    table = BOUNDS + ", float[2, 4] table = {1, 2, 1, 2, 3, 4, 3, %s}"
    assert_rotates(graph(body, "n, 3, s, 4", ", int64[s] at", more=table % 4))
    assert_declines(STANDARD, graph(body, "n, 3, s, 4", ", int64[s] at", more=table % 5))


@pytest.mark.parametrize(
    "text",
    [
        rotary("cos = Cos(f)  sin = Sin(f) " + SLICES + ROTATE, "s, 4"),
        rotary(TABLES + SLICES + ROTATE, "1, 3, s, 2"),
        rotary(TABLES + SLICES + ROTATE, "other, 1, s, 2"),
        rotary(TABLES + SLICES.replace("i2", "i1") + ROTATE),
        rotary(TABLES + SPLIT.replace("a, b", "b, a") + ROTATE),
        rotary(SPLIT.replace("a, b", "b, a") + HALVES),
    ],
)
def test_rotary_near_misses(text):
    assert_declines(STANDARD, text)
