"""Each rule alone: graphs that it must rewrite, and near misses that it must leave."""

import numpy as np
import pytest
from rule_kit import assert_declines, assert_rewrites

from onnxsmith.optimizer import fusions, optimize, rule_names, runtime_fusions

FIRES, MISSES = [], []
SPECIAL = {"x": np.array([np.nan, np.inf, -np.inf, -0.0, 0.0, 2.5], np.float32)}


def graph(inputs, outputs, body, constants=""):
    return f"({inputs}) => ({outputs}) {f'<{constants}>' if constants else ''} {{ {body} }}"


def fires(name, before, after, **options):
    FIRES.append(pytest.param(name, before, after, options, id=f"{name}-{len(FIRES)}"))


def misses(name, before, **options):
    MISSES.append(pytest.param(name, before, options, id=f"{name}-{len(MISSES)}"))


def numbers(name, *shape, low=-1.0):
    data = np.random.default_rng(len(name) + sum(shape)).uniform(low, 1, shape).round(3)
    return f"float{list(shape)} {name} = {{{', '.join(map(str, data.flat))}}}"


def ints(**lists):
    return ", ".join(f"int64[{len(v)}] {k} = {{{str(v)[1:-1]}}}" for k, v in lists.items())


def vector(body, constants="", outputs="float[n] y"):
    return graph("float[n] x", outputs, body, constants)


# Duplicates and folding

fires(
    "merge_duplicate_nodes",
    vector("a = Add(x, k) b = Add(j, x) y = Mul(a, b)", "float k = {2}, float j = {2}"),
    "<float k = {2}> { a = Add(x, k) y = Mul(a, a) }",
)
for body, constants in [
    ("a = Div(x, k) b = Div(x, j)", "float k = {0}, float j = {-0.0}"),
    ("a = Sub(x, k) b = Sub(k, x)", "float k = {2}"),
    ("a = Elu<alpha=1.0>(x) b = Elu<alpha=2.0>(x)", ""),
    ("a = RandomNormalLike(x) b = RandomNormalLike(x)", ""),
    ("a = Dropout(x, r, t) b = Dropout(x, r, t)", "float r = {0.5}, bool t = {1}"),
]:
    misses("merge_duplicate_nodes", vector(f"{body} y = Add(a, b)", constants))

fires(
    "fold_constants",
    vector("a = Neg(k) b = Mul(a, k) y = Add(x, b)", "float k = {3}"),
    "<float b = {-9}> { y = Add(x, b) }",
)
fires(
    "fold_constants",
    graph("float[n, 4] x", "int64 y", "s = Shape(x) g = Gather(s, i) y = Neg(g)", "int64 i = {1}"),
    "<int64 k = {-4}> { y = Identity(k) }",
)
misses("fold_constants", vector("r = RandomUniformLike(k) y = Add(x, r)", "float k = {3}"))
misses(
    "fold_constants",
    vector(
        "q = QuantizeLinear(k, s) d = DequantizeLinear(q, s) y = Add(x, d)",
        "float k = {3}, float s = {0.5}",
    ),
)
misses(
    "fold_constants",
    graph(
        "float[1] x", "float[999999] y", "c = ConstantOfShape(s) y = Add(x, c)", ints(s=[999999])
    ),
)

SIZE_TEST = "s = Shape(x) c = {}(s, k) y = Where(c, x, z)"
for test, size, answer in ("Equal", -1, 0), ("GreaterOrEqual", 0, 1), ("Less", 0, 0):
    fires(
        "decide_comparisons",
        vector(SIZE_TEST.format(test), f"int64 k = {{{size}}}, float z = {{7}}"),
        f"<bool[1] c = {{{answer}}}, float z = {{7}}> {{ y = Where(c, x, z) }}",
    )
for test in ("Equal", "Greater"):
    misses("decide_comparisons", vector(SIZE_TEST.format(test), "int64 k = {0}, float z = {7}"))

