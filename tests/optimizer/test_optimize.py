"""The optimizer as a whole: its options, and models that tempt it into a wrong rewrite."""

import numpy as np
import onnx
import pytest
from rule_kit import assert_same_values, op_types, parse

import onnxsmith
from onnxsmith import ir, ops
from onnxsmith.diagnostics import RewriteError
from onnxsmith.optimizer import InlinePass, OptimizePass, optimize

CHAIN = """(float[n, 4] x) => (float[n, 4] y) <float one = {1}, float two = {2}> {
    a = Identity(x) k = Neg(two) b = Mul(a, one) c = Add(b, k) d = Add(b, k) y = Max(c, d) }"""
CALLS = """<ir_version: 10, opset_import: ["" : 18, "local" : 1]>
    g (float[n, 4] x) => (float[n, 1] y) { a = local.total(x) b = local.total(x) y = Sub(a, b) }
    <domain: "local", opset_import: ["" : VERSION]> total (v) => (r) { BODY }
    <domain: "local", opset_import: ["" : 18]> unused (v) => (r) { r = Neg(v) }"""


def calls(body, version=18):
    return CALLS.replace("BODY", body).replace("VERSION", str(version))


def checked(text, feeds=None, opset=23, **options):
    model = optimize(parse(text, opset), **options)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    assert_same_values(parse(text, opset), model, feeds)
    return model


def interface(model):
    return [(v.name, str(v.type)) for v in (*model.graph.inputs, *model.graph.outputs)]


def test_a_model_changes_in_place_and_a_proto_is_left_alone():
    model = parse(CHAIN)
    proto = ir.to_proto(model)
    data = proto.SerializeToString()
    assert onnxsmith.optimize(model) is model
    assert op_types(model) == ["Add", "Max"]
    assert onnxsmith.optimize(proto) == ir.to_proto(model)
    assert proto.SerializeToString() == data


def test_the_pass_counts_rewrites_and_finds_none_in_its_own_result():
    first = OptimizePass()(parse(CHAIN))
    assert first.modified
    assert first.counts["remove_identity"] == first.counts["remove_neutral_operand"] == 1
    second = OptimizePass()(first.model)
    assert (second.modified, second.counts) == (False, {})


def test_every_limit_gives_a_right_model():
    total = sum(OptimizePass()(parse(CHAIN)).counts.values())
    sizes = [len(checked(CHAIN, limit=limit).graph) for limit in range(total + 1)]
    assert sizes == sorted(sizes, reverse=True)
    assert (sizes[0], sizes[-1]) == (6, 2)


def test_skip():
    assert op_types(checked(CHAIN, skip=["remove_neutral_operand"])) == ["Mul", "Add", "Max"]
    with pytest.raises(RewriteError, match="did you mean fold_constants"):
        optimize(parse(CHAIN), skip="fold_constant")


def test_inputs_and_outputs_stay_as_declared():
    text = """(float[n] x, float[?] unused) => (float[p] copy, float[?] a, float[q] b, float[2] c)
        <float[2] k = {1, 2}> { copy = Identity(x) a = Relu(x) b = Relu(x) c = Neg(k) }"""
    assert interface(checked(text)) == interface(parse(text))


def test_stale_annotations_are_not_trusted():
    text = """(float[n] x) => (int64[1] y) <float[7] t> { t = Relu(x) y = Shape(t) }"""
    model = optimize(parse(text))
    assert ops.Session(model).run({"x": np.ones(3, np.float32)})[0].tolist() == [3]


def test_shapes_can_be_trusted():
    text = """(float[n] x) => (int64[1] y) { t = Relu(x) y = Shape(t) }"""
    model = ops.infer_shapes(parse(text))
    model.graph.outputs[0].symbolic = (7,)
    assert op_types(optimize(model, infer_shapes=False)) == ["Identity"]


def test_an_overridable_initializer_is_no_constant():
    text = "(float[n] x, float k) => (float[n] y) <float k = {1}> { t = Mul(x, k) y = Tanh(t) }"
    assert op_types(checked(text, {"k": np.array(3, np.float32)})) == ["Mul", "Tanh"]


