import numpy as np
import onnx
import pytest
from rule_kit import apply, assert_declines, assert_rewrites, op_types, parse, structure

from onnxsmith import RewriteError, ir
from onnxsmith.ops import Opset, op
from onnxsmith.rewriter import either, is_scalar, near, rewrite, rule

XY = "(float[n, 4] x) => (float[n, 4] y) "


@rule(lambda x, first, second: op.Transpose(op.Transpose(x, perm=first), perm=second))
def merge_transposes(x, first, second):
    return op.Transpose(x, perm=[first[axis] for axis in second])


@rule(lambda x: x * 2)
def double(x):
    return x + x


def seen_by(pattern, text, opset=23):
    """The bindings of each match of `pattern`, with values by name."""
    seen = []

    def plain(item):
        if isinstance(item, tuple):
            return tuple(map(plain, item))
        return item.name if isinstance(item, ir.Value) else item

    def spy(**variables):
        seen.append({name: plain(item) for name, item in variables.items()})

    apply(rule(pattern)(spy), text, opset)
    return seen


def test_attribute_variables():
    before = """(float[2, 3, 4] x) => (float[4, 3, 2] y) {
        t = Transpose<perm=[1, 0, 2]>(x)  y = Transpose<perm=[2, 0, 1]>(t) }"""
    assert_rewrites(merge_transposes, before, "{ y = Transpose<perm=[2, 1, 0]>(x) }")


def test_a_proto_is_left_alone():
    proto = ir.to_proto(parse(XY + "<float two = {2}> { y = Mul(x, two) }"))
    original = proto.SerializeToString()
    result = rewrite(proto, [double])
    assert isinstance(result, onnx.ModelProto) and proto.SerializeToString() == original
    assert [node.op_type for node in result.graph.node] == ["Add"]
    assert not result.graph.initializer


@pytest.mark.parametrize("body", ["y = Mul(x, two)", "y = Mul(two, x)"])
@pytest.mark.parametrize(
    "two",
    [
        "<float two = {2}> {",
        "<float[1, 1] two = {2}> {",
        "{ two = Constant<value_float=2.0>()",
        "<int64 k = {2}> { two = Cast<to=1>(k)",
    ],
)
def test_literals_and_commutative_operands(two, body):
    assert_rewrites(double, f"{XY}{two} {body} }}", "{ y = Add(x, x) }")


@pytest.mark.parametrize(
    "text",
    [
        XY + "<float two = {2.0000002}> { y = Mul(x, two) }",
        "(float[4] x) => (float[1, 4] y) <float[1, 1] two = {2}> { y = Mul(x, two) }",
        "(float[1] x) => (float[2] y) <float[2] two = {2, 2}> { y = Mul(x, two) }",
        "(float[4] x, float two) => (float[4] y) <float two = {2}> { y = Mul(x, two) }",
    ],
)
def test_literals_match_exactly(text):
    assert_declines(double, text)


def test_a_fraction_is_no_integer_and_minus_zero_no_zero():
    assert not seen_by(
        lambda x: x + 0.5, "(int64[2] x) => (int64[2] y) <int64 k = {0}> { y = Add(x, k) }"
    )
    assert not seen_by(lambda x: x / 0, XY + "<float k = {-0.0}> { y = Div(x, k) }")


def test_near_allows_rounding_only():
    text = XY + "<float k = {%r}> { y = Mul(x, k) }"
    one_step = float(np.nextafter(np.float32(0.7), np.float32(1)))
    assert seen_by(lambda x: x * near(0.7), text % one_step)
    assert not seen_by(lambda x: x * near(0.7), text % 0.70001)


def test_other_operators_do_not_commute():
    assert not seen_by(lambda x: x - 1, XY + "<float k = {1}> { y = Sub(k, x) }")


def test_a_declined_match_is_tried_the_other_way_round():
    @rule(lambda x, k: x + k)
    def add_three(x, k):
        return op.Sub(x, -3) if is_scalar(k, 3) else None

    before = XY + "<float k = {3}> { y = Add(k, x) }"
    assert_rewrites(add_three, before, "<float k = {-3}> { y = Sub(x, k) }")


def test_commuting_backtracks_through_earlier_choices():
    text = "(float[4] p, float[4] q) => (float[4] y) { t = Add(p, q)  y = Div(t, q) }"
    assert seen_by(lambda a, b: (a + b) / a, text) == [{"a": "q", "b": "p"}]


