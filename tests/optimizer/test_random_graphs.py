"""Random graphs with dynamic axes compute the same after optimizing, in ONNX Runtime."""

import contextlib
import os
import random

import numpy as np
import onnx
import pytest

import onnxsmith
from onnxsmith import ir, ops
from onnxsmith.diagnostics import BuildError, OnnxsmithError
from onnxsmith.ir import DataType, dims
from onnxsmith.ops import op

END = 2**63 - 1
SIZES = [(3, 5), (1, 1), (4, 2), (0, 3), (2, 0)]
SEEDS = range(int(os.environ.get("RANDOM_GRAPHS", 250)))


class Steps:
    """Each public method adds a few nodes after the float tensor `x`, as exporters write them."""

    def __init__(self, seed, values):
        self.rng, self.arrays, self.values = (
            random.Random(seed),
            np.random.default_rng(seed),
            values,
        )

    def _weight(self, *shape):
        return self.arrays.uniform(-1, 1, shape).astype(np.float32)

    def _axis(self, x):
        return self.rng.randrange(-x.rank, x.rank)

    def _size(self, x, axis):
        shape = op.Shape(x)
        return (
            op.Unsqueeze(op.Gather(shape, axis), [0])
            if self.rng.random() < 0.7
            else (op.Slice(shape, [axis % x.rank], [axis % x.rank + 1]))
        )

    def _twin(self, x):
        return self.rng.choice([x, *(v for v in self.values if v.shape == x.shape)])

    def unary(self, x):
        return self.rng.choice([op.Relu, op.Neg, op.Abs, op.Tanh, op.Identity, op.Dropout])(x)

    def clip(self, x):
        return op.Clip(x, *sorted(self.rng.sample([-1.0, -0.3, 0.0, 0.5, 2.0], 2)))

    def constant_operand(self, x):
        shape = [d if isinstance(d, int) and self.rng.random() < 0.3 else 1 for d in (1, *x.shape)]
        shape = shape[self.rng.randrange(len(shape) + 1) :][:5]
        k = self.rng.choice(
            [*(np.full(shape, k, np.float32) for k in (0, 1, 2)), self._weight(*shape)]
        )
        if k.all() and self.rng.random() < 0.3:
            return x / (abs(k) + np.float32(self.rng.choice([0, 1])))
        return self.rng.choice([op.Add, op.Sub, op.Mul])(*self.rng.sample([x, np.asarray(k)], 2))

    def binary(self, x):
        return self.rng.choice([op.Add, op.Sub, op.Mul, op.Max])(x, self._twin(x))

    def where(self, x):
        test = self.rng.choice([x > 10.0, op.Not(x > 10.0), np.array(True), np.array([False])])
        return op.Where(test, x, self.rng.choice([self._twin(x), 0.5]))

    def casts(self, x):
        middle = self.rng.choice([DataType.DOUBLE, DataType.FLOAT])
        return op.Cast(op.Cast(x, to=middle), to=DataType.FLOAT)

    def transpose(self, x):
        return op.Transpose(x, perm=self.rng.sample(range(x.rank), x.rank))

    def unsqueeze(self, x):
        return op.Unsqueeze(x, [self.rng.randrange(-x.rank - 1, x.rank + 1)])

    def squeeze(self, x):
        return op.Squeeze(x, [x.shape.index(1)]) if 1 in x.shape and x.rank > 1 else x

    def flatten(self, x):
        return op.Flatten(x, axis=self.rng.randrange(x.rank + 1))

    def reshape(self, x):
        sizes = [self._size(x, axis) for axis in range(x.rank)]
        if self.rng.random() < 0.4:
            self.rng.shuffle(sizes)
        if len(sizes) > 1 and self.rng.random() < 0.5:
            at = self.rng.randrange(len(sizes) - 1)
            sizes[at : at + 2] = [sizes[at] * sizes[at + 1]]
        allowzero = self.rng.choice([None, 1])
        if not allowzero and 0 not in x.shape and self.rng.random() < 0.5:
            sizes[self.rng.randrange(len(sizes))] = [-1]
        return op.Reshape(
            x,
            op.Concat(*sizes, np.ones(self.rng.randrange(2), np.int64), axis=0),
            allowzero=allowzero,
        )

    def constant_reshape(self, x):
        kept = 0 if 0 in x.shape else self.rng.randrange(x.rank)  # ONNX rejects -1 beside 0
        return op.Reshape(x, [0] * kept + self.rng.choice([[-1], [1, -1], [-1, 1]]))

    def expand(self, x):
        other = self.rng.choice(self.values)
        lead = self.rng.choice([[1], [2], self._size(other, self._axis(other))])
        return op.Expand(x, op.Concat(lead, op.Shape(x), axis=0))

    def broadcast(self, x):
        mean = op.ReduceSum(x, [self._axis(x)])
        return op.Expand(mean, op.Shape(x)) - self.rng.choice([x, mean])

    def slice(self, x):
        start, end = self.rng.choice([0, 0, 1, -2]), self.rng.choice([END, END, 2, 3, -1])
        start, end, step = self.rng.choice(
            [(start, end, 1)] * 4 + [(start, end, 2), (-1, -END, -1)]
        )
        return op.Slice(x, [start], [end], [self._axis(x)], [step])

    def rotate(self, x):
        axis = self._axis(x)
        half = self._size(x, axis) / 2
        return op.Concat(
            op.Slice(x, half, [END], [axis]), op.Slice(x, [0], half, [axis]), axis=axis
        )

    def concat(self, x):
        return op.Concat(x, self._twin(x), axis=self._axis(x))

    def pad(self, x):
        pads = np.zeros((2, x.rank), np.int64)
        pads[:, -1] = self.rng.choice([(0, 0), (1, 2)])
        return op.Pad(x, pads.reshape(-1))

    def positions(self, x):
        count = op.Squeeze(self._size(x, -1), [0])
        return x + op.Cast(op.Range(0, count, 1), to=DataType.FLOAT) * 0.1

    def linear(self, x):
        if not isinstance(size := x.shape[-1], int) or not size:
            return x
        y = x @ op.Transpose(self._weight(4, size))
        return y + self._weight(4) if self.rng.random() < 0.7 else y

    def conv(self, x):
        if x.rank != 3 or not isinstance(size := x.shape[1], int) or not size:
            return x
        y = op.Conv(op.Pad(x, [0, 0, 1, 0, 0, 1]), self._weight(4, size, 2))
        return op.BatchNormalization(y, *self._weight(3, 4), abs(self._weight(4)) + np.float32(0.5))

    def branch(self, x):
        size = op.Squeeze(self._size(x, self._axis(x)), [0])
        test = self.rng.choice([size > 2, size > -1, op.Equal(size, 1)])
        return ops.branch(test, lambda: [op.Neg(-x)], lambda: [self.clip(self.binary(x))])[0]


