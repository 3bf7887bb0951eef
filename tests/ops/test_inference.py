import contextlib
import itertools
import operator
import random

import numpy as np
import pytest
from graph_kit import build, floats, run

from onnxsmith import ir, ops
from onnxsmith.diagnostics import OnnxsmithError
from onnxsmith.ir import dims
from onnxsmith.ops import op
from onnxsmith.ops.inference import facts

END = 2**63 - 1


def size(x, axis):
    return op.Shape(x, start=axis, end=axis + 1)


def assert_agrees_with_runtime(function, shapes, opset=22, unknown=0):
    """Infer with symbols for all sizes, then compare at each of `shapes` that the runtime takes."""
    model = build(function, floats(*shapes[0]), dynamic=True, opset=opset)
    claims = [(value.shape, value.symbolic) for value in model.graph.outputs]
    vague = [any(getattr(dim, "anonymous", False) for dim in sizes) for sizes, _ in claims]
    assert sum(vague) <= unknown
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = None
    session, ran = ops.Session(model, threads=1), 0
    for shape in shapes:
        known = {dim.atom: n for dim, n in zip(model.graph.inputs[0].shape, shape)}
        with contextlib.suppress(OnnxsmithError):
            results = session.run({"x0": floats(*shape)})
            ran += 1
            for (sizes, items), result in itertools.compress(
                zip(claims, results), np.invert(vague)
            ):
                assert tuple(dims.substitute(dim, known) for dim in sizes) == result.shape, shape
                if items is not None:
                    assert [dims.substitute(x, known) for x in items] == result.ravel().tolist()
    assert ran


def inferred(text):
    model = ir.parse(f'<ir_version: 10, opset_import: ["": 20, "custom": 1]>\n{text}')
    return [str(value.type) for value in ops.infer_shapes(model).graph.outputs]


@pytest.mark.parametrize("step", [1, 2, 3, -1, -2])
def test_slices_with_constant_bounds(step):
    bounds = [-END - 1, -7, -2, -1, 0, 1, 3, 9] + [END] * (step > 0)

    def slices(x):
        return [op.Slice(x, [a], [b], [0], [step]) for a, b in itertools.product(bounds, bounds)]

    assert_agrees_with_runtime(slices, [(n,) for n in range(11)])


@pytest.mark.parametrize("step", [1, 2, -1])
def test_slices_with_symbolic_bounds_of_either_sign(step):
    def slices(x):
        n, m = size(x, 0), size(x, 1)
        bounds = [[0], [-1], n, n - 1, n - 3, m, -m, m - n, n / 2]
        return [op.Slice(x, a, b, [0], [step]) for a, b in itertools.product(bounds, bounds)]

    assert_agrees_with_runtime(slices, list(itertools.product(range(6), range(4))), unknown=40)


@pytest.mark.parametrize("seed", range(12))
def test_random_windows(seed):
    rng = random.Random(seed)
    kernel, stride, dilation = rng.randint(1, 4), rng.randint(1, 3), rng.randint(1, 2)
    pads = [rng.randrange(kernel), rng.randrange(kernel)]
    window = {"strides": [stride], "pads": pads, "dilations": [dilation]}
    weights = floats(2, 2, kernel)

    def slide(x):
        return [
            op.Conv(x, weights, **window),
            op.Conv(x, weights, strides=[stride], auto_pad="SAME_UPPER"),
            op.ConvTranspose(x, weights, output_padding=[stride - 1], **window),
            op.ConvTranspose(x, weights, strides=[stride], auto_pad="SAME_LOWER"),
            *(op.MaxPool(x, kernel_shape=[kernel], ceil_mode=c, **window) for c in (0, 1)),
            op.AveragePool(x, kernel_shape=[kernel], ceil_mode=1, **window),
        ]

    assert_agrees_with_runtime(slide, [(1, 2, n) for n in range(7, 14)])


