"""The target onnxruntime, against the standard graph that it started from."""

from contextlib import nullcontext

import numpy as np
import onnxruntime
import pytest
from rule_kit import assert_same_values, op_types, parse
from webgpu_kit import right_or_refused, webgpu_session

import onnxsmith
from onnxsmith import ir, ops
from onnxsmith.ir import DataType
from onnxsmith.ops import op
from onnxsmith.optimizer.runtime_fusions import can_share_cache, fused_operators

BATCH, NEW, PAST = map(ir.dims.symbol, ("batch", "new", "past"))
HEADS, GROUPS, WIDTH = 4, 2, 16
INF = float("inf")


def rows():
    return op.Unsqueeze(op.Range(PAST, PAST + NEW, 1), [1])


def columns():
    return op.Range(0, PAST + NEW, 1)


def filled(value):
    return op.Expand(np.array(value, np.float32 if value is not True else bool), [NEW, PAST + NEW])


CAUSAL = {
    "plain": lambda real: columns() <= rows(),
    "padded": lambda real: (columns() <= rows()) & real,
    "strict": lambda real: (rows() > columns()) & real,
    "negated": lambda real: ~((columns() > rows()) | ~real),
    "window": lambda real: (columns() <= rows()) & (columns() > rows() - 2) & real,
    "additive": lambda real: op.Where(columns() - rows() >= 1, -INF, op.Cast(real, to=1)),
    "lower triangle": lambda real: op.Trilu(filled(True), PAST, upper=0) & real,
    "upper triangle": lambda real: op.Trilu(filled(-INF), PAST + 1) + op.Cast(real, to=1),
}
NOT_CAUSAL = {
    "one ahead": lambda real: (columns() <= rows() + 1) & real,
    "prefix": lambda real: (columns() <= rows()) | real,
    "reversed": lambda real: (columns() >= rows()) & real,
    "padding": lambda real: op.Expand(real, [NEW, 1]),
    "finite": lambda real: op.Where((columns() <= rows()) & real, np.float32(0), -1e30),
    "swapped": lambda real: op.Where(columns() <= rows(), -INF, op.Cast(real, to=1)),
    "wide triangle": lambda real: op.Trilu(filled(-INF), PAST + 2),
    "steps of two": lambda real: columns() <= rows() * 2,
}