BRANCHES = """y = If(c) <then_branch = a () => (float[n] r) { r = Neg(x) },
    else_branch = b () => (float[n] r) { t = Abs(x) r = Sqrt(t) }>"""
fires("inline_constant_if", vector(BRANCHES, "bool c = {0}"), "{ t = Abs(x) y = Sqrt(t) }")
misses("inline_constant_if", graph("float[n] x, bool c", "float[n] y", BRANCHES, "bool c = {0}"))

fires(
    "merge_duplicate_weights",
    vector("a = Add(x, k) y = Mul(a, j)", "float k = {2}, float j = {2}"),
    "<float k = {2}> { a = Add(x, k) y = Mul(a, k) }",
)
misses(
    "merge_duplicate_weights",
    vector("a = Div(x, k) y = Div(a, j)", "float k = {0}, float j = {-0.0}"),
)

fires(
    "recompute_sizes",
    graph(
        "float[n, m] x",
        "float[m, 3] y",
        """r = Relu(x) s = Shape(r) g = Gather(s, i) u = Unsqueeze(g, a) t = Concat<axis=0>(u, k)
        y = ConstantOfShape(t)""",
        "int64 i = {1}, " + ints(a=[0], k=[3]),
    ),
    f"<{ints(k=[3])}> {{ u = Shape<start=1>(x) t = Concat<axis=0>(u, k) y = ConstantOfShape(t) }}",
)
misses(
    "recompute_sizes",
    graph(
        "float[1, 1, h] x",
        "float[a, b, c] y",
        "p = MaxPool<kernel_shape=[2], strides=[2]>(x) s = Shape(p) t = Add(s, s) "
        "y = ConstantOfShape(t)",
    ),
)

# No-ops

RELU = "{ y = Relu(x) }"
fires("remove_identity", vector("t = Identity(x) y = Relu(t)"), RELU)
fires("remove_identity", vector("t = Relu(x) y = Identity(t)"), RELU)
misses("remove_identity", vector("y = Identity(x)"))

DROPOUT = "t, m = Dropout(x, r, on) y = Relu(t)"
fires("remove_dropout", vector(DROPOUT, "float r = {0.5}, bool on = {0}"), RELU)
fires("remove_dropout", vector("t = Dropout<ratio=0.5>(x) y = Relu(t)"), RELU, opset=10)
misses("remove_dropout", vector(DROPOUT, "float r = {0.5}, bool on = {1}"))
misses("remove_dropout", vector(DROPOUT, "float r = {0.5}, bool on = {0}", "float[n] y, bool[n] m"))

for kind, size in ("Reshape", -1), ("Expand", 1), ("Tile", 1):
    fires("remove_unchanged_shape", vector(f"t = {kind}(x, s) y = Relu(t)", ints(s=[size])), RELU)
misses("remove_unchanged_shape", vector("t = Expand(x, s) y = Relu(t)", ints(s=[3]), "float[3] y"))
misses(
    "remove_unchanged_shape",
    vector("t = Expand(x, s) y = Relu(t)", ints(s=[1, 1]), "float[1, n] y"),
)

for call in ("Concat<axis=0>", "Sum", "Split<num_outputs=1>"):
    fires("remove_single_operand", vector(f"t = {call}(x) y = Relu(t)"), RELU)
misses("remove_single_operand", vector("t = Sum(x, x) y = Relu(t)"))

fires("remove_empty_pad", vector("t = Pad(x, p) y = Relu(t)", ints(p=[0, 0])), RELU)
fires("remove_empty_pad", vector("t = Pad<pads=[0, 0]>(x) y = Relu(t)"), RELU, opset=9)
misses("remove_empty_pad", vector("t = Pad(x, p) y = Relu(t)", ints(p=[1, -1])))

