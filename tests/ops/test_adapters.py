import itertools

import numpy as np
import onnx
import pytest
from graph_kit import build, floats, op_types, run
from onnx.reference import ReferenceEvaluator

from onnxsmith import ir, ops
from onnxsmith.diagnostics import BuildError
from onnxsmith.ops import adapters, op
from onnxsmith.ops.adapters.versioned_call import DOWNGRADES, UPGRADES
from onnxsmith.ops.builder import ONLY_WIDENED

INTS = np.array([[-128, -5, -1, 0], [1, 6, 77, 127]])


def parse(opset, text):
    return ir.parse(f'<ir_version: 8, opset_import: ["": {opset}, "local": 1]>\n{text}')


CASES = {
    "gelu": (lambda x: [op.Gelu(x), op.Gelu(x, approximate="tanh")], floats(2, 3)),
    "activations": (lambda x: [op.Mish(x), op.HardSwish(x), op.Swish(x, alpha=2.0)], floats(5)),
    "layer_norm": (lambda x: op.LayerNormalization(x, x, x, axis=0, _outputs=3), floats(2, 3)),
    "rms_norm": (lambda x: op.RMSNormalization(x, floats(3), epsilon=0.5), floats(2, 3)),
    "group_norm": (
        lambda x: op.GroupNormalization(x, floats(4), floats(4) + 1, num_groups=2),
        floats(2, 4, 3),
    ),
    "trilu": (lambda x: [op.Trilu(x, 1), op.Trilu(x, -1, upper=0)], floats(2, 3, 4)),
    "split": (lambda x: op.Split(x, axis=-1, num_outputs=3), floats(2, 7)),
    "shape": (lambda x: op.Shape(x, start=-2, end=-1), floats(2, 3, 4)),
    "pad": (lambda x: op.Pad(x, [4, 2], None, [-1], mode="wrap"), floats(2, 3)),
    "resize": (lambda x: op.Resize(x, None, None, [6], axes=[2], mode="linear"), floats(1, 2, 3)),
    "reshape_zero": (lambda x: op.Reshape(x, [3, 4, 0], allowzero=1), floats(0, 3)),
    "reshape_swap": (lambda x: op.Reshape(x, list(x.shape[::-1]), allowzero=1), floats(3, 0)),
    "reduce": (lambda x: [op.ReduceMax(x, [-1]), op.ReduceMean(x, keepdims=0)], floats(2, 3)),
    "gemm": (lambda x: op.Gemm(x, floats(5, 4), floats(5), transB=1, alpha=2.0), floats(2, 3, 4)),
    "mod": (lambda x: op.Mod(x, np.float32([0.3, -0.3, 2])), floats(4, 3)),
    "bitwise": (
        lambda x: (
            [f(x, op.Slice(x, [0], [1]) + 9) for f in (op.BitwiseAnd, op.BitwiseOr, op.BitwiseXor)]
            + [op.BitwiseNot(x)]
        ),
        INTS * 2**55,
    ),
    "shift": (lambda x: [op.BitShift(x, 3, direction=d) for d in ("LEFT", "RIGHT")], INTS * 2**55),
    "cumprod": (
        lambda x: [op.CumProd(x, -2, reverse=r, exclusive=e) for r in (0, 1) for e in (0, 1)],
        floats(2, 3, 4),
    ),
    "gather_nd": (lambda x: op.GatherND(x, np.int32([[1], [0]])), floats(2, 3)),
}


@pytest.mark.parametrize(("opset", "dynamic"), [(13, True), (17, False), (20, True), (28, False)])
@pytest.mark.parametrize("name", CASES)
def test_the_newest_spelling_means_the_same_in_older_opsets(name, opset, dynamic):
    function, x = CASES[name]
    newest = build(function, x, opset=ops.NEWEST_OPSET, dynamic=dynamic)
    expected = ReferenceEvaluator(ir.to_proto(newest)).run(None, {"x0": x})
    model = build(function, x, opset=opset, dynamic=dynamic)
    assert [y.type for y in model.graph.outputs] == [y.type for y in newest.graph.outputs]
    for got, want in zip(run(ops.legalize(model), x), expected, strict=True):
        if got.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, strict=True)
        else:
            np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("name", "exact"), [("Log1p", np.log1p), ("Expm1", np.expm1)])
