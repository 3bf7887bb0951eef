import itertools

import ml_dtypes
import numpy as np
import pytest
from graph_kit import build, floats, run

from onnxsmith import ir, ops
from onnxsmith.diagnostics import OnnxsmithError
from onnxsmith.ops import op

FLOATS = np.float32([-np.inf, -3e9, -2.5, -0.0, 0.0, 1e-40, 0.5, 1.5, 300, np.inf, np.nan])
INTS = np.int64([-(2**62), -7, -2, -1, 1, 3, 255, 2**53 + 1])


def evaluated(function, *arrays, opset=20):
    model = build(function, *arrays, opset=opset)
    (node,), given = model.graph, dict(zip(model.graph.inputs, arrays))
    operands = [x if x is None else given.get(x, x.const_value) for x in node.inputs]
    return model, ops.evaluate(node, operands, model.opset_imports)


def assert_equals_runtime(function, *arrays, opset=20):
    model, results = evaluated(function, *arrays, opset=opset)
    for got, want in zip(results, run(model, *arrays, check=False), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if got.dtype.kind in "fV":
            got, want = got.astype(np.float64), want.astype(np.float64)
            assert (np.signbit(got) == np.signbit(want))[got == 0].all()
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    "x", [FLOATS, FLOATS[2:].astype(np.float16), INTS, INTS.astype(np.int32) | 1]
)
@pytest.mark.parametrize("name", ["Add", "Sub", "Mul", "Div", "Min", "Max", "Less", "Equal"])
def test_arithmetic(name, x):
    assert_equals_runtime(getattr(op, name), x[:, None], x)


@pytest.mark.parametrize("source", [FLOATS, FLOATS[2:-2], FLOATS.astype(np.float64), INTS])
def test_casts(source):
    for name in ("BOOL", "UINT8", "INT32", "INT64", "FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE"):
        assert_equals_runtime(lambda x, name=name: op.Cast(x, to=ir.DataType[name]), source)


def test_slices():
    bounds = [-(2**63), -9, -1, 0, 2, 9, 2**63 - 1]
    for start, end, step in itertools.product(bounds, bounds, (2, -1)):
        arguments = np.int64([[start], [end], [0], [step]])
        assert_equals_runtime(op.Slice, floats(4), *arguments)


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: op.Reshape(x, [0, -1, 2]),
        lambda x: op.Unsqueeze(x, [-1, 0]),
        lambda x: op.Expand(x, [3, 1, 1]),
        lambda x: op.Split(x, [1, 3], axis=1),
        lambda x: op.Gather(x, [[-1], [0]], axis=1),
        lambda x: op.Mod(x, -3),
        lambda x: op.Mod(x, -3, fmod=1),
        lambda x: op.ReduceSum(x, [0], keepdims=0),
        lambda x: op.ReduceMax(x),
        lambda x: op.TopK(x, [2]),
        lambda x: op.Pad(x, [1, 0, 0, 1]),
    ],
)
def test_integer_operators(function, opset):
    assert_equals_runtime(function, INTS.reshape(2, 4), opset=opset)
    assert_equals_runtime(function, INTS.reshape(2, 4) % 11, opset=opset)


def test_data_movement_gives_views():
    x = floats(4, 4)
    assert np.shares_memory(evaluated(op.Transpose, x)[1][0], x)


def test_operators_newer_than_the_runtime_or_without_its_kernel():
    x = floats(3, dtype=ml_dtypes.bfloat16)
    (got,) = evaluated(op.Expm1, x, opset=ops.NEWEST_OPSET)[1]
    np.testing.assert_array_equal(got, np.expm1(x.astype(np.float32)).astype(x.dtype), strict=True)
    assert evaluated(op.GlobalLpPool, np.float32([[[3, 4]]]), opset=22)[1][0].item() == 5