for call, k in ("Mul(k, x)", 1), ("Div(x, k)", 1), ("Sub(x, k)", 0), ("Add(x, k)", -0.0):
    fires(
        "remove_neutral_operand",
        vector(f"t = {call} y = Reciprocal(t)", f"float k = {{{k}}}"),
        "{ y = Reciprocal(x) }",
        feeds=SPECIAL,
    )
fires("remove_neutral_operand", vector("t = Add(x, k) y = Relu(t)", "float k = {0}"), RELU)
for call, k in ("Add(x, k)", 0), ("Sub(x, k)", -0.0):  # kept, as a Sum that the runtime keeps too
    fires(
        "remove_neutral_operand",
        vector(f"t = {call} u = Tanh(t) y = Reciprocal(u)", f"float k = {{{k}}}"),
        ["Sum", "Tanh", "Reciprocal"],
        feeds=SPECIAL,
    )
for call, k in ("Add(x, k)", 1e-8), ("Div(k, x)", 1):
    misses(
        "remove_neutral_operand",
        vector(f"t = {call} u = Tanh(t) y = Reciprocal(u)", f"float k = {{{k}}}"),
    )
misses(
    "remove_neutral_operand",
    vector("t = Mul(x, k) y = Relu(t)", "float[2] k = {1, 1}", "float[2] y"),
)

WHERE = "t = Where(c, z, x) y = Relu(t)"
fires("remove_decided_where", vector(WHERE, "bool c = {0}, float z = {1}"), RELU)
misses("remove_decided_where", vector(WHERE, "bool c = {1}, float z = {1}"))

fires("remove_repeated_unary", vector("a = Neg(x) b = Neg(a) y = Relu(b)"), RELU)
fires("remove_repeated_unary", vector("a = Relu(x) y = Relu(a)"), RELU, feeds=SPECIAL)
misses("remove_repeated_unary", vector("a = Floor(x) y = Abs(a)"))

# Casts

fires("remove_unchanged_type", vector("t = Cast<to=1>(x) y = Relu(t)"), RELU)
misses("remove_unchanged_type", vector("y = Cast<to=11>(x)", outputs="double[n] y"))
fires(
    "resolve_cast_like",
    vector("y = CastLike(x, k)", "double k = {0}", "double[n] y"),
    "{ y = Cast<to=11>(x) }",
)
misses(
    "resolve_cast_like",
    '<ir_version: 10, opset_import: ["" : 20, "vendor" : 1]> g '
    + vector("k = vendor.Make(x) t = CastLike(x, k) y = Cast<to=1>(t)"),
)
for source, middle, last, to, merges in [
    ("float", 11, "float16", 10, True),
    ("int32", 7, "float", 1, True),
    ("bool", 1, "int64", 7, True),
    ("int16", 1, "int32", 6, True),
    ("float", 10, "float", 1, False),
    ("float", 6, "bool", 9, False),
    ("int32", 1, "int64", 7, False),
    ("int8", 13, "float", 1, False),
    ("float16", 16, "float", 1, False),
    ("int16", 1, "int8", 3, False),
]:
    text = graph(f"{source}[n] x", f"{last}[n] y", f"t = Cast<to={middle}>(x) y = Cast<to={to}>(t)")
    if merges:
        fires("merge_casts", text, f"{{ y = Cast<to={to}>(x) }}")
    else:
        misses("merge_casts", text)

# Transposes and reshapes


def cube(body, outputs, constants=""):
    return graph("float[n, m, 4] x", outputs, body, constants)