@pytest.mark.parametrize("seed", range(20))
def test_random_arithmetic_on_sizes(seed):
    rng = random.Random(seed)

    def compute(x):
        pool = [size(x, 0), size(x, 1)]
        for _ in range(8):
            a, b, k = rng.choice(pool), rng.choice(pool), rng.choice([-3, -1, 2, 4])
            choices = [
                *(lambda a, b, k: a + b, lambda a, b, k: a - b, lambda a, b, k: a * b),
                *(lambda a, b, k: a / k, lambda a, b, k: a % k, lambda a, b, k: op.Abs(a + k)),
                *(lambda a, b, k: op.Mod(a, k, fmod=1), lambda a, b, k: op.Min(a, b * k)),
            ]
            pool.append(rng.choice(choices)(a, b, k))
        return pool

    assert_agrees_with_runtime(compute, list(itertools.product((0, 1, 2, 5), (0, 1, 7))))


LAYOUTS = {
    "reshape": lambda x: op.Reshape(x, [-1, x.shape[2]], allowzero=1),
    "reshape_copy": lambda x: op.Reshape(x, [0, -1]),
    "reshape_multiple": lambda x: op.Reshape(op.Concat(x, x, axis=1), [2 * x.shape[0], -1]),
    "flatten": lambda x: op.Flatten(x, axis=-1),
    "split": lambda x: op.Split(x, axis=1, num_outputs=2),
    "pad": lambda x: op.Pad(x, op.Concat([1], size(x, 0), axis=0), None, [-1]),
    "tile": lambda x: op.Tile(x, op.Shape(x)),
    "range": lambda x: [op.Range(a, b, k) for a, b, k in ((1, x.shape[1], 2), (x.shape[0], 1, -2))],
    "expand": lambda x: op.Expand(op.Transpose(x), op.Shape(x)),
    "resize": lambda x: op.Resize(x, None, [1.0, 0.5, 2.5]),
    "einsum": lambda x: op.Einsum(x, x, equation="...ij,...kj"),
    "size": lambda x: [op.Size(x), op.ReduceProd(op.Slice(op.Shape(x), [-1], [0], [0], [-1]))],
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(name):
    assert_agrees_with_runtime(LAYOUTS[name], list(itertools.product((1, 2, 4), repeat=3)))


def test_a_size_that_may_be_zero_and_copy_another_is_not_claimed():
    model = build(lambda x: op.Reshape(x, [-1, x.shape[0]]), floats(2, 4), dynamic=True)
    assert all(dim.anonymous for dim in model.graph.outputs[0].shape)
    assert run(model, floats(0, 4))[0].shape == (0, 4)


def test_the_legacy_expand_idiom():
    text = """g (float[1, 1, 8] x, float[n] y) => (z) {
        n = Shape(y)
        rest = Constant<value_ints = [-1, -1]>()
        wanted = Concat<axis = 0>(n, rest)
        rank = Shape(wanted)
        ones = ConstantOfShape<value = int64[1] {1}>(rank)
        minus = Neg(ones)
        keep = Equal(wanted, minus)
        shape = Where(keep, ones, wanted)
        z = Expand(x, shape)
    }"""
    assert inferred(text) == ["f32[n, 1, 8]"]


def test_the_rank_outlives_unknown_sizes():
    text = "g (float[] x, int64[3] s, int64[1] a) => (y, z) { y = Reshape(x, s) z = Squeeze(y, a) }"
    assert inferred(text) == ["f32[?, ?, ?]", "f32[?, ?]"]


def test_only_input_shapes_are_trusted():
    text = """g (float[n, 3] x) => (float[1, 3] y, int32[5] z) {
        y = Relu(x)
        z = custom.Mystery(x)
    }"""
    assert inferred(text) == ["f32[n, 3]", "i32[...]"]


@pytest.mark.parametrize("junk", [None, -1, dims.symbol("?"), dims.symbol("None")])
def test_placeholder_sizes_equal_nothing(junk):
    x = ir.Value("x", ir.DataType.FLOAT, (junk, junk))
    ops.infer_shapes(ir.Model(ir.Graph([x]), opset_imports={"": 20}))
    assert dims.equal(*x.shape) is None


def test_a_carried_value_may_grow_while_another_stays():
    text = """g (float[2, 3] x, int64 n) => (a, b, rows) {
        a, b, rows = Loop(n, , x, x) <body = step (int64 i, bool go, float[2, 3] p, float[2, 3] q)
                => (bool on, float[2, 3] r, float[2, 3] s, float[2, 3] t) {
            on = Identity(go)
            r = Concat<axis = 0>(p, q)
            s = Neg(q)
            t = Abs(p)
        }>
    }"""
    assert inferred(text) == ["f32[?, 3]", "f32[2, 3]", "f32[?, ?, 3]"]


def test_what_one_branch_requires_stays_in_it():
    text = """g (float[n] x, float[4] w, bool c) => (y, z) {
        y = If(c) <then_branch = a () => (p) { p = Add(x, w) },
                   else_branch = b () => (q) { q = Neg(x) }>
        z = Abs(x)
    }"""
    assert inferred(text) == ["f32[?]", "f32[n]"]


def test_each_call_of_a_function_has_its_own_shapes():
    text = """g (float[n] x, int32[2, 3] w) => (a, b, c, d) {
        a, c = custom.Twice(x)
        b, d = custom.Twice(w)
    }
    <domain: "custom", opset_import: ["": 20]>
    Twice (v) => (r, s) { r = Concat<axis = 0>(v, v) s = NonZero(v) }"""
    assert inferred(text) == ["f32[2*n]", "i32[4, 3]", "i64[1, ?]", "i64[2, ?]"]


@pytest.mark.parametrize(
    "call",
    [
        "Transpose<perm = [7, 0]>(x)",
        "Concat<axis = 9>(x, x)",
        "Gather<axis = -5>(x, x)",
        "Conv(x, x)",
        "MaxPool<kernel_shape = [2], strides = [0]>(x)",
        'Einsum<equation = "abc,->q">(x)',
        "Reshape(x)",
        'Flatten<axis = "one">(x)',
        "Cast<to = 999>(x)",
        "Loop(x)",
    ],
)
def test_malformed_nodes_do_not_raise(call):
    assert len(inferred(f"g (float[2, 3] x) => (y) {{ y = {call} }}")) == 1


def test_required_equalities_are_told():
    with facts.listening() as heard:
        build(lambda a, b: (a @ b) + b, floats(2, 2), floats(2, 2), dynamic=True)
    told = [(str(fact.left), str(fact.right), fact.or_one) for fact in heard]
    assert told == [("x0_1", "x1_0", False), ("x0_0", "x1_0", True)]


def test_long_chains_keep_sizes_short():
    def chain(x):
        shortened = halved = x
        squared = size(x, 0)
        for _ in range(300):
            shortened = op.Slice(shortened, [1], [END], [0])
            halved = op.Pad(op.Slice(halved, [1], [-1], [0], [2]), [3, 0])
            squared = squared * squared + 1
        return shortened, halved, squared

    shortened, halved, squared = build(chain, np.zeros(4), dynamic=True).graph.outputs
    assert shortened.shape == (dims.maximum(dims.symbol("x0_0") - 300, 0),)
    assert len(repr(halved.shape)) < 500
    assert len(repr(squared.symbolic)) < 500


def test_a_function_keeps_nothing_from_one_call():
    text = """<ir_version: 10, opset_import: ["": 20, "custom": 1]>
    g (float[3] x) => (y) { y = custom.Outer(x) }
    <domain: "custom", opset_import: ["": 20]>
    Inner (v) => (r) { r = Neg(v) }
    <domain: "custom", opset_import: ["": 20, "custom": 1]>
    Outer (v) => (r) { c = Constant<value_int = 1>() u = custom.Inner(c) r = custom.Inner(v) }"""
    model = ops.infer_shapes(ir.parse(text))
    assert model.graph.outputs[0].shape == (3,)
    assert [function.graph.outputs[0].type for function in model.functions.values()] == [None] * 2


@pytest.mark.parametrize("opset", [13, 20])
@pytest.mark.parametrize("seed", range(15))
def test_sizes_become_tensors_of_the_same_value(seed, opset):
    rng, pool = random.Random(seed), []
    steps = [operator.add, operator.sub, operator.mul, dims.minimum, dims.maximum]

    def compute(x):
        pool.extend(x.shape)
        for _ in range(6):
            combined = rng.choice(steps)(rng.choice(pool), rng.choice([*pool, 2, -3]))
            pool.append(combined // rng.choice([1, 1, 2, -3, x.shape[0] + 1]))
        return op.Identity(pool)

    model = build(compute, floats(2, 2), dynamic=True, opset=opset)
    for shape in ((0, 1), (1, 0), (3, 7), (6, 2)):
        known = {dim.atom: n for dim, n in zip(pool, shape)}
        assert run(model, floats(*shape))[0].tolist() == [dims.substitute(x, known) for x in pool]