def random_model(seed):
    n, m = dims.symbol("n"), dims.symbol("m")
    shapes = [(n, m, 4), (n, 4, m), (m, 6)]
    values = [ir.Value(f"x{i}", DataType.FLOAT, shape) for i, shape in enumerate(shapes)]
    graph, steps = ir.Graph(values, name="random"), Steps(seed, values)
    rng, imports = steps.rng, {"": steps.rng.choice([11, 13, 15, 18, 21, 23])}
    # A few kinds of step in each graph, so that like meets like.
    names = rng.sample(
        [name for name in vars(Steps) if not name.startswith("_")], rng.randint(2, 7)
    )
    with ops.GraphBuilder(graph, imports):
        for _ in range(rng.randint(4, 20)):
            x = values[-1] if rng.random() < 0.8 and len(values) > 3 else rng.choice(values)
            with contextlib.suppress(BuildError):  # the opset lacks something
                y = getattr(steps, rng.choice(names))(x)
                if y.rank and y.rank < 6:
                    values.append(y)
    for index, value in enumerate([values[-1], rng.choice(values)]):
        graph.add_output(value, f"y{index}")
    model = ir.Model(graph, opset_imports=imports, ir_version=ops.ir_version_for(imports))
    proto = ir.to_proto(model)
    del proto.graph.value_info[:]
    return proto


def node_count(proto):
    return ir.summarize(ir.from_proto(proto))["nodes"]


@pytest.mark.parametrize("seed", SEEDS)
def test_optimized_graph_computes_the_same(seed):
    original = random_model(seed)
    optimized = onnxsmith.optimize(original)
    onnx.checker.check_model(optimized, full_check=True)
    assert optimized.graph.input == original.graph.input
    assert [v.name for v in optimized.graph.output] == [v.name for v in original.graph.output]
    assert node_count(optimized) <= node_count(original)

    before, after = ops.Session(original), ops.Session(optimized, optimize=True)
    rewritten = ops.Session(original, optimize=True)
    arrays = np.random.default_rng(seed)
    for n, m in SIZES:
        shapes = [(n, m, 4), (n, 4, m), (m, 6)]
        feeds = {f"x{i}": arrays.uniform(-1, 1, s).astype(np.float32) for i, s in enumerate(shapes)}
        try:
            wanted = before.run(feeds)
            rewritten.run(feeds)
        except OnnxsmithError:  # as with a -1 in the Reshape of an empty tensor
            continue
        for want, got in zip(wanted, after.run(feeds), strict=True):
            scale = abs(want).max(initial=1)
            np.testing.assert_allclose(got, want, atol=1e-4 * scale, strict=True)
