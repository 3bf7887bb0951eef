"""Weights are references: the optimizer reads few of their bytes, and copies none."""

import numpy as np
import pytest
from rule_kit import assert_same_values, op_types

from onnxsmith import ir, ops
from onnxsmith.ir import DataType
from onnxsmith.ops import op
from onnxsmith.optimizer import optimize


class Watched(ir.Tensor):
    def __init__(self, *shape, seed=0, available=True):
        self.array = np.random.default_rng(seed).uniform(-0.1, 0.1, shape).astype(np.float32)
        self.dtype, self.shape, self.available = DataType.FLOAT, shape, available
        self.views = self.scans = 0

    def numpy(self):
        self.views += 1
        return self.array

    def blocks(self):
        self.scans += 1
        return super().blocks()


def build(function, shape, *tensors):
    graph = ir.Graph([x := ir.Value("x", DataType.FLOAT, shape)])
    with ops.GraphBuilder(graph, {"": 20}):
        weights = [ir.constant(tensor, name=f"w{i}") for i, tensor in enumerate(tensors)]
        graph.add_output(function(x, *weights), "y")
    return ir.Model(graph, opset_imports={"": 20})


def norm(x, seed=0):
    statistics = np.random.default_rng(seed).uniform(0.5, 1, (4, x.shape[1])).astype(np.float32)
    return op.BatchNormalization(x, *statistics)


def stored(model):
    return [value for value in model.graph.initializers if value.rank > 1]


def thirds(x, w):
    a, b, c = (x @ op.Transpose(op.Slice(w, [i * 40], [i * 40 + 40])) for i in range(3))
    return a * b - c


MATRIX, IMAGE = (2, 3, 128), (1, 128, 3)


@pytest.mark.parametrize(
    ("function", "shape", "size", "left"),
    [
        (lambda x, w: x @ op.Transpose(w), MATRIX, (64, 128), ["MatMul"]),
        (lambda x, w: x @ op.Reshape(w, [128, -1]), MATRIX, (64, 128), ["MatMul"]),
        (lambda x, w: x @ op.Concat(w, -w, axis=1), MATRIX, (128, 64), ["Neg", "Concat", "MatMul"]),
        (lambda x, w: x @ op.Cast(op.Cast(w, to=10), to=1), MATRIX, (128, 64), ["MatMul"]),
        (lambda x, w: x @ op.Split(w, [4, 60], axis=1)[1], MATRIX, (128, 64), ["MatMul"]),
        (lambda x, w: x @ op.Transpose(w * 3) / 8, MATRIX, (64, 128), ["MatMul"]),
        (lambda x, w: norm(op.Conv(x, w)) * 2, IMAGE, (64, 128, 2), ["Conv"]),
        (thirds, MATRIX, (120, 128), [*["MatMul"] * 3, "Mul", "Sub"]),
    ],
)
def test_folding_reads_nothing(function, shape, size, left):
    weight = Watched(*size)
    model = optimize(build(function, shape, weight))
    assert (op_types(model), weight.views) == (left, 0)
    assert all(value.name.startswith("w0") for value in stored(model))
    assert_same_values(build(function, shape, weight), model)


def test_a_tied_weight_stays_one_tensor():
    model = optimize(build(lambda x, w: x @ w @ op.Transpose(w) * 2, MATRIX, Watched(128, 8)))
    assert [value.name for value in stored(model)] == ["w0"]


def test_uses_that_fold_alike_share_the_result():
    def twice(x, w):
        return op.Tanh(x @ op.Transpose(w)) @ op.Transpose(w)

    model = optimize(build(twice, MATRIX, Watched(128, 128)))
    assert (op_types(model), len(stored(model))) == (["MatMul", "Tanh", "MatMul"], 1)


@pytest.mark.parametrize(("seed", "norms_left"), [(0, 0), (1, 2)])
def test_a_shared_kernel_takes_in_equal_norms_only(seed, norms_left):
    def siamese(x, w):
        return norm(op.Conv(x, w)) * norm(op.Conv(op.Tanh(x), w), seed)

    weight = Watched(8, 128, 2)
    model = optimize(build(siamese, IMAGE, weight))
    assert (op_types(model).count("BatchNormalization"), len(stored(model))) == (norms_left, 1)
    assert_same_values(build(siamese, IMAGE, weight), model)


def test_duplicates_are_read_in_full_only_where_samples_agree():
    tensors = [*(Watched(128, 128, seed=seed) for seed in (0, 0, 0, 1)), Watched(128, 5)]
    tensors[2].array[0, 1] = 7
    model = optimize(build(lambda x, a, b, c, d, e: x @ a @ b @ c @ d @ e, MATRIX, *tensors))
    assert [value.name for value in stored(model)] == ["w0", "w2", "w3", "w4"]
    assert ([tensor.scans for tensor in tensors], tensors[4].views) == ([1, 1, 1, 0, 0], 0)


def test_missing_weights_are_left_alone():
    def layers(x, a, b, c):
        return norm(op.Conv(x, a)) + op.Conv(x, b) * op.Neg(c)

    tensors = [Watched(*shape, available=False) for shape in [(4, 128, 3), (4, 128, 3), (1,)]]
    model = build(layers, IMAGE, *tensors)
    before = op_types(model)
    assert op_types(optimize(model)) == before
    assert not any(tensor.views for tensor in tensors)


def test_a_long_recipe_is_not_deferred_without_end():
    def doubling(x, w):
        for _ in range(60):
            w = (w + w) * 0.5
        return x @ w

    weight = Watched(128, 64)
    assert_same_values(build(doubling, MATRIX, weight), optimize(build(doubling, MATRIX, weight)))