SAME = "float[n, m, 4] y"
fires("remove_unchanged_order", cube("t = Transpose<perm=[0, 1, 2]>(x) y = Relu(t)", SAME), RELU)
misses("remove_unchanged_order", graph("float[n, n] x", "float[n, n] y", "y = Transpose(x)"))
fires(
    "merge_transposes",
    cube("t = Transpose<perm=[1, 2, 0]>(x) y = Transpose(t)", "float[n, 4, m] y"),
    "{ y = Transpose<perm=[0, 2, 1]>(x) }",
)
misses("merge_transposes", cube("t = Transpose(x) u = Softmax(t) y = Transpose(u)", SAME))
SCALED = "t = Transpose<perm=[2, 0, 1]>(x) u = Mul(t, k) y = Transpose<perm=[1, 0, 2]>(u)"
fires(
    "merge_transposes_across_elementwise",
    cube(SCALED, "float[n, 4, m] y", "float k = {2}"),
    "<float k = {2}> { u = Mul(x, k) y = Transpose<perm=[0, 2, 1]>(u) }",
)
misses(
    "merge_transposes_across_elementwise", cube(SCALED, "float[n, 4, m] y", numbers("k", 4, 1, 1))
)

EMPTY = [{"x": np.ones(shape, np.float32)} for shape in [(2, 3, 4), (0, 3, 4), (2, 0, 4)]]
TARGET = "s = Shape<{}>(x) t = Concat<axis=0>(s, k) y = Reshape<allowzero=1>(x, t)"
fires(
    "make_reshape_constant",
    cube(TARGET.format("end=2"), "float[n, m, 2, 2] y", ints(k=[2, 2])),
    f"<{ints(t=[0, 0, 2, 2])}> {{ y = Reshape(x, t) }}",
    feeds=EMPTY,
)
fires(
    "make_reshape_constant",
    graph(
        "float[n, 4] x",
        "float[2, 2, n] y",
        "s = Shape<end=1>(x) t = Concat<axis=0>(k, s) y = Reshape<allowzero=1>(x, t)",
        ints(k=[2, 2]),
    ),
    f"<{ints(t=[2, 2, -1])}> {{ y = Reshape(x, t) }}",
    feeds=[{}, {"x": np.ones((0, 4), np.float32)}],
)
misses(  # [0, 4, -1] would fail on an empty batch
    "make_reshape_constant",
    cube(
        "a = Shape<end=1>(x) b = Shape<start=1, end=2>(x) t = Concat<axis=0>(a, k, b) "
        "y = Reshape<allowzero=1>(x, t)",
        "float[n, 4, m] y",
        ints(k=[4]),
    ),
)

UNSQUEEZES = "t = Unsqueeze(x, a) y = Unsqueeze(t, b)"
fires(
    "merge_unsqueezes",
    vector(UNSQUEEZES, ints(a=[-1], b=[0, -2]), "float[1, n, 1, 1] y"),
    f"<{ints(a=[0, 2, 3])}> {{ y = Unsqueeze(x, a) }}",
)
fires(
    "merge_unsqueezes",
    vector("t = Unsqueeze<axes=[0]>(x) y = Unsqueeze<axes=[0]>(t)", outputs="float[1, 1, n] y"),
    "{ y = Unsqueeze<axes=[0, 1]>(x) }",
    opset=11,
)
misses(
    "merge_unsqueezes",
    graph("float[n] x, int64[1] b", "float[p, q, r] y", UNSQUEEZES, ints(a=[0])),
)

fires(
    "merge_reshapes",
    cube("t = Reshape(x, a) y = Reshape(t, b)", "float[k, 2] y", ints(a=[-1], b=[-1, 2])),
    f"<{ints(b=[-1, 2])}> {{ y = Reshape(x, b) }}",
)
fires(
    "merge_reshapes",
    cube(
        "t = Unsqueeze(x, a) u = Transpose<perm=[1, 2, 0, 3]>(t) v = Squeeze(u, b) y = Relu(v)",
        SAME,
        ints(a=[0], b=[2]),
    ),
    RELU,
    feeds=EMPTY,
)
fires(  # the 0 copies a size of t, not of x
    "merge_reshapes",
    cube("t = Flatten<axis=2>(x) y = Reshape(t, b)", "float[k, 2, 2] y", ints(b=[0, 2, 2])),
    f"<{ints(b=[-1, 2, 2])}> {{ y = Reshape(x, b) }}",
    feeds=EMPTY,
)
misses(
    "merge_reshapes",
    cube("t = Transpose<perm=[1, 0, 2]>(x) y = Reshape(t, b)", "float[k] y", ints(b=[-1])),
)