def test_a_node_with_subgraphs_is_left_as_it_was():
    held = ir.constant([1.0, 2.0])
    _, (got,) = evaluated(
        lambda c: ops.branch(c, lambda: [op.Neg(held)], lambda: [op.Abs(held)]), np.array(True)
    )
    assert (got.tolist(), held.use_count()) == ([-1, -2], 2)


@pytest.mark.parametrize(
    "function", [lambda x: x / 0, lambda x: x / -1, lambda x: x % 0, lambda x: op.Gather(x, 5)]
)
def test_what_cannot_be_computed_is_an_error(function):
    with pytest.raises(OnnxsmithError, match="runtime-failed"):
        evaluated(function, np.int64([-(2**63)]))


def test_randomness():
    def nodes(x):
        inside = ops.branch(True, lambda: [op.RandomNormalLike(x)], lambda: [x])[0]
        return op.Bernoulli(x), op.Dropout(x, 0.5, True), inside, op.Dropout(x, 0.5, False), -x

    outputs = build(nodes, floats(2)).graph.outputs
    assert [ops.is_random(y.producer()) for y in outputs] == [True, True, True, False, False]


def test_sessions_take_every_form_of_a_model(tmp_path, monkeypatch, capfd):
    x, weights = floats(2, 64), floats(64, 64)
    model = build(lambda x: x @ weights, x)
    ir.save(model, path := tmp_path / "model.onnx")
    monkeypatch.setattr("onnxsmith.ops.runtime.session._IN_MEMORY_BYTES", 100)
    for source in (model, ir.to_proto(model), path.read_bytes(), path, str(path)):
        np.testing.assert_allclose(ops.Session(source).run({"x0": x})[0], x @ weights, atol=1e-5)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4])
@pytest.mark.parametrize("rows", [0, 3])
def test_sessions_pass_types_that_numpy_lacks(dtype, rows):
    x = (np.arange(3 * rows).reshape(3, rows) - 4).astype(dtype).T
    model = build(lambda x: (op.Transpose(x), op.Cast(x, to=1)), x, opset=21)
    got, wide = run(model, x)
    np.testing.assert_array_equal(got, x.T, strict=True)
    np.testing.assert_array_equal(wide, x.astype(np.float32), strict=True)


def test_sessions_pass_sequences_and_optionals():
    text = """<ir_version: 8, opset_import: ["": 18]>
    g (seq(float[]) items, optional(float[1]) extra) => (seq(float[]) rest, bool has) {
        rest = SequenceErase(items)
        has = OptionalHasElement(extra)
    }"""
    session = ops.Session(ir.parse(text))
    for extra in (None, floats(1)):
        rest, has = session.run({"items": [floats(2), floats(3)], "extra": extra})
        assert ([item.shape for item in rest], has) == ([(2,)], extra is not None)


def test_session_errors_are_short():
    with pytest.raises(OnnxsmithError, match="no CPU kernel for Atan") as caught:
        ops.Session(build(op.Atan, np.zeros(2)))
    assert caught.value.code == "no-kernel"
    session = ops.Session(build(lambda x: op.Reshape(x, [5]), floats(2), dynamic=True))
    with pytest.raises(OnnxsmithError, match="cannot be reshaped") as caught:
        session.run({"x0": floats(2)})
    assert "onnxruntime::" not in str(caught.value)


def test_a_size_is_read_from_an_axis_that_was_renamed_since():
    rows, count = ir.SymbolicDim("rows"), ir.SymbolicDim("count")
    x = ir.Value("x", ir.DataType.FLOAT, [rows])
    graph, imports = ir.Graph([x]), {"": 21}
    with ops.GraphBuilder(graph, imports):
        x.shape = (count,)
        graph.add_output(op.Expand(x, [2, rows]))
    model = ir.Model(graph, opset_imports=imports, ir_version=ops.ir_version_for(imports))
    (got,) = ops.Session(model).run({"x": np.arange(3, dtype=np.float32)})
    assert got.tolist() == [[0, 1, 2]] * 2