def test_a_variable_stands_for_one_value():
    text = "(float[4] p, float[4] q) => (float[4] y) { y = Sub(p, %s) }"
    assert seen_by(lambda a: a - a, text % "p") and not seen_by(lambda a: a - a, text % "q")


def test_unmentioned_attributes_must_have_their_defaults():
    pattern = lambda x: op.LeakyRelu(x)
    assert seen_by(pattern, XY + "{ y = LeakyRelu<alpha=0.01>(x) }")
    assert not seen_by(pattern, XY + "{ y = LeakyRelu<alpha=0.2>(x) }")
    assert not seen_by(lambda x: op.LeakyRelu(x, alpha=0.2), XY + "{ y = LeakyRelu(x) }")


def test_absent_attributes_bind_their_default_or_none():
    assert seen_by(lambda x, how: op.Gelu(x, approximate=how), XY + "{ y = Gelu(x) }") == [
        {"x": "x", "how": "none"}
    ]
    text = "(float[2, 2] x) => (float[2, 2] y) { y = Transpose(x) }"
    assert seen_by(lambda x, perm: op.Transpose(x, perm=perm), text) == [{"x": "x", "perm": None}]


def test_other_attributes():
    pattern = lambda x, beta, **rest: op.HardSigmoid(x, beta=beta, **rest)
    (found,) = seen_by(pattern, XY + "{ y = HardSigmoid<alpha=0.5, beta=0.25>(x) }")
    assert found == {"x": "x", "beta": 0.25, "rest": {"alpha": 0.5}}


def test_optional_inputs():
    text = XY + '<float k = {1}> { y = Clip(x, "", k) }'
    assert seen_by(lambda x, a, b: op.Clip(x, a, b), text) == [{"x": "x", "a": None, "b": "k"}]
    assert not seen_by(lambda x: op.Clip(x), text)
    assert not seen_by(lambda x, b: op.Clip(x, 0, b), text)
    assert seen_by(lambda x, b: op.Clip(x, either(0, None), b), text)


def test_variadic_inputs():
    text = "(float[1] p, float[1] q) => (float[3] y) { t = Neg(q)  y = Concat<axis=0>(p, q, t) }"
    found = seen_by(lambda last, *front: op.Concat(*front, -last, axis=0), text)
    assert found == [{"last": "q", "front": ("p", "q")}]
    assert not seen_by(lambda a, b: op.Concat(a, b, axis=0), text)


def test_alternatives():
    @rule(lambda x: op.Abs(op.Abs(x)), lambda x: op.Abs(either(op.Neg(x), x * -1)))
    def one_abs(x):
        return op.Abs(x)

    before = XY + "<float k = {-1}> { a = Mul(k, x)  b = Neg(a)  c = Abs(b)  y = Abs(c) }"
    assert_rewrites(one_abs, before, "{ y = Abs(x) }")


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (11, "{ t = Unsqueeze<axes=[0]>(x)  y = ReduceSum<axes=[0], keepdims=0>(t) }"),
        (18, "<int64[1] a = {0}> { t = Unsqueeze(x, a)  y = ReduceSum<keepdims=0>(t, a) }"),
    ],
)
@pytest.mark.parametrize("spelling", [op, Opset("", 18)])
def test_patterns_match_older_spellings(opset, body, spelling):
    @rule(lambda x, axes: spelling.ReduceSum(spelling.Unsqueeze(x, axes), axes, keepdims=0))
    def sum_of_one(x):
        return x

    assert_rewrites(sum_of_one, XY + body, ["Identity"], opset=opset)


def test_an_old_operator_of_another_meaning_does_not_match():
    text = "(float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Softmax<axis=1>(x) }"
    assert not seen_by(lambda x: op.Softmax(x, axis=1), text, opset=11)
    assert not seen_by(lambda x: Opset("", 11).Softmax(x, axis=1), text, opset=13)


def test_several_outputs_of_one_node():
    @rule(lambda x: op.Concat(*op.Split(x, axis=1, num_outputs=2), axis=1))
    def rejoin(x):
        return op.Abs(op.Sign(x)) * x

    split = XY + "{ a, b = Split<axis=1, num_outputs=2>(x)  y = Concat<axis=1>(%s) }"
    assert_rewrites(rejoin, split % "a, b", ["Sign", "Abs", "Mul"])
    assert_declines(rejoin, split % "b, a")


