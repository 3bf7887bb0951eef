"""Valid models on which a plausible claim about sizes, ranges or types is wrong."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from rule_kit import op_types, parse

from onnxsmith import ir, ops
from onnxsmith.optimizer import optimize


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def checked(model, opset=20, /, **feeds):
    proto = ir.to_proto(parse(model, opset)) if isinstance(model, str) else model
    optimized = optimize(proto)
    onnx.checker.check_model(optimized, full_check=True)
    results = (ops.Session(ir.from_proto(side)).run(feeds) for side in (proto, optimized))
    for want, got in zip(*results, strict=True):
        assert np.shape(got) == np.shape(want)
        np.testing.assert_allclose(np.array(got, float), np.array(want, float), 2e-3)
    return ir.from_proto(optimized)


def with_weights(text, **weights):
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> g {text}')
    proto.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return proto


def test_the_items_of_a_sequence_input_differ_in_size():
    text = """(seq(float[n]) s) => (int64[1] y) <int64 i = {0}, int64 j = {1}> {
        a = SequenceAt(s, i) b = SequenceAt(s, j) p = Shape(a) q = Shape(b) y = Sub(p, q) }"""
    checked(text, s=[ones(2), ones(5)])


def test_a_default_keeps_its_own_size():
    text = """(float[n] x, float[n] k) => (int64[1] y) <float[1] k = {1}> {
        a = Add(x, k) p = Shape(a) q = Shape(k) y = Sub(p, q) }"""
    checked(text, x=ones(3))


@pytest.mark.parametrize("name", ["?", "None", "DynamicDimension", "any", "_"])
def test_placeholder_names_do_not_make_sizes_equal(name):
    text = f"""(float["{name}", "{name}"] x) => (int64[1] y) {{
        p = Shape<end=1>(x) q = Shape<start=1>(x) y = Sub(p, q) }}"""
    checked(text, x=ones(2, 5))


def test_an_axis_name_that_looks_like_a_computed_size_is_only_a_label():
    text = """(float[n] x, float["2*n"] z) => (float[?] y, float[?] w) {
        c = Concat<axis=0>(x, x) d = Neg(c) y = Sin(d) e = Neg(z) g = Abs(e) w = Sin(g) }"""
    checked(text, x=ones(5), z=ones(3))


def test_a_size_that_empties_two_axes_is_copied_by_reshape():
    text = """(float[4, n, n] x) => (int64[3] y) <int64[3] order = {1, 0, 2}> {
        s = Shape(x) t = Gather(s, order) r = Reshape(x, t) y = Shape(r) }"""
    checked(text, x=ones(4, 0, 0))


def test_int32_arithmetic_on_sizes_wraps():
    text = """(float[n] x) => (bool[1] y) <int32[1] k = {1073741824}, int32[1] zero = {0}> {
        s = Shape(x) c = Cast<to=6>(s) m = Mul(c, k) y = Less(m, zero) }"""
    checked(text, x=ones(2))


@pytest.mark.parametrize(
    ("size", "pool"),
    [
        (2, "MaxPool<kernel_shape=[3], strides=[2]>"),
        (5, 'MaxPool<kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER">'),
        (6, 'AveragePool<kernel_shape=[3], dilations=[2], strides=[2], auto_pad="SAME_UPPER">'),
    ],
)
def test_pooled_sizes_on_which_the_runtime_departs_from_the_standard(size, pool):
    text = f"(float[1, 1, {size}] x) => (int64[3] y) {{ p = {pool}(x) y = Shape(p) }}"
    checked(text, x=ones(1, 1, size))


@pytest.mark.parametrize("size", [1, 2, 3, 4, 7])
@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool"])
def test_a_dynamic_input_smaller_than_the_window(pool, size):
    text = f"""(float[1, 1, n] x) => (int64[3] y) <int64 one = {{1}}> {{
        p = {pool}<kernel_shape=[4], strides=[3]>(x) s = Shape(p) t = Add(s, one) u = Sub(t, one)
        v = Neg(u) w = Add(v, s) z = Add(w, u) a = Add(z, s) b = Sub(a, u) y = Add(b, w) }}"""
    checked(text, x=ones(1, 1, size))


def test_a_max_pool_with_unused_indices_keeps_infinities():
    text = "(float[1, 1, 4] x) => (float[1, 1, 2] y) { y, i = MaxPool<kernel_shape=[3]>(x) }"
    model = checked(text, x=ones(1, 1, 4) * -np.inf)
    assert [len(node.outputs) for node in model.graph] == [2]


def test_a_split_to_sequence_that_may_drop_its_axis():
    text = """(float[3, 2] x) => (int64[k] y) <int64 one = {1}> {
        s = SplitToSequence<keepdims=0>(x, one) item = SequenceAt(s, one) y = Shape(item) }"""
    checked(text, x=ones(3, 2))


@pytest.mark.parametrize(
    ("kind", "call", "opset"), [("seq", "SequenceConstruct", 11), ("optional", "Optional", 15)]
)
def test_equal_outputs_that_an_old_identity_cannot_copy(kind, call, opset):
    outputs = f"{kind}(float[2]) y, {kind}(float[2]) z"
    checked(f"(float[2] x) => ({outputs}) {{ y = {call}(x) z = {call}(x) }}", opset, x=ones(2))


def test_a_sparse_constant_stays_a_dense_value():
    proto = ir.to_proto(parse("(float[4] x) => (float[4] y) { k = Neg(x) y = Add(x, k) }", 20))
    parts = map(numpy_helper.from_array, (ones(2), np.array([0, 3])))
    sparse = helper.make_sparse_tensor(*parts, [4])
    proto.graph.node[0].CopyFrom(helper.make_node("Constant", [], ["k"], sparse_value=sparse))
    checked(proto, x=ones(4))


@pytest.mark.parametrize(
    ("x", "weight", "scale", "nodes"), [(0.01, 500, 200, 2), (6e4, 1e-3, 1e-4, 2), (1, 2, 3, 1)]
)
def test_a_scale_keeps_half_precision_weights_in_range(x, weight, scale, nodes):
    text = "(float16[1, 2000, 1] x) => (float16[1, 1, 1] y) { t = Conv(x, w) y = Mul(t, k) }"
    data = np.zeros((1, 2000, 1), np.float16)
    data[0, 0] = x
    proto = with_weights(text, w=np.full_like(data, weight), k=np.array(scale, np.float16))
    assert len(checked(proto, x=data).graph) == nodes


def test_a_scale_does_not_overflow_a_float_weight():
    text = """(float[1, 1] x) => (float[1, 1] y) <float[1, 1] w = {1e35}, float k = {100000}> {
        t = MatMul(x, w) y = Mul(t, k) }"""
    checked(text, x=ones(1, 1) * 1e-30)


def test_a_single_key_that_the_mask_broadcasts_is_no_attention():
    text = """(float[1, 2, 3, 4] q, float[1, 2, 4, 1] k, float[1, 2, 5, 4] v, float[3, 5] m)
        => (float[1, 2, 3, 4] y) {
        p = MatMul(q, k) s = Add(p, m) w = Softmax(s) y = MatMul(w, v) }"""
    checked(text, 23, q=ones(1, 2, 3, 4), k=ones(1, 2, 4, 1), v=ones(1, 2, 5, 4), m=ones(3, 5))


def test_a_product_does_not_move_into_a_loop():
    text = """(float[2, 2] x, int64 n) => (float[2, 2] y) { p = MatMul(x, x)
        y = Loop(n, , x) <body = b (int64 i, bool c, float[2, 2] v) => (bool d, float[2, 2] w) {
            d = Identity(c) w = Add(p, v) }> }"""
    assert op_types(checked(text, x=ones(2, 2), n=np.array(3)))[0] == "MatMul"


def test_optimizing_imports_only_what_it_needs():
    script = """if True:
        import sys
        from onnxsmith import ir, optimize
        optimize(ir.parse('<opset_import: ["" : 20]> g (float x) => (float y) { y = Neg(x) }'))
        unwanted = "quantize", "runtime_fusions", "trials", "torch", "onnxruntime"
        print([name for name in sys.modules if name.rpartition(".")[2] in unwanted])"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