EXPAND = "s = Shape<end=1>({}) t = Concat<axis=0>(s, k) y = Expand(x, t)"
fires(
    "make_expand_constant",
    graph("float[n, 1] x", "float[n, 3] y", EXPAND.format("x"), ints(k=[3])),
    f"<{ints(t=[1, 3])}> {{ y = Expand(x, t) }}",
)
misses(
    "make_expand_constant",
    graph("float[1, 1] x, float[n] z", "float[n, 3] y", EXPAND.format("z"), ints(k=[3])),
)
BROADCAST = "s = Shape(x) e = Expand(z, s) y = Sub(e, {})"
fires(
    "remove_expand_before_broadcast",
    graph("float[n, 4] x, float[4] z", "float[n, 4] y", BROADCAST.format("x")),
    "{ y = Sub(z, x) }",
)
misses(
    "remove_expand_before_broadcast",
    graph("float[n, 4] x, float[4] z", "float[n, 4] y", BROADCAST.format("z")),
)

# Slices and sequences

END = 2**63 - 1
fires("remove_whole_slice", vector("t = Slice(x, a, b) y = Relu(t)", ints(a=[0], b=[END])), RELU)
misses("remove_whole_slice", vector("t = Slice(x, a, b) y = Relu(t)", ints(a=[0], b=[512])))
misses(
    "remove_whole_slice",
    vector("t = Slice(x, a, b, c, a) y = Relu(t)", ints(a=[-1], b=[-END], c=[0])),
)

SLICES = "t = Slice(x, a, b, i) y = Slice(t, c, d, j)"
for given, merged in [
    (([1], [3], [-1], [1], [END], [0]), ints(a=[1, 1], b=[3, END], i=[2, 0])),
    (([1], [END], [2], [-2], [-1], [2]), ints(a=[2], b=[3], i=[2])),
    (([1], [4], [1], [1], [END], [1]), ints(a=[2], b=[4], i=[1])),
]:
    fires(
        "merge_slices",
        cube(SLICES, "float[p, q, r] y", ints(**dict(zip("abicdj", given)))),
        f"<{merged}> {{ y = Slice(x, a, b, i) }}",
    )
misses(
    "merge_slices",
    cube(SLICES, "float[p, q, r] y", ints(a=[0], b=[3], i=[0], c=[-1], d=[9], j=[0])),
)

HALVES = "p = Slice(x, a, b, i) q = Slice(x, c, d, i) y = Concat<axis=2>(q, p)"
fires(
    "merge_slices_into_split",
    cube(HALVES, SAME, ints(a=[0], b=[1], c=[1], d=[END], i=[-1])),
    f"<{ints(s=[1, 3])}> {{ p, q = Split<axis=2>(x, s) y = Concat<axis=2>(q, p) }}",
    feeds=EMPTY,
)
misses(
    "merge_slices_into_split",
    cube(HALVES, "float[n, m, 5] y", ints(a=[0], b=[2], c=[1], d=[END], i=[-1])),
)

fires(
    "simplify_concat",
    vector(
        "t = Concat<axis=0>(x, e, x) y = Concat<axis=-1>(t, x)", "float[0] e = {}", "float[k] y"
    ),
    "{ y = Concat<axis=-1>(x, x, x) }",
)
SPLIT = "p, q = Split<axis=2, num_outputs=2>(x) t = Concat<axis=2>({}) y = Relu(t)"
fires("simplify_concat", cube(SPLIT.format("p, q"), SAME), RELU)
misses("simplify_concat", cube(SPLIT.format("q, p"), SAME))
misses(
    "simplify_concat", cube("t = Concat<axis=0>(x, x) y = Concat<axis=1>(t, t)", "float[p, q, 4] y")
)