def test_log1p_and_expm1_are_accurate_everywhere(name, exact, dtype):
    magnitudes = np.concatenate([10.0 ** np.linspace(-30, 1.9, 400), [0, 1, 1e30, np.inf, np.nan]])
    x = np.concatenate([magnitudes, -magnitudes]).astype(dtype)
    (got,) = run(build(getattr(op, name), x), x)
    with np.errstate(all="ignore"):
        want = exact(x)
    np.testing.assert_allclose(got, want, rtol=6 * np.finfo(dtype).eps)
    assert np.signbit(got[x == 0]).tolist() == [False, True]


@pytest.mark.parametrize("dynamic", [False, True])
def test_pools_that_round_up_keep_their_size_before_opset_22(dynamic):
    for size, kernel, stride, pad in itertools.product((4, 5), (1, 2, 3), (2, 3), (0, 1)):
        window = {"kernel_shape": [kernel], "strides": [stride], "pads": [pad % kernel] * 2}

        def pools(x, window=window):
            averages = [
                op.AveragePool(x, ceil_mode=1, count_include_pad=c, **window) for c in (0, 1)
            ]
            return [*op.MaxPool(x, ceil_mode=1, _outputs=2, **window), *averages]

        x = floats(1, 2, size)
        old, new = (run(build(pools, x, opset=v, dynamic=dynamic), x) for v in (20, 22))
        for got, want in zip(old, new):
            np.testing.assert_allclose(got, want, rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: op.DFT(x), "DFT needs opset 17"),
        (lambda x: op.GridSample(x, x), "GridSample needs opset 20"),
        (lambda x: op.ScatterND(x, [[0]], x, reduction="max"), "ScatterND needs opset 18"),
        (lambda x: op.ScatterND(x, [[0]], x, reduction="add"), "ScatterND needs opset 16"),
        (lambda x: op.ReduceMax(x > 0), "ReduceMax needs opset 20"),
    ],
)
def test_a_refusal_names_the_lowest_opset(function, message):
    with pytest.raises(BuildError, match=message) as caught:
        build(function, floats(1, 4, 1), opset=13)
    assert caught.value.code == "opset-too-low"


OLD_MODELS = {
    "softmax": (11, "y = Softmax(x)"),
    "hardmax": (11, "y = Hardmax<axis = 2>(x)"),
    "clip": (9, "y = Clip<min = 0.1>(x)"),
    "pad": (9, "y = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 1.5>(x)"),
    "slice": (9, "y = Slice<starts = [1], ends = [9], axes = [2]>(x)"),
    "top_k": (9, "y, i = TopK<k = 2>(x)"),
    "upsample": (7, 'y = Upsample<scales = [1.0, 1.0, 1.5, 2.0], mode = "linear">(x)'),
    "upsample_nearest": (7, "y = Upsample<scales = [1.0, 1.0, 1.5, 2.5]>(x)"),
    "resize": (10, "s = Constant<value = float[4] {1, 1, 0.7, 1.5}>() y = Resize(x, s)"),
    "dropout": (7, "y, mask = Dropout<ratio = 0.5>(x)"),
    "split": (11, "y, z = Split<axis = 1>(x)"),
    "squeeze": (11, "r = ReduceSum<axes = [1]>(x) y = Squeeze<axes = [0]>(r) "),
    "scatter": (
        9,
        "i = ArgMax<axis = 3>(x) u = ReduceMin<axes = [3]>(x) y = Scatter<axis = 3>(x, i, u)",
    ),
    "roi_align": (
        10,
        "r = Constant<value = float[1, 4] {0, 1, 2, 3}>() b = Constant<value = int64[1] {0}>()"
        "y = RoiAlign<output_height = 2>(x, r, b)",
    ),
    "grid_sample": (
        16,
        'g = Transpose<perm = [0, 2, 3, 1]>(x) y = GridSample<mode = "bicubic">(x, g)',
    ),
    "dft": (17, "g = Transpose<perm = [0, 2, 3, 1]>(x) y = DFT(g)"),
}