def test_the_initializers_of_ir_version_3_are_constants():
    text = """<ir_version: 3, opset_import: ["" : 8]> g (float[2] x, float[2] k) => (float[2] y)
        <float[2] k = {1, 2}> { t = Neg(k) y = Add(x, t) }"""
    proto = optimize(ir.to_proto(parse(text)))
    onnx.checker.check_model(proto, full_check=True)
    assert [node.op_type for node in proto.graph.node] == ["Add"]
    session = ops.Session(ir.from_proto(proto))
    assert session.run({"x": np.zeros(2, np.float32)})[0].tolist() == [-1, -2]


def test_input_shapes_fix_every_axis_of_that_name():
    text = """(float[n, m] x, float[n] z) => (float[n, m] y) <int64[1] one = {1}> {
        s = Shape(z) t = Concat<axis=0>(s, one) r = Reshape(z, t) y = Add(x, r) }"""
    model = optimize(parse(text), input_shapes={"x": (3, None)})
    assert interface(model) == [("x", "f32[3, m]"), ("z", "f32[3]"), ("y", "f32[3, m]")]
    assert op_types(model) == ["Reshape", "Add"]
    assert_same_values(parse(text), model, {})


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"w": [1]}, "not a tensor input"),
        ({"x": [2]}, "cannot be"),
        ({"x": [2, 5]}, "cannot be"),
        ({"x": [-1, 4]}, "list of sizes"),
        ({"x": [2, 4], "z": [3]}, "both 2 and 3"),
    ],
)
def test_bad_input_shapes_leave_the_model_alone(shapes, message):
    model = parse("(float[n, 4] x, float[n] z) => (float[n, 4] y) { y = Relu(x) }")
    before = ir.to_text(model)
    with pytest.raises(RewriteError, match=message):
        optimize(model, input_shapes=shapes)
    assert ir.to_text(model) == before


def test_converting_down_uses_folded_arguments():
    text = """(float[n, 4] x) => (float[n, 1] y) <int64[1] one = {1}> {
        axes = Neg(one) y = ReduceSum(x, axes) }"""
    model = checked(text, opset_version=11)
    assert (model.opset_imports[""], op_types(model)) == (11, ["ReduceSum"])


def test_converting_up_opens_fusions():
    text = """(float[n] x) => (float[n] y) <float r = {1.4142135}, float a = {1}, float h = {0.5}>
        { s = Div(x, r) e = Erf(s) p = Add(e, a) m = Mul(x, p) y = Mul(m, h) }"""
    assert "Gelu" not in op_types(checked(text, opset=13))
    assert op_types(checked(text, opset=13, opset_version=20)) == ["Gelu"]


def test_unknown_operators_pass_through():
    text = """<ir_version: 10, opset_import: ["" : 18, "vendor" : 1]>
        g (float[n] x) => (float[n] y) <float k = {1}> {
        a = vendor.Draw(k) b = vendor.Draw(k) c = vendor.Identity(a) y = Sum(x, b, c) }"""
    assert op_types(optimize(parse(text))) == ["Draw", "Draw", "Identity", "Sum"]


def test_random_draws_in_subgraphs_and_functions_stay_apart():
    draw = """If(c) <then_branch = a () => (float[2] r) { r = RandomNormal<shape=[2]>() },
        else_branch = b () => (float[2] r) { r = RandomUniform<shape=[2]>() }>"""
    text = f"(bool c) => (float[2] y) {{ a = {draw} b = {draw} y = Sub(a, b) }}"
    assert op_types(optimize(parse(text))).count("RandomNormal") == 2
    text = calls("r = RandomNormalLike(v)")
    assert op_types(optimize(parse(text))).count("RandomNormalLike") == 2
    assert op_types(optimize(parse(text), inline=False)).count("total") == 2


def test_kept_functions_are_optimized_and_unused_ones_removed():
    body = "a = Constant<value_ints=[1]>() b = Neg(a) t = Identity(v) r = ReduceSum(t, b)"
    (function,) = checked(calls(body), inline=False).functions.values()
    assert [node.op_type for node in function.graph] == ["ReduceSum"]