GATHER = "t = Gather<axis=2>(x, i) y = Relu(t)"
fires("remove_whole_gather", cube(GATHER, SAME, ints(i=[0, 1, 2, 3])), RELU)
misses("remove_whole_gather", cube(GATHER, SAME, ints(i=[0, 2, 1, 3])))


def scatter(options):
    body = f"t = ScatterND{options}(z, i, x) y = Relu(t)"
    return graph("float[2, n] x, float[2, n] z", "float[2, n] y", body, "int64[2, 1] i = {0, 1}")


fires("remove_overwritten_scatter", scatter(""), RELU)
misses("remove_overwritten_scatter", scatter('<reduction="add">'))

SEQUENCE = "t = Neg(x) s = SequenceConstruct(x) l = SequenceInsert(s, t{}) "
fires(
    "resolve_constructed_sequence",
    vector(SEQUENCE.format("") + "y = SequenceAt(l, i)", "int64 i = {-1}"),
    "{ y = Neg(x) }",
)
fires(
    "resolve_constructed_sequence",
    vector(SEQUENCE.format("") + "y = ConcatFromSequence<axis=0>(l)", outputs="float[k] y"),
    "{ t = Neg(x) y = Concat<axis=0>(x, t) }",
)
misses(
    "resolve_constructed_sequence",
    vector(SEQUENCE.format(", i") + "y = SequenceAt(l, i)", "int64 i = {0}"),
)
PIECE = "s = SplitToSequence<axis=2>(x, k) y = SequenceAt(s, i)"
fires(
    "resolve_split_sequence",
    cube(PIECE, "float[n, m, k] y", "int64 k = {3}, int64 i = {1}"),
    f"<{ints(a=[3], b=[6], i=[2])}> {{ y = Slice(x, a, b, i) }}",
)
fires(
    "resolve_split_sequence",
    cube(
        "s = SplitToSequence<axis=2, keepdims=0>(x) y = SequenceAt(s, i)",
        "float[n, m] y",
        "int64 i = {1}",
    ),
    "<int64 i = {1}> { y = Gather<axis=2>(x, i) }",
)
misses("resolve_split_sequence", cube(PIECE, "float[n, m, k] y", "int64 k = {3}, int64 i = {-1}"))

# Arithmetic


def bounds(*values):
    return ", ".join(f"float {name} = {{{value}}}" for name, value in zip("abcd", values))


for body, given, merged in [
    ("t = Clip(x, a, b) y = Clip(t, c, d)", (-1, 1, 0, 3), (0, 1)),
    ("t = Clip(x, a, b) y = Clip(t, c, d)", (0, 1, 2, 3), (2, 2)),
    ("t = Relu(x) y = Clip(t, a, b)", (-1, 6), (0, 6)),
    ("t = Clip(x, a, b) y = Relu(t)", (-2, -1), (0, 0)),
]:
    after = f"<{bounds(*merged)}> {{ y = Clip(x, a, b) }}"
    fires("merge_clips", vector(body, bounds(*given)), after, feeds=SPECIAL)
misses("merge_clips", vector("t = Clip(x, a, b) y = Relu(t)", bounds(2, 1)))

fires(
    "merge_constant_operands",
    vector("t = Mul(a, x) y = Mul(t, b)", bounds(2, 3)),
    f"<{bounds(6)}> {{ y = Mul(x, a) }}",
    feeds=SPECIAL,
)
fires(
    "merge_constant_operands",
    graph("int64[n] x", "int64[n] y", "t = Add(x, a) y = Add(t, b)", ints(a=[2], b=[5])),
    f"<{ints(a=[7])}> {{ y = Add(x, a) }}",
)
misses("merge_constant_operands", vector("t = Add(x, a) y = Add(t, b)", bounds(1e7, -1e7)))
misses("merge_constant_operands", vector("t = Mul(x, a) y = Mul(t, b)", bounds(1e30, 1e30)))