def decoder(mask, rotary=None, bias=False, **attributes):
    rng, cache = np.random.default_rng(0), (BATCH, GROUPS, PAST, WIDTH)
    x = ir.Value("x", DataType.FLOAT, (BATCH, NEW, 32))
    real = ir.Value("real", DataType.BOOL, (BATCH, 1, 1, PAST + NEW))
    angles = ir.Value("angles", DataType.FLOAT, (BATCH, NEW, WIDTH // 2))
    pasts = [ir.Value(name, DataType.FLOAT, cache) for name in ("past_k", "past_v")]
    graph = ir.Graph([x, real, angles, *pasts], name="decoder")

    def heads(count):
        projected = x @ (rng.standard_normal((32, count * WIDTH), np.float32) / 4)
        projected = (
            projected + rng.standard_normal(count * WIDTH, np.float32) if bias else projected
        )
        return op.Transpose(op.Reshape(projected, [0, 0, count, WIDTH]), perm=[0, 2, 1, 3])

    with ops.GraphBuilder(graph, {"": 23}):
        q, k, v = heads(HEADS), heads(GROUPS), heads(GROUPS)
        if rotary is not None:
            tables = op.Cos(angles), op.Sin(angles)
            q, k = (op.RotaryEmbedding(y, *tables, interleaved=rotary) for y in (q, k))
        k, v = (op.Concat(past, new, axis=2) for past, new in zip(pasts, (k, v)))
        for value, name in zip((op.Attention(q, k, v, mask(real), **attributes), k, v), "ykv"):
            graph.add_output(value, name)
    return ir.Model(graph, opset_imports={"": 23}, ir_version=11)


def step(batch, new, past):
    rng = np.random.default_rng([batch, new, past])
    shapes = {"x": (batch, new, 32), "angles": (batch, new, WIDTH // 2)}
    shapes |= dict.fromkeys(("past_k", "past_v"), (batch, GROUPS, past, WIDTH))
    real = rng.random((batch, 1, 1, past + new)) < 0.7
    real[0, ..., :2] = False  # padding on the left, which leaves the first queries no key
    return {name: rng.standard_normal(s, np.float32) for name, s in shapes.items()} | {"real": real}


STEPS = [step(*sizes) for sizes in [(3, 5, 0), (3, 1, 5), (2, 3, 4), (1, 1, 0), (1, 2, 40)]]
LONG_STEPS = [step(*sizes) for sizes in [(2, 32, 0), (2, 40, 0), (1, 45, 7)]]


def fused(model, **options):
    """Through a file's form, in which the axis "past + new" is only a name."""
    return onnxsmith.optimize(ir.from_proto(ir.to_proto(model)), target="onnxruntime", **options)


@pytest.mark.parametrize("mask", CAUSAL | NOT_CAUSAL)
def test_only_a_causal_mask_fuses_and_every_mask_keeps_its_meaning(mask):
    model = decoder((CAUSAL | NOT_CAUSAL)[mask], rotary=0)
    result = fused(model)
    assert ("GroupQueryAttention" in op_types(result)) == (mask in CAUSAL)
    assert_same_values(model, result, STEPS)


OPTIONS = [
    {},
    {"rotary": 0},
    {"rotary": 1},
    {"rotary": 0, "bias": True, "scale": 0.1},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_one_product_makes_the_queries_keys_and_values(options):
    model = decoder(CAUSAL["window"], **options)
    types = op_types(result := fused(model))
    assert (types.count("MatMul"), types.count("Transpose")) == (1, 1)
    assert_same_values(model, result, STEPS)


@pytest.mark.parametrize("options", [*OPTIONS[2:], {"softcap": 2.0}], ids=str)
def test_decoding_on_webgpu(options):
    model = decoder(CAUSAL["window"], **options)
    session = webgpu_session(ir.to_proto(fused(model)).SerializeToString())
    for sizes in [(3, 5, 0), (3, 1, 5), (1, 2, 40), (2, 31, 0)]:
        feeds = step(*sizes)
        for got, wanted in zip(session.run(None, feeds), ops.Session(model).run(feeds)):
            np.testing.assert_allclose(got, wanted, atol=1e-4, err_msg=str(sizes))


@pytest.mark.parametrize("times", [1, 2])
def test_long_steps_on_webgpu_are_right_or_refused(times):
    result = model = decoder(CAUSAL["padded"], rotary=0)
    for _ in range(times):
        result = fused(result)
    assert op_types(result).count("If") == 1
    assert "MultiHeadAttention" not in fused_operators(result)
    assert_same_values(model, result, LONG_STEPS)
    session = webgpu_session(ir.to_proto(result).SerializeToString())
    for feeds in LONG_STEPS:
        with right_or_refused():
            got = session.run(None, feeds)[0]
            np.testing.assert_allclose(got, ops.Session(model).run(feeds)[0], atol=1e-4)


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("length", ["s", 40])
def test_long_attention_without_a_mask_on_webgpu_is_right_or_refused(length, times):
    kind = f"float[3, 2, {length}, 8]"
    result = model = parse(f"""
        ({kind} q, {kind} k, {kind} v) => ({kind} y) {{ y = Attention(q, k, v) }}""")
    for _ in range(times):
        result = fused(result)
    feeds = dict(zip("qkv", np.random.default_rng(0).standard_normal((3, 3, 2, 40, 8), np.float32)))
    assert_same_values(model, result, [feeds])
    session = webgpu_session(ir.to_proto(result).SerializeToString())
    with right_or_refused():
        got = session.run(None, feeds)
        np.testing.assert_allclose(got, ops.Session(model).run(feeds), atol=1e-4)


@pytest.mark.parametrize(("start", "step", "stays"), [(0, 1, False), (-1, 1, True), (0, -1, True)])
def test_a_lookup_of_the_whole_mask_goes(start, step, stays):
    graph = ir.Graph([mask := ir.Value("mask", DataType.BOOL, (BATCH, NEW))], name="lookup")
    with ops.GraphBuilder(graph, {"": 23}):
        row = op.Unsqueeze(op.Range(0, BATCH, 1), [1, 2, 3])
        column = op.Unsqueeze(op.Range(start, start + step * NEW, step), [1])
        indices = op.Concat(*(op.Expand(x, [BATCH, 1, NEW, 1]) for x in (row, column)), axis=-1)
        graph.add_output(op.GatherND(mask, indices), "y")
    result = fused(model := ir.Model(graph, opset_imports={"": 23}, ir_version=11))
    assert ("GatherND" in op_types(result)) == stays
    assert_same_values(model, result)


@pytest.mark.parametrize("new", [3, 40])
def test_one_buffer_serves_as_past_and_present(new):
    model = decoder(CAUSAL["padded"], rotary=0)
    result, feeds = fused(model), step(2, new, 4)
    assert can_share_cache(result, result.graph.inputs[3:])
    assert not can_share_cache(model, model.graph.inputs[3:])
    session = onnxruntime.InferenceSession(ir.to_proto(result).SerializeToString())
    binding, buffers = session.io_binding(), {}
    for name, array in feeds.items():
        if name.startswith("past"):
            array = np.pad(array, [(0, 0), (0, 0), (0, 50), (0, 0)], constant_values=9)
        buffers[name] = onnxruntime.OrtValue.ortvalue_from_numpy(array)
        binding.bind_ortvalue_input(name, buffers[name])
    binding.bind_output("y")
    binding.bind_ortvalue_output("k", buffers["past_k"])
    binding.bind_ortvalue_output("v", buffers["past_v"])
    session.run_with_iobinding(binding)
    y, k, _ = ops.Session(model).run(feeds)
    np.testing.assert_allclose(binding.copy_outputs_to_cpu()[0], y, atol=1e-5)
    np.testing.assert_allclose(buffers["past_k"].numpy()[:, :, : 4 + new], k, atol=1e-5)


@pytest.mark.parametrize("opset", [17, 23])
def test_a_named_opset_is_kept(opset):
    model = decoder(CAUSAL["padded"], rotary=0)
    result = fused(model, opset_version=opset)
    assert (result.opset_imports[""], "GroupQueryAttention" in op_types(result)) == (opset, True)
    assert_same_values(model, result, STEPS + LONG_STEPS)


@pytest.mark.parametrize("mask", ["", "bool[b, 1, s, t]", "float[1, 2, s, t]", "bool[s, t]"])
def test_attention_without_a_cache(mask):
    model = parse(f"""
        (float[b, 2, s, 8] q, float[b, 2, t, 8] k, float[b, 2, t, 8] v{mask and f", {mask} m"})
        => (float[b, 2, s, 8] y) {{ y = Attention(q, k, v{mask and ", m"}) }}""")
    result = fused(model)
    assert "MultiHeadAttention" in op_types(result)
    assert_same_values(model, result)


@pytest.mark.parametrize("length", [5, 31, 40])
def test_attention_without_a_cache_on_webgpu(length):
    model = parse("""
        (float[b, 2, s, 8] q, float[b, 2, t, 8] k, float[b, 2, t, 8] v, bool[b, 1, s, t] m)
        => (float[b, 2, s, 8] y) { y = Attention(q, k, v, m) }""")
    q, k, v = np.random.default_rng(0).standard_normal((3, 3, 2, length, 8), np.float32)
    mask = np.arange(length) < np.reshape([length, 2, 0], (3, 1, 1, 1))
    feeds = {"q": q, "k": k, "v": v, "m": mask.repeat(length, axis=2)}
    session = webgpu_session(ir.to_proto(fused(model)).SerializeToString())
    with right_or_refused() if length >= 32 else nullcontext():
        got = session.run(None, feeds)
        np.testing.assert_allclose(got, ops.Session(model).run(feeds), atol=1e-4)


@pytest.mark.parametrize(
    ("body", "types"),
    [
        ("t = Add(g, x) y = Gelu(t)", ["BiasGelu"]),
        ('t = Add(x, g) y = Gelu<approximate="tanh">(t)', ["FastGelu"]),
        ("t = Add(x, r) y = Gelu(t)", ["Add", "Gelu"]),
    ],
)  # fmt: skip
def test_sums_move_into_layers(body, types):
    inputs = "float[b, 3, 8] x, float[b, 3, 8] r, float[8] g"
    model = parse(f"({inputs}) => (float[b, 3, 8] y) {{ {body} }}")
    result = fused(model)
    assert op_types(result) == types
    assert_same_values(model, result)
    assert all(not node.domain for node in onnxsmith.optimize(model).graph)


@pytest.mark.parametrize(
    ("target", "batch"), [("onnx", "b"), ("onnxruntime", "b"), ("onnxruntime", 2)]
)
def test_the_runtime_does_not_build_its_slow_skip_layer_norm(target, batch, tmp_path):
    def run_by_the_runtime(model):
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "m.onnx"), 4
        onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
        return op_types(ir.load(tmp_path / "m.onnx"))

    model = parse(f"""
        (float[{batch}, 3, 8] x, float[8] g) => (float[{batch}, 3, 8] y) {{
            r = Sin(x) t = Add(r, x) n = LayerNormalization(t, g, g) y = Cos(n) }}""")
    result = onnxsmith.optimize(ir.clone(model), target=target)
    assert "SkipLayerNormalization" in run_by_the_runtime(model)
    assert "SkipLayerNormalization" not in run_by_the_runtime(result)
    assert_same_values(model, result)
