import runpy
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from graph_kit import build, floats, op_types, run

from onnxsmith import diagnostics, ir, ops
from onnxsmith.diagnostics import BuildError
from onnxsmith.ops import kernels, op

INTEGERS = [np.int8, np.uint8, np.int16, np.int32, np.int64]


def extreme(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype)


def legal(function, *arrays, **options):
    return ops.legalize(build(function, *arrays, strict=False, **options))


def windows(x, size):
    return np.lib.stride_tricks.sliding_window_view(x, size, axis=-1)


EXACT = {
    "relu": (op.Relu, lambda x: np.maximum(x, 0)),
    "neg": (op.Neg, np.negative),
    "floor": (op.Floor, lambda x: x),
    "clip": (lambda x: op.Clip(x, 3, 100), lambda x: np.clip(x, 3, 100)),
    "where": (lambda x: op.Where(x > 9, x, x + x), lambda x: np.where(x > 9, x, x + x)),
    "max_pool": (lambda x: op.MaxPool(x, kernel_shape=[2]), lambda x: windows(x, 2).max(-1)),
    "reduce_min": (lambda x: op.ReduceMin(x, [2], keepdims=0), lambda x: x.min(2)),
    "product": (
        lambda x: op.ReduceProd(x % 99, [2], keepdims=0),
        lambda x: (x % 99).prod(2, x.dtype),
    ),
    "matmul": (lambda x: x @ x, lambda x: x @ x),
    "einsum": (lambda x: op.Einsum(x, x, equation="bij,bjk->bik"), lambda x: x @ x),
    "resize": (lambda x: op.Resize(x, None, [1.0, 1.0, 2.0]), lambda x: x.repeat(2, 2)),
    "non_zero": (op.NonZero, lambda x: np.array(x.nonzero())),
    "conv": (lambda x: op.Conv(x, x), lambda x: np.einsum("nck,mck->nm", x, x)[..., None]),
}


@pytest.mark.parametrize("opset", [13, 20])
@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("name", EXACT)
def test_integers_lose_nothing(name, dtype, opset):
    (function, reference), x = EXACT[name], extreme(dtype, 2, 3, 3)
    (got,) = run(legal(function, x, opset=opset), x)
    np.testing.assert_array_equal(got, reference(x), strict=True)


def test_grouped_and_transposed_integer_convolutions():
    x, weights, bias = extreme(np.int64, 2, 4, 3), extreme(np.int64, 4, 2, 1), extreme(np.int64, 4)

    def convolve(x):
        return op.Conv(x, weights, bias, group=2), op.ConvTranspose(x, weights, group=2)

    forward, transposed = run(legal(convolve, x, dynamic=True), x)
    parts, filters = x.reshape(2, 2, 2, 3), weights.reshape(2, 2, 2)
    expected = np.einsum("ngck,gmc->ngmk", parts, filters).reshape(2, 4, 3) + bias[:, None]
    np.testing.assert_array_equal(forward, expected)
    np.testing.assert_array_equal(
        transposed.reshape(parts.shape), np.einsum("ngck,gcm->ngmk", parts, filters)
    )


def test_boolean_arithmetic():
    a, b = np.array([False, False, True, True]), np.array([False, True, False, True])

    def compute(a, b):
        return op.Add(a, b), op.Mul(a, b), op.Less(a, b), op.Where(a, b, a), op.BitwiseNot(a)

    expected = [a | b, a & b, a < b, a & b, ~a]
    np.testing.assert_array_equal(run(legal(compute, a, b), a, b), expected, strict=True)


@pytest.mark.parametrize("opset", [16, 20, 24])
def test_bfloat16_runs_in_subgraphs_too(opset):
    x = floats(3, 3, dtype=ml_dtypes.bfloat16)

    def compute(x):
        filled = op.ConstantOfShape([3], value=np.ones(1, x.dtype.numpy()))
        return ops.branch(op.ReduceMax(x, keepdims=0) > 0, lambda: [x @ x + filled], lambda: [-x])

    (got,) = run(legal(compute, x, opset=opset), x)
    wide = x.astype(np.float32)
    np.testing.assert_array_equal(got, (wide @ wide).astype(x.dtype) + x.dtype.type(1), strict=True)


def test_float16_is_left_to_the_runtime_where_it_casts_by_itself():
    x = floats(2, 2, dtype=np.float16)
    assert op_types(legal(lambda x: op.Tanh(x @ x), x)) == ["MatMul", "Tanh"]
    (got,) = run(legal(lambda x: op.ScatterND(x, [[0], [0]], x, reduction="add"), x), x)
    np.testing.assert_allclose(got[0], 2 * x[0] + x[1], rtol=2e-3)


def test_doubles_stay_doubles_where_there_is_a_way():
    x = floats(9, dtype=np.float64)
    got = run(legal(lambda x: (op.Elu(x), op.Softplus(x), op.Tan(x), op.Sinh(x)), x), x)
    expected = [np.where(x > 0, x, np.expm1(x)), np.logaddexp(x, 0), np.tan(x), np.sinh(x)]
    np.testing.assert_allclose(got, expected, rtol=1e-13)


