import numpy as np
import pytest
from rule_kit import parse

from onnxsmith import ir, ops
from onnxsmith import rewriter as rw
from onnxsmith.ops import op

TEXT = """(float[n, 4] x, float[?, 4] u, float[?, 4] w, float given) => (float[n, 4] y)
    <float given = {1}, float[1, 1] half = {0.5}, int64[2] pair = {2, 3}, int32[2] short = {2, 3},
     int8[2] levels = {1, 2}, float step = {0.1}, int64[2] huge = {100000, 100000}> {
    whole = Add(half, half)  soft = Softmax(half)  noise = RandomUniformLike(half)
    louder = Add(noise, half)  moved = Add(given, half)  width = Shape<start=1>(x)  size = Shape(x)
    weight = DequantizeLinear(levels, step)  text = Constant<value_strings=["a", "b"]>()
    vast = ConstantOfShape(huge)  y = Relu(x) }"""


@pytest.fixture(scope="module")
def v():
    graph = ops.infer_shapes(parse(TEXT)).graph
    values = [*graph.inputs, *graph.initializers, *(node.outputs[0] for node in graph)]
    return {value.name: value for value in values}


def test_constants_are_folded_on_demand(v):
    assert rw.constant_array(v["whole"]).tolist() == [[1.0]]
    assert rw.constant_array(v["text"]).tolist() == ["a", "b"]
    assert rw.int_list(v["width"]) == [4]
    assert rw.constant_array(v["soft"], {"": 23}).tolist() == [[1.0]]
    assert v["whole"].const_value is None


@pytest.mark.parametrize("name", ["x", "y", "given", "moved", "louder", "size", "weight", "vast"])
def test_what_is_no_constant(v, name):
    assert rw.constant_tensor(v[name], {"": 23}) is None


def test_missing_data_is_no_constant():
    value = ir.constant([1.0])
    value.const_value.available = False
    assert rw.constant_tensor(value) is rw.single_element(value) is rw.constant_array(None) is None


def test_single_element(v):
    found = [rw.single_element(v["half"], rank) for rank in (None, 2, (0, 2), 0, (0, 1))]
    assert found == [0.5, 0.5, 0.5, None, None]
    assert rw.single_element(v["pair"]) is None


def test_scalar_tests(v):
    assert rw.is_scalar(v["step"], 0.1) and not rw.is_scalar(v["step"], 0.1000001)
    assert rw.is_scalar(v["step"], 0.101, rtol=0.02) and not rw.is_scalar(v["step"], 0.2, rtol=0.02)
    assert rw.is_scalar(v["half"], lambda x: x < 1) and not rw.is_scalar(v["half"], 0.5, rank=0)
    assert not rw.is_scalar(ir.constant(1e-8), 0) and not rw.is_scalar(v["given"], 1)
    assert not rw.is_scalar(ir.constant(np.float16(0)), 1e-9)
    assert not rw.is_scalar(ir.constant(np.float16("inf")), 1e9)


def test_int_lists(v):
    assert rw.is_int_list(v["pair"], (2, 3)) and not rw.is_int_list(v["pair"], [2])
    assert not rw.is_int_list(v["short"], [2, 3]) and not rw.is_int_list(ir.constant(2), [2])


def test_shapes(v):
    assert rw.has_rank(v["x"], 2) and not rw.has_rank(v["x"], 1) and not rw.has_rank(None, 0)
    assert [rw.get_dim(v["x"], axis) for axis in (1, -1, 2, -3)] == [4, 4, None, None]
    assert rw.same_shape(v["x"], v["y"]) and rw.same_dim(rw.get_dim(v["x"], 0), v["y"].shape[0])
    assert not rw.same_shape(v["u"], v["w"]) and not rw.same_shape((None, 4), (None, 4))
    assert not rw.same_dim(None, None) and not rw.same_shape(ir.Value(), ir.Value())


CHAIN = """(float[2] x) => (float[2] y) <float k = {3}> {
    a = Exp(x)  b = Mul(a, k)  c = LeakyRelu<alpha=0.5>(b)  [last] y = Add(c, a) }"""


def test_slices_are_shown_in_graph_order():
    first, second, third, last = parse(CHAIN).graph.nodes()
    assert rw.backward_slice(last, 1) == [last, third, first]
    assert rw.forward_slice(first.inputs[0], 0) == [first]
    assert rw.forward_slice(second, 5) == [second, third, last]
    lines = rw.format_nodes([last, third, first]).split("\n")
    assert [line.split(" = ")[1].split("(")[0] for line in lines] == ["Exp", "LeakyRelu", "Add"]
    assert "alpha=0.5" in lines[1]


@pytest.mark.parametrize(
    ("pattern", "reason", "op_type"),
    [
        (lambda x: op.Tanh(x), "there is no Tanh node", None),
        (lambda x: op.Exp(x) * 2, "%k (the constant 3.0) should be the constant 2", "Mul"),
        (lambda x: op.Log(x) * 3, "should be from Log", "Mul"),
        (lambda x, z: op.LeakyRelu(x) + z, "alpha=0.5, which the pattern lacks", "LeakyRelu"),
        (lambda x: op.LeakyRelu(x, alpha=0.5) + x, "x is both %b (from Mul) and %a", "Add"),
        (lambda x: op.Exp(x) * 3, "%a (from Exp) is also read outside", "Mul"),
        (lambda x: op.Exp(x), "too small", "Exp"),
    ],
)
def test_why_not_gives_the_nearest_miss(pattern, reason, op_type):
    @rw.rule(pattern, exclusive=True)
    def picky(match):
        return match.decline("too small")

    miss = rw.why_not(parse(CHAIN), picky)
    assert reason in str(miss) and str(miss).startswith("picky does not apply")
    assert (miss.node and miss.node.op_type) == op_type


def test_why_not_changes_nothing_and_can_look_at_one_place():
    @rw.rule(lambda a, b: a + b)
    def to_sum(a, b):
        return op.Sum(a, b)

    model = parse(CHAIN)
    before = ir.to_text(model)
    assert rw.why_not(model, to_sum) is rw.why_not(model, to_sum, at="last") is None
    assert "no Add node at 'b'" in rw.why_not(model, to_sum, at="b").reason
    assert ir.to_text(model) == before