def choice(outputs):
    body = "t = Not(c) y = Where(t, x, z)"
    return graph("float[n] x, float[n] z, bool[n] c", outputs, body)


fires("remove_not_before_where", choice("float[n] y"), "{ y = Where(c, z, x) }")
misses("remove_not_before_where", choice("float[n] y, bool[n] t"))

fires(
    "divide_by_root",
    vector("r = Sqrt(x) t = Div(a, r) y = Mul(t, x)", bounds(1)),
    "{ r = Sqrt(x) y = Div(x, r) }",
    feeds=SPECIAL,
)
misses("divide_by_root", vector("r = Sqrt(x) t = Div(a, r) y = Mul(t, x)", bounds(2)))

# Conv, Gemm and MatMul

KERNEL = numbers("w", 4, 2, 2)


def signal(body, constants, outputs="float[n, c, l] y"):
    return graph("float[n, 4, 6] x", outputs, body, constants)


def matrix(body, constants, outputs="float[n, 3] y"):
    return graph("float[n, 4] x", outputs, body, f"{numbers('w', 4, 3)}, {constants}".strip(", "))


PADDED = "t = Pad{}(x, p, k) y = Conv<group=2, pads=[1, 0]>(t, w)"
SPATIAL = ints(p=[0, 0, 1, 0, 0, 2])
fires(
    "fold_pad_into_conv",
    signal(PADDED.format(""), f"{KERNEL}, {SPATIAL}, float k = {{0}}"),
    f"<{KERNEL}> {{ y = Conv<group=2, pads=[2, 2]>(x, w) }}",
)
for mode, pads, fill in [
    ("", SPATIAL, 1),
    ('<mode="reflect">', SPATIAL, 0),
    ("", ints(p=[1, 0, 0, 0, 0, 0]), 0),
    ("", ints(p=[0, 0, -1, 0, 0, 0]), 0),
]:
    text = signal(PADDED.format(mode), f"{KERNEL}, {pads}, float k = {{{fill}}}")
    misses("fold_pad_into_conv", text)

fires(
    "remove_zero_bias",
    matrix("y = Gemm(x, w, b)", "float[3] b = {0, 0, 0}"),
    f"<{numbers('w', 4, 3)}> {{ y = Gemm(x, w) }}",
)
misses("remove_zero_bias", matrix("y = Gemm(x, w, b)", "float[3] b = {0, 1e-9, 0}"))

LINEAR = f"{numbers('w', 4, 3)}, {numbers('b', 3)}"
WRAPPED = "t = Reshape(x, f) g = Gemm(t, w, b) y = Reshape(g, s)"
for shape in [2, 5, 3], [5, 2, 3]:
    text = graph(
        "float[2, 5, 4] x", f"float{shape} y", WRAPPED, f"{LINEAR}, {ints(f=[-1, 4], s=shape)}"
    )
    if shape[0] == 2:
        fires("unwrap_gemm", text, f"<{LINEAR}> {{ t = MatMul(x, w) y = Add(t, b) }}")
    else:
        misses("unwrap_gemm", text)

AFFINE = "t = MatMul(x, w) y = Add(b, t)"
fires("fuse_gemm", matrix(AFFINE, numbers("b", 3)), f"<{LINEAR}> {{ y = Gemm(x, w, b) }}")
misses("fuse_gemm", matrix(AFFINE, numbers("b", 2, 3), "float[2, 3] y"))
misses("fuse_gemm", cube(AFFINE, "float[n, m, 3] y", LINEAR))

OUTER = "t = Transpose{}(x) y = MatMul(x, t)"
fires(
    "fold_transpose_into_gemm",
    graph("float[n, 4] x", "float[n, n] y", OUTER.format("")),
    "{ y = Gemm<transB=1>(x, x) }",
)
misses("fold_transpose_into_gemm", cube(OUTER.format("<perm=[0, 2, 1]>"), "float[n, m, m] y"))