def test_inline_converts_a_body_of_another_opset():
    proto = ir.to_proto(parse(calls("r = ReduceSum<axes=[1]>(v)", 11).replace("Sub", "Add")))
    inlined = onnxsmith.inline(proto)
    onnx.checker.check_model(inlined, full_check=True)
    assert (len(proto.functions), len(inlined.functions)) == (2, 0)
    (y,) = ops.Session(ir.from_proto(inlined)).run({"x": np.ones((1, 4), np.float32)})
    assert y.tolist() == [[8]]
    result = InlinePass(keep=["unused"])(proto)
    assert (result.modified, result.counts) == (True, {("local", "total", ""): 2})
    assert not InlinePass(keep=["unused"])(result.model).modified


def test_a_failing_node_in_a_branch_that_is_not_taken_is_left():
    text = """(bool c) => (int64 y) <int64[2] k = {1, 2}, int64 far = {9}> {
        y = If(c) <then_branch = a () => (int64 r) { g = Gather(k, far) r = Neg(g) },
            else_branch = b () => (int64 r) { r = Neg(far) }> }"""
    assert ops.Session(optimize(parse(text))).run({"c": np.array(False)})[0] == -9


def test_a_loop_body_is_optimized_without_freezing_its_sizes():
    text = """(float[2] x) => (float[k] y, int64[3, 1] sizes) <int64 three = {3}, float one = {1}> {
        y, sizes = Loop(three, , x) <body = b (int64 i, bool c, float[j] v)
            => (bool d, float[l] w, int64[1] s) {
            d = Identity(c) t = Mul(v, one) s = Shape(t) w = Concat<axis=0>(t, t) }> }"""
    assert op_types(checked(text)) == ["Loop", "Identity", "Shape", "Concat"]


def test_unused_outputs_of_an_if_go():
    text = """(float[n] x, bool c) => (float[n] y) {
        dead, y = If(c) <then_branch = a () => (float[n] p, float[n] q) { p = Sin(x) q = Neg(x) },
            else_branch = b () => (float[n] p, float[n] q) { p = Cos(x) q = Abs(x) }> }"""
    assert sorted(op_types(checked(text))) == ["Abs", "If", "Neg"]


def test_sizes_that_folding_reveals_are_used():
    text = """(float[n, 16] x) => (float[n, 4, 4] y) <float[1] area = {16}> {
        r = Sqrt(area) side = Cast<to=7>(r) b = Shape<end=1>(x) t = Concat<axis=0>(b, side, side)
        y = Reshape(x, t) }"""
    assert op_types(checked(text)) == ["Reshape"]


def test_a_resized_constant_is_folded():
    text = """(float[1, 4] x) => (float[1, 4] y) <float[1, 2] k = {1, 2}, int64[2] s = {1, 4}> {
        r = Resize<mode="linear">(k, , , s) y = Add(x, r) }"""
    assert op_types(checked(text, opset=13)) == ["Add"]


def test_growth_limit():
    text = """(float[1] x) => (float[1000] y) <int64[1] s = {1000}> {
        c = ConstantOfShape<value = float[1] {2}>(s) y = Add(x, c) }"""
    assert op_types(checked(text)) == ["Add"]
    assert op_types(checked(text, growth_limit=1000)) == ["ConstantOfShape", "Add"]


def test_a_malformed_node_is_named():
    with pytest.raises(RewriteError, match=r"cannot-optimize.*Mul"):
        optimize(parse("(float[n] x) => (float[n] y) { y = Mul(x) }"))


def test_a_long_chain_needs_no_recursion():
    graph = ir.Graph([x := ir.Value("x", ir.DataType.FLOAT, (2, 2))])
    with ops.GraphBuilder(graph, {"": 20}):
        for _ in range(1500):
            x = ops.op.Transpose(ops.op.Identity(x), perm=[1, 0])
        graph.add_output(ops.op.Relu(x), "y")
    assert op_types(optimize(ir.Model(graph, opset_imports={"": 20}))) == ["Relu"]
