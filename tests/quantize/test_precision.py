"""Lower precisions, against the float graph."""

import tracemalloc

import numpy as np
import onnx
import pytest
from quantize_kit import N, model_of, weight
from rule_kit import op_types, random_feeds
from typer.testing import CliRunner

import onnxsmith
from onnxsmith import diagnostics, ir, ops
from onnxsmith.cli import app
from onnxsmith.diagnostics import OnnxsmithError
from onnxsmith.ir import DataType
from onnxsmith.ir.deferred import elementwise
from onnxsmith.ops import op
from onnxsmith.quantize.blocks import Quantized
from onnxsmith.quantize.grids import block_grid
from onnxsmith.verifier import measure_drift

ERRORS = {"fp16": 0.002, "int8": 0.025, "int4": 0.15}
SHARES = {"fp16": 0.52, "int8": 0.37, "int4": 0.37}  # at most, of the float model's size


def tied(ids, width=128):
    table = ir.constant(weight(300, width), name="table")
    return op.Tanh(op.Gather(table, ids)) @ op.Transpose(table)


MODELS = {
    "MatMul": (lambda x: op.Relu(x @ weight(128, 64)) @ weight(64, 40), (N, 3, 128)),
    "twice": (lambda x: x @ (w := ir.constant(weight(128, 128))) @ w, (N, 128)),
    "ragged": (lambda x: x @ weight(121, 37), (N, 121)),
    "vector": (lambda x: x @ weight(128, 64), (128,)),
    "Gemm": (
        lambda x: op.Gemm(x, weight(40, 128), weight(40), transA=1, transB=1, alpha=2.0, beta=3.0),
        (128, N),
    ),
    "Conv": (lambda x: op.Conv(x, weight(32, 14, 3, 3), weight(32), pads=[1] * 4), (N, 14, 5, 5)),
    "lookup": (lambda x: op.Gather(weight(50, 120), x), (N, 2), DataType.INT64),
    "tied": (tied, (N, 2), DataType.INT64),
    "tied and ragged": (lambda x: tied(x, 121), (N, 2), DataType.INT64),
    "branch": (
        lambda x: ops.branch(op.ReduceSum(x) > 0, lambda: [x @ weight(128, 128)], lambda: [-x])[0],
        (N, 128),
    ),
}


def size(model):
    return ir.summarize(model)["weight_bytes"]


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize("case", MODELS)
def test_weights_shrink_and_results_stay_near(case, precision, target):
    model = model_of(*MODELS[case])
    result = onnxsmith.optimize(ir.clone(model), precision=precision, target=target)
    assert size(result) < SHARES[precision] * size(model)
    assert [x.type for x in result.graph.outputs] == [x.type for x in model.graph.outputs]
    if target == "onnx":
        onnx.checker.check_model(ir.to_proto(result), full_check=True)
        assert list(result.opset_imports) == [""]
    for seed, optimize in enumerate([False, True]):
        feeds = random_feeds(model, seed)
        (want,), (got,) = (
            ops.Session(model).run(feeds),
            ops.Session(result, optimize=optimize).run(feeds),
        )
        assert got.dtype == want.dtype
        assert np.linalg.norm(got - want) <= ERRORS[precision] * np.linalg.norm(want)


def test_a_tied_table_is_stored_once_and_still_refuses_a_bad_id():
    model = model_of(*MODELS["tied"])
    onnxsmith.optimize(model, precision="int4", target="onnxruntime")
    assert "MatMulNBits" in op_types(model)
    assert size(model) < 300 * 128 * (1 / 2 + 4 / 32) + 200
    with pytest.raises(OnnxsmithError, match="out of data bounds"):
        ops.Session(model).run({"x": np.array([[0, 300]])})


@pytest.mark.parametrize(("peak", "bits"), [(3, 4), (15, 8)])
def test_a_head_after_outlying_gains_keeps_eight_bits(peak, bits):
    gains = np.array([peak] + [1] * 63, np.float32)
    model = model_of(lambda x: op.LayerNormalization(x, gains) @ weight(64, 600), (N, 64))
    onnxsmith.optimize(model, precision="int4", target="onnxruntime")
    assert model.graph.nodes()[-1].attributes["bits"] == bits