@rule(lambda x, a, b: (x + a, x - b))
def both_at_once(x, a, b):
    return op.Split(op.Sum(op.Concat(x, x, axis=0), op.Concat(a, -b, axis=0)), num_outputs=2)


def test_outputs_of_several_nodes_are_put_in_order():
    before = """(float[2] x, float[2] a) => (float[2] y, float[2] z) {
        s = Add(x, a)  y = Relu(s)  b = Exp(a)  z = Sub(x, b) }"""
    model = assert_rewrites(
        both_at_once, before, ["Concat", "Exp", "Neg", "Concat", "Sum", "Split", "Relu"]
    )
    assert [value.name for value in model.graph.outputs] == ["y", "z"]


def test_an_output_that_a_later_rewrite_makes_is_found():
    @rule(lambda x, b: op.Sum(x, -b))
    def subtract(x, b):
        return x - b

    before = """(float[2] x, float[2] a) => (float[2] y, float[2] z) {
        y = Add(x, a)  b = Neg(a)  z = Sum(x, b) }"""
    after = ["Concat", "Neg", "Concat", "Sum", "Split"]
    assert_rewrites([both_at_once, subtract], before, after)


def test_outputs_that_depend_on_each_other_are_left():
    text = "(float[2] x, float[2] a) => (float[2] z) { s = Add(x, a)  b = Exp(s)  z = Sub(x, b) }"
    assert_declines(both_at_once, text)


def test_custom_domains():
    mine, theirs = Opset("mine", 1), Opset("theirs", 2)

    @rule(lambda x, level, bias=None: mine.Blur(x, bias, level=level))
    def move(x, level, bias):
        return theirs.Blur(x, radius=level) if bias is None else None

    header = '<ir_version: 10, opset_import: ["" : 20, "mine" : 1]> g ' + XY
    model = apply(move, header + "{ t = mine.Blur<level=3>(x)  y = mine.Blur<level=1>(t, x) }")
    assert structure(model) == ["Blur(Blur(in0, radius=3), in0, level=1)"]
    assert [node.domain for node in model.graph] == ["theirs", "mine"]
    assert model.opset_imports == {"": 20, "mine": 1, "theirs": 2}
    assert not seen_by(lambda x: op.Relu(x), header + "{ y = mine.Relu(x) }")


def test_shared_values_stay_unless_the_rule_is_exclusive():
    text = "(float[4] x) => (float[4] y, float[4] t) { t = Neg(x)  y = Abs(t) }"
    shared, exclusive = (
        rule(lambda x: op.Abs(-x), exclusive=only)(lambda x: op.Abs(x)) for only in (False, True)
    )
    assert_rewrites(shared, text, "{ t = Neg(x)  y = Abs(x) }")
    assert_declines(exclusive, text)


def test_a_shared_random_draw_is_never_made_twice():
    @rule(lambda x: op.Neg(op.RandomNormalLike(x)))
    def symmetric(x):
        return op.RandomNormalLike(x)

    text = "(float[4] x) => (float[4] y%s) { t = RandomNormalLike(x)  y = Neg(t) }"
    assert op_types(apply(symmetric, text % "")) == ["RandomNormalLike"]
    assert_declines(symmetric, text % ", float[4] t")


@pytest.mark.parametrize(
    ("pattern", "function", "complaint"),
    [
        (lambda x: x, lambda x: x, "must return the result of an operator"),
        (lambda x: -x, lambda y: y, "takes 'y'"),
        (lambda x, y: (-x, abs(y)), lambda x: x, "must share"),
        (lambda x, n: op.Reshape(x, [n, 2]), lambda x: x, "numbers only"),
        (lambda x: -x if x else x, lambda x: x, "cannot branch"),
        (lambda x: -x, lambda x: (x, x), "for 1 outputs"),
        (lambda x: -x, lambda x: True, "for 1 outputs"),
        (lambda x: -x, lambda x: op.Cast(x, to=7), r"replaces a f32\[n, 4\] by a i64"),
        (lambda x: -x, lambda x: op.Unsqueeze(x, [0]), r"by a f32\[1, n, 4\]"),
    ],
)
def test_faulty_rules_are_named(pattern, function, complaint):
    model = parse(XY + "{ y = Neg(x) }")
    with pytest.raises(RewriteError, match=complaint):
        rewrite(model, [rule(pattern)(function)])
    assert op_types(model) == ["Neg"]