STATISTICS = ", ".join([*(numbers(n, 4) for n in ("g", "oo", "mmm")), numbers("v", 4, low=0.1)])
NORM = "y = BatchNormalization(t, g, oo, mmm, v)"
for layer in ("Conv<group=2>(x, w)", "Conv<group=2>(x, w, g)", "ConvTranspose<group=2>(x, w, g)"):
    text = signal(f"t = {layer} {NORM}", f"{KERNEL}, {STATISTICS}")
    fires("fold_batch_norm", text, [layer.partition("<")[0]])
for options in ("<alpha=2.0, beta=3.0>", "<transB=1>"):
    constants = f"{numbers('w', 4, 4)}, {STATISTICS}"
    text = graph("float[n, 4] x", "float[n, 4] y", f"t = Gemm{options}(x, w, g) {NORM}", constants)
    fires("fold_batch_norm", text, ["Gemm"])
misses(
    "fold_batch_norm",
    signal(
        f"t = Conv<group=2>(x, w) {NORM}",
        f"{KERNEL}, {STATISTICS}",
        "float[n, c, l] y, float[n, c, l] t",
    ),
)
misses(
    "fold_batch_norm",
    signal(
        "t = Conv<group=2>(x, w) y, p, q = BatchNormalization<training_mode=1>(t, g, oo, mmm, v)",
        f"{KERNEL}, {STATISTICS}",
    ),
)

for call in ("Mul(k, t)", "Div(t, k)", "Add(t, k)", "Sub(t, k)"):
    text = signal(f"t = Conv<group=2>(x, w) y = {call}", f"{KERNEL}, {numbers('k', 4, 1)}")
    fires("fold_affine_into_layer", text, ["Conv"])
for call, constant in [
    ("Sub(k, t)", numbers("k", 4, 1)),
    ("Mul(t, k)", numbers("k", 5)),
    ("Div(t, k)", "float k = {0}"),
    ("Add(t, k)", "float k = {12582912}"),
]:
    text = signal(f"t = Conv<group=2>(x, w) y = {call}", f"{KERNEL}, {constant}")
    misses("fold_affine_into_layer", text)

QUERY = "t = MatMul(x, w) u = Add(t, b) v = {}(u) y = Div(v, k)"
fires(
    "fold_scale_into_matmul",
    cube(QUERY.format("Transpose"), "float[3, m, n] y", f"{LINEAR}, float k = {{8}}"),
    ["MatMul", "Add", "Transpose"],
)
misses(
    "fold_scale_into_matmul",
    cube(QUERY.format("Tanh"), "float[n, m, 3] y", f"{LINEAR}, float k = {{8}}"),
)

for call in ("Div(x, k)", "Div(k, x)"):
    text = matrix(f"t = {call} y = MatMul(t, w)", "float k = {8}")
    if call == "Div(x, k)":
        fires("fold_scale_before_matmul", text, ["MatMul"])
    else:
        misses("fold_scale_before_matmul", text)


def only(name):
    return lambda model: optimize(model, skip=set(rule_names()) - {name})


@pytest.mark.parametrize(("name", "before", "after", "options"), FIRES)
def test_fires(name, before, after, options):
    assert_rewrites(only(name), before, after, **options)


@pytest.mark.parametrize(("name", "before", "options"), MISSES)
def test_near_miss(name, before, options):
    assert_declines(only(name), before, **options)


def test_every_rule_has_a_case_and_a_near_miss():
    elsewhere = (*fusions.STANDARD, *runtime_fusions.PREPARING, *runtime_fusions.RULES)
    passes = ["share_cache", "keep_residuals_apart", "push_slices", "pack_tokens"]
    passes += ["merge_branch_tails", "check_attention_kernel"]
    passes += ["attend_by_sequence", "spell_out_attention"]  # each is tested in another file
    names = set(rule_names()) - {*passes, *(rule.name for rule in elsewhere)}
    for cases in (FIRES, MISSES):
        assert {case.values[0] for case in cases} == names