@pytest.mark.parametrize("name", OLD_MODELS)
def test_old_models_convert_up_and_back(name):
    opset, body = OLD_MODELS[name]
    model, x = parse(opset, f"g (float[1, 2, h, 4] x) => (y) {{ {body} }}"), floats(1, 2, 3, 4)
    ops.infer_shapes(model)
    (expected,) = run(model, x)
    for version in (13, 21, max(opset, 11)):
        if version >= opset:
            assert ops.convert_opset(model, version).opset_imports[""] == version
            np.testing.assert_allclose(run(model, x)[0], expected, rtol=1e-6, strict=True)


def test_group_norm_18_scales_whole_groups():
    text = """g (float[1, 4, 3] x, float[2] s) => (float[1, 4, 3] y) {
        y = GroupNormalization<num_groups = 2>(x, s, s)
    }"""
    x, scale = floats(1, 4, 3), np.float32([2, 5])
    groups, factors = x.reshape(2, 6), scale[:, None]
    normal = (groups - groups.mean(1, keepdims=True)) / np.sqrt(groups.var(1, keepdims=True) + 1e-5)
    for version in (17, 21):
        (got,) = run(ops.convert_opset(parse(18, text), version), x, scale)
        np.testing.assert_allclose(got.reshape(2, 6), normal * factors + factors, atol=1e-5)


def test_subgraphs_and_functions_convert_with_their_attributes():
    text = """g (float[2, 3] x, bool c) => (float[2, 1] y) {
        y = If(c) <then_branch = a () => (float[2, 1] p) { p = local.Mean<along = [1]>(x) },
                   else_branch = b () => (float[2, 1] q) { q = ReduceMax<axes = [1]>(x) }>
    }
    <domain: "local", opset_import: ["": 13]>
    Mean <along> (v) => (r) { r = ReduceMean<axes: ints = @along>(v) }"""
    model, x = parse(13, text), floats(2, 3)
    for version in (20, 12):
        ops.convert_opset(model, version)
        assert [f.opset_imports[""] for f in model.functions.values()] == [version]
        for flag, reduce in ((True, np.mean), (False, np.max)):
            (got,) = run(model, x, np.array(flag))
            np.testing.assert_allclose(got, reduce(x, axis=1, keepdims=True), rtol=1e-6)


def test_a_failed_conversion_leaves_the_model_as_it_was():
    model = build(lambda x: op.DFT(op.Gelu(op.ReduceMax(x, [0]))), floats(1, 4, 1))
    before = ir.to_proto(model)
    with pytest.raises(BuildError, match="DFT needs opset 17"):
        ops.convert_opset(model, 13)
    assert ir.to_proto(model) == before
    assert model.graph.inputs[0].use_count() == 1


def test_a_proto_converts_to_a_new_proto():
    proto = ir.to_proto(build(op.Gelu, floats(2)))
    converted = ops.convert_opset(proto, 13)
    assert isinstance(converted, onnx.ModelProto)
    assert (converted.ir_version, proto.opset_import[0].version) == (7, 20)
    assert "Erf" in op_types(ir.from_proto(converted))


def test_the_modern_view_of_old_nodes():
    text = """g (float[2, 3, 4] x) => (a, b, c) {
        a = Unsqueeze<axes = [0, -1]>(x)
        b = Softmax(x)
        c = Softmax<axis = 2>(x)
    }"""
    unsqueeze, flattening, plain = ops.infer_shapes(parse(11, text)).graph
    (_, axes), attributes = adapters.modern(unsqueeze, 11)
    assert (axes.const_value.numpy().tolist(), attributes) == ([0, -1], {})
    assert unsqueeze.attributes == {"axes": [0, -1]}
    assert adapters.modern(flattening, 11) is None
    assert adapters.modern(plain, 11)[1] == {"axis": 2}


def test_operators_that_skip_the_adapters_have_none():
    assert not ONLY_WIDENED & {name for name, _ in (*UPGRADES, *DOWNGRADES)}