def test_a_narrower_type_is_reported_and_can_be_refused():
    x = floats(3, dtype=np.float64)
    with diagnostics.Context() as context:
        model = legal(op.Atan, x)
    assert [found.code for found in context.diagnostics] == ["precision-lowered"]
    np.testing.assert_allclose(run(model, x)[0], np.arctan(x), rtol=1e-6, strict=True)
    assert op_types(ops.legalize(build(op.Atan, x), exact=True)) == ["Atan"]


def test_an_operator_without_a_kernel_says_which_opset_has_one():
    with diagnostics.Context() as context:
        legal(op.GlobalLpPool, floats(1, 2, 3), opset=22)
    assert [(x.code, x.fix) for x in context.diagnostics] == [
        ("no-kernel", "use opset 21 or older")
    ]


def test_a_type_with_no_way_around_is_refused():
    with pytest.raises(BuildError, match="Relu does not take COMPLEX64"):
        legal(op.Relu, np.zeros(2, np.complex64))


@pytest.mark.parametrize("opset", range(13, ops.NEWEST_RUNNABLE + 1))
def test_the_table_of_sure_kernels_matches_the_runtime(opset):
    for name, dtypes in kernels.SURE_KERNELS.items():
        if (known := ops.signature("", name, opset)) is None or name == "HardSwish":
            continue
        found = kernels.kernels(name, known.since_version)
        assert found, name
        for formal in known.inputs:
            served = {
                x for kernel in found for x in kernel.get(formal.type_variable, formal.dtypes)
            }
            assert dtypes & formal.dtypes <= served, name


def test_the_runtime_has_each_kernel_of_the_stored_table():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/make_kernel_table.py"))
    installed = script["kernel_table"]()
    for name, stored in kernels._kernel_table().items():
        for first, _, constraints in stored:
            served = [types for since, _, types in installed[name] if since == first]
            assert any(
                all(set(types) <= set(each[variable]) for variable, types in constraints.items())
                for each in served
            ), (name, first)


def test_ordinary_graphs_need_no_runtime(tmp_path):
    def block(x):
        rows = op.Gather(x, op.Range(0, x.shape[0], 1))
        return op.Softmax(op.Where(x > 0, op.Gelu(rows @ x), op.LayerNormalization(x, x)))

    ir.save(build(block, floats(2, 2), dynamic=True), path := tmp_path / "model.onnx")
    code = "import sys; from onnxsmith import ir, ops; "
    code += "ops.legalize(ops.infer_shapes(ir.load(sys.argv[1]))); "
    code += "sys.exit('onnxruntime' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == 0


def test_an_operator_that_runs_only_in_an_older_opset_can_be_an_error():
    with pytest.raises(BuildError, match="use opset 21 or older"):
        ops.legalize(build(op.GlobalLpPool, floats(1, 2, 3), opset=22), must_load=True)


def test_a_boolean_mask_stays_one_where_the_runtime_expands_an_operator():
    x, keep = floats(1, 1, 3, 2), np.tri(3, dtype=bool)
    kernel, body = (legal(op.Attention, x, x, x, keep, opset=opset) for opset in (24, 28))
    np.testing.assert_allclose(run(body, x, x, x, keep), run(kernel, x, x, x, keep), rtol=1e-5)


def test_a_warning_comes_once_for_each_operator_and_type():
    x = floats(3, dtype=np.float64)
    with diagnostics.Context() as context:
        legal(lambda x: op.Asin(op.Atan(op.Atan(op.Atan(x)))), x)
    assert [found.message.split()[0] for found in context.diagnostics] == ["Atan", "Asin"]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_gemm_and_prelu_are_exact(dtype):
    x = extreme(dtype, 3, 3)

    def compute(x):
        return op.Gemm(x, x, x, transA=1, alpha=2.0, beta=3.0), op.PRelu(x, x)

    product, rectified = run(legal(compute, x), x)
    np.testing.assert_array_equal(product, 2 * (x.T @ x) + 3 * x, strict=True)
    np.testing.assert_array_equal(rectified, np.where(x < 0, x * x, x), strict=True)


def test_an_integer_is_never_narrowed():
    with pytest.raises(BuildError, match="no int64 kernel for AveragePool"):
        legal(lambda x: op.AveragePool(x, kernel_shape=[2]), extreme(np.int64, 1, 1, 4))
    with pytest.raises(BuildError, match="no uint64 kernel for ArgMax"):
        legal(op.ArgMax, extreme(np.uint64, 4))


@pytest.mark.parametrize(
    "pool",
    [lambda x: op.MaxPool(x, kernel_shape=[2, 2]), op.GlobalMaxPool],
    ids=["window", "global"],
)
def test_a_wholly_masked_pool_stays_infinite_in_a_default_session(pool):
    x = floats(1, 16, 2, 2)
    model = legal(lambda x: pool(op.Where(x > 99, x, -np.inf)), x)
    (got,) = ops.Session(model, optimize=True).run({model.graph.inputs[0].name: x})
    np.testing.assert_array_equal(got, np.full((1, 16, 1, 1), -np.inf, np.float32), strict=True)