def test_a_wide_layer_is_not_taken_for_a_head():
    gains = np.array([15] + [1] * 63, np.float32)

    def layer(x):
        return op.Relu(op.LayerNormalization(x, gains) @ weight(64, 600)) @ weight(600, 64)

    model = onnxsmith.optimize(model_of(layer, (N, 64)), precision="int4", target="onnxruntime")
    assert [node.attributes["bits"] for node in model.graph if node.domain] == [4, 4]


def test_fitted_scales_beat_those_of_the_peaks():
    blocks = weight(500, 32) ** 3
    blocks[0] = 0
    grid = block_grid(blocks[:, None], 4)
    integers = grid.nearest(blocks[:, None])
    assert -8 <= integers.min() <= integers.max() < 8
    peaks = np.take_along_axis(blocks, abs(blocks).argmax(1)[:, None], 1) / -8
    plain = np.rint(blocks / np.where(peaks == 0, 1, peaks)).clip(-8, 7) * peaks
    fitted, plain = (((x - blocks) ** 2).sum(1) for x in (integers * grid.steps, plain))
    assert (fitted <= plain * 1.001).all()
    assert fitted.sum() < plain.sum()


def test_memory_does_not_grow_with_a_weight(tmp_path):
    row = weight(1, 2048).astype(np.float16)
    halves = ir.tensor(np.broadcast_to(row, (16384, 2048)))  # 134 MB, were it widened at once
    widened = ir.constant(elementwise(np.asarray, [halves], DataType.FLOAT))
    model = model_of(lambda x: x @ op.Transpose(widened), (N, 2, 2048))
    tracemalloc.start()
    onnxsmith.optimize(model, precision="int8", target="onnxruntime", activations="float")
    ir.save(model, tmp_path / "m.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6 < (tmp_path / "m.onnx").stat().st_size


def test_fp16_leaves_alone_what_needs_the_range():
    def layer(x):
        scores = x @ weight(64, 64) + op.Cast(x < 9, to=DataType.FLOAT) * -3e38
        return op.Softmax(scores) @ (weight(64, 64) * 1e6)

    model = model_of(layer, (N, 2, 64))
    result = onnxsmith.optimize(ir.clone(model), precision="fp16")
    types = [
        node.outputs[0].dtype for node in result.graph if node.op_type in ("MatMul", "Softmax")
    ]
    assert types == [DataType.FLOAT16, DataType.FLOAT, DataType.FLOAT]
    assert measure_drift(model, result, "fp16").error < 1e-5


def test_a_weight_with_another_reader_stays_with_a_warning():
    def layer(x):
        shared = ir.constant(weight(64, 64))
        return x @ shared + shared

    with diagnostics.Context() as context:
        model = onnxsmith.optimize(model_of(layer, (64, 64)), precision="int4")
    assert [d.code for d in context.diagnostics] == ["precision-unchanged"]
    assert op_types(model) == ["Gemm"]


@pytest.mark.parametrize(
    "options",
    [
        {"target": "ort"},
        {"precision": "int3"},
        {"precision": "int4", "opset_version": 20},
        {"precision": "fp16", "inline": False},
    ],
)
def test_bad_options(options):
    with pytest.raises(OnnxsmithError, match="bad-deployment-option"):
        onnxsmith.optimize(model_of(*MODELS["vector"]), **options)


def test_the_measures_of_drift():
    odds = np.zeros((1, 2, 256), np.float32)
    odds[0, :, 0] = 2
    moved = np.stack([odds[:, 0], np.roll(odds[:, 1], 1)], 1)
    first, second = (
        model_of(lambda x, y=y: x + y, odds.shape, name="logits") for y in (odds, moved)
    )
    feeds = {"x": odds * 0}
    drift = measure_drift(first, second, "int4", feeds)
    assert (drift.kl, drift.top1) == (pytest.approx((np.e**2 - 1) / (np.e**2 + 255), 1e-4), 0.5)
    first, second, broken = (model_of(lambda x, k=k: x * k, (N,)) for k in (1.0, 1.05, np.nan))
    assert measure_drift(first, second, "int8").error == pytest.approx(0.05, 1e-4)
    for other, limit in ((second, 0.04), (broken, 1e9)):
        with pytest.raises(OnnxsmithError, match="drift-too-large"):
            measure_drift(first, other, "int8", max_drift=limit)


def test_the_command_sums_up_and_refuses_too_much_drift(tmp_path):
    ir.save(model_of(*MODELS["MatMul"]), source := tmp_path / "m.onnx")
    data = source.read_bytes()
    command = ["optimize", str(source), str(source), "--target=onnxruntime", "--precision=int4"]
    assert (
        CliRunner().invoke(app, [*command, "--max-drift=0.01"]).exception.code == "drift-too-large"
    )
    assert (source.read_bytes(), list(tmp_path.iterdir())) == (data, [source])
    printed = CliRunner().invoke(app, command).stdout
    assert all(text in printed for text in ("fused: 2 MatMulNBits", "relative error"))
    assert source.stat().st_size < len(data) / 4


def error_of(model, precision, target="onnxruntime"):
    result = onnxsmith.optimize(ir.clone(model), precision=precision, target=target)
    feeds = random_feeds(model, 0)
    pairs = zip(ops.Session(model).run(feeds), ops.Session(result, optimize=True).run(feeds))
    return max(np.linalg.norm(got - want) / np.linalg.norm(want) for want, got in pairs)


# As in trained models, the small columns of a weight meet the large inputs.
UNEVEN = np.where(np.arange(128) % 16 == 0, 12, 1).astype(np.float32)


def uneven(columns):
    return weight(128, columns) / UNEVEN[:, None]


def spelled_out(x):
    return x / op.Sqrt(op.ReduceMean(x * x, [-1]) + 1e-6) * UNEVEN


def gated(x):
    opening = x @ weight(129, 128)[1:]
    return (opening * op.Sigmoid(opening) * (x @ (weight(130, 128)[2:] * UNEVEN))) @ uneven(64)


BALANCED = {
    "layer norm": lambda x: op.LayerNormalization(x, UNEVEN, weight(128) * 8) @ uneven(64),
    "skip norm": lambda x: op.LayerNormalization(x + op.Tanh(x), UNEVEN, weight(128)) @ uneven(64),
    "RMS norm": lambda x: spelled_out(x) @ uneven(64),
    "two readers": lambda x: op.Concat((y := spelled_out(x)) @ uneven(64), y @ uneven(40), axis=2),
    "gate": gated,
}


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize("case", BALANCED)
def test_balancing_saves_the_small_columns(case, target, monkeypatch):
    model = model_of(BALANCED[case], (N, 5, 128))
    balanced = error_of(model, "int4", target)
    monkeypatch.setattr("onnxsmith.quantize.integers.typical_sizes", lambda matrices: None)
    assert balanced < 0.7 * error_of(model, "int4", target)


UNBALANCED = {
    "residual": lambda x: (y := spelled_out(x)) @ weight(128, 128) + y,
    "its own bias": lambda x: op.Gemm(y := spelled_out(x), weight(128, 128), y),
    "shared gain": lambda x: (x * (g := ir.constant(UNEVEN))) @ uneven(128) + op.Tanh(x) * g,
    "biased gate": lambda x: (op.Tanh(x) * op.Gemm(x, weight(128, 128), UNEVEN)) @ uneven(64),
    "reused gate": lambda x: (op.Tanh(x) * (y := x @ weight(128, 128))) @ uneven(128) + y,
    "empty column": lambda x: spelled_out(x) @ (uneven(64) * (UNEVEN == 1)[:, None]),
}


@pytest.mark.parametrize("case", UNBALANCED)
def test_balancing_changes_nothing_that_another_node_reads(case, monkeypatch):
    """At 8 bits, so that rounding hides no mistake."""
    quantized = "onnxsmith.quantize.integers.Quantized"
    monkeypatch.setattr(quantized, lambda rows, _, dtype: Quantized(rows, 8, dtype))
    assert error_of(model_of(UNBALANCED[case], (N, 128)), "int4", "onnx") < 0.03


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_outlying_gains_do_not_swamp_a_tied_head(precision, target):
    def head(ids):
        table = ir.constant(np.ascontiguousarray(uneven(1100).T))
        return op.LayerNormalization(op.Gather(table, ids), UNEVEN, UNEVEN) @ op.Transpose(table)

    assert error_of(model_of(head, (N, 2), DataType.INT64), precision, target) < 0.012


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3)])
def test_a_lookup_takes_any_indices(shape, dtype):
    table = weight(50, 120).astype(dtype)
    model = model_of(lambda x: op.Gather(table, x), shape and (N, *shape[1:]), DataType.INT32)
    onnxsmith.optimize(model, precision="int8", target="onnxruntime")
    ids = np.random.default_rng(0).integers(-50, 50, shape, np.int32)
    np.testing.assert_allclose(
        ops.Session(model).run({"x": ids})[0], table[ids], atol=0.005, strict=True
    )
