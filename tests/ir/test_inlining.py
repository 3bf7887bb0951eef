import numpy as np
import onnx
import onnxruntime
import pytest

from onnxsmith import ir
from onnxsmith.diagnostics import GraphError

FEEDS = {"x": np.float32([-2, 3]), "c": np.array(True)}


def model_of(body, *functions, outputs="float[2] y", version=20):
    head = f'<domain: "l", opset_import: ["": {version}, "l": 1]'
    return ir.parse(
        '<ir_version: 10, opset_import: ["": 20, "l": 1]>'
        f"g (float[2] x, bool c) => ({outputs}) {{ {body} }}"
        + "".join(head + ("" if text.startswith(",") else "> ") + text for text in functions)
    )


def run(model):
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    return [output.tolist() for output in session.run(None, FEEDS)]


def branches(then, otherwise):
    return (
        f"<then_branch = t () => (float[2] r) {{ r = {then} }},"
        f" else_branch = e () => (float[2] r) {{ r = {otherwise} }}>"
    )


LEAKY = "leaky <a: float = 0.5> (p) => (q) { q = LeakyRelu <alpha: float = @a> (p) }"
BARE = "bare <a> (p) => (q) { q = LeakyRelu <alpha: float = @a> (p) }"
FORWARD = "forward <b> (p) => (q) { q = l.leaky <a: float = @b> (p) }"
SQUARE = "square (p) => (q) { x = Neg(p) q = Mul(x, x) }"
CHOOSE = """choose <body> (p) => (q) { x = Not(p)
    q = If(p) <then_branch: graph = @body, else_branch: graph = @body> }"""
CASES = {
    "given": (["y = l.leaky <a = 2.0> (x)", LEAKY], [-4, 3]),
    "default": (["y = l.leaky(x)", LEAKY], [-1, 3]),
    "absent": (["y = l.bare(x)", BARE], [-0.02, 3]),
    "forwarded": (["y = l.forward <b = 3.0> (x)", LEAKY, FORWARD], [-6, 3]),
    "forwarded absence": (["y = l.forward(x)", LEAKY, FORWARD], [-1, 3]),
    "twice": (["q = l.square(x) y = l.square(q)", SQUARE], [16, 81]),
    "in a subgraph": ([f"y = If(c) {branches('l.square(x)', 'Neg(x)')}", SQUARE], [4, 9]),
    "with a subgraph": (
        [
            "r = Abs(x) y = l.f <b = 2.0> (c, x, r)",
            "f <b> (p, x, z) => (q) { w = If(p) "
            f"{branches('l.leaky <a: float = @b> (x)', 'Neg(x)')}"
            " q = Add(w, z) }",
            LEAKY,
        ],
        [-2, 6],
    ),
    "graph-valued": (
        ["y = l.choose <body = b () => (float[2] q) { q = l.square(x) }> (c)", CHOOSE, SQUARE],
        [4, 9],
    ),
    "overloads": (
        [
            "a = l.f:neg(x) y = l.f:relu(a)",
            ', overload: "neg"> f (p) => (q) { q = Neg(p) }',
            ', overload: "relu"> f (p) => (q) { q = Relu(p) }',
        ],
        [2, 0],
    ),
    "omitted inputs": (
        [
            'k = Constant <value_float = 1.0> () a = l.f(x, "", k) y = l.f(a)',
            "f (p, low, high) => (q) { q = Clip(p, low, high) }",
        ],
        [-2, 1],
    ),
    "input as output": (["y = l.f(x)", "f (p) => (p) { }"], [-2, 3]),
    "one value twice": (["a, b = l.f(x) y = Add(a, b)", "f (p) => (q, q) { q = Abs(p) }"], [4, 6]),
    "omitted output": (
        ['a, "" = l.f(x) y = l.f(a)', "f (p) => (q, r) { r = Neg(p) q = Add(r, r) }"],
        [-8, 12],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    texts, expected = CASES[name]
    model = ir.inline(model_of(*texts))
    assert run(model) == [pytest.approx(expected)]
    assert (model.functions, model.opset_imports) == ({}, {"": 20})
    assert [value.name for value in model.graph.outputs] == ["y"]
    nodes = list(model.graph.all_nodes())
    assert all(user in nodes for node in nodes for user in node.successors())


def test_counts_and_a_second_run():
    model = model_of("a = l.forward(x) y = l.leaky(a)", LEAKY, FORWARD, SQUARE)
    result = ir.InlinePass()(model)
    assert result.modified
    assert result.counts == {("l", "forward", ""): 1, ("l", "leaky", ""): 2}
    assert not ir.InlinePass()(model).modified


def test_names_doc_strings_and_metadata():
    model = model_of("[first] a = l.square(x) y = l.square(a)", SQUARE)
    call, inner = model.graph.nodes()[0], model.functions["l", "square", ""].graph.nodes()[0]
    call.metadata_props.update(both="call", outer="call")
    inner.metadata_props.update(both="body")
    inner.doc_string, call.doc_string = "negates", "squares"
    nodes = ir.inline(model).graph.nodes()
    assert [node.outputs[0].name for node in nodes] == ["x_1", "a", "x_2", "y"]
    assert [node.name for node in nodes] == ["first/Neg", "first/Mul", None, None]
    assert [node.doc_string for node in nodes] == ["negates", "squares", "negates", ""]
    assert nodes[0].metadata_props == {"both": "body", "outer": "call"}


def test_calls_share_the_constants_of_a_function():
    model = model_of("a = l.square(x) y = l.square(a)", SQUARE)
    model.functions["l", "square", ""].graph.nodes()[1].replace_input_with(1, ir.constant(3.0))
    assert run(ir.inline(model)) == [[-18, 27]]
    assert len(ir.to_proto(model).graph.initializer) == 1


@pytest.mark.parametrize("keep", [["outer"], lambda function: function.name == "outer"])
def test_a_kept_function_has_its_own_calls_inlined(keep):
    outer = "outer <b> (p) => (q) { r = l.square(p) n = Neg(r) q = l.bare <a: float = @b> (n) }"
    model = model_of("a = l.square(x) y = l.outer <b = 2.0> (a)", outer, SQUARE, BARE)
    assert run(ir.inline(model, keep=keep)) == [[-32, -162]]
    assert list(model.functions) == [("l", "outer", "")]


def test_a_kept_function_keeps_a_call_that_may_need_a_default():
    model = ir.inline(model_of("y = l.forward(x)", LEAKY, FORWARD), keep=["forward"])
    assert run(ir.inline(model)) == [[-1, 3]]


def test_opsets_are_merged_and_converted_once():
    model = model_of("a = l.square(x) y = l.square(a)", SQUARE, version=13)
    model.functions["l", "square", ""].opset_imports["other"] = 3
    with pytest.raises(GraphError, match="version 13"):
        ir.inline(model)
    asked = []
    ir.inline(model, convert=lambda function, opsets: asked.append((function.name, opsets[""])))
    assert (asked, model.opset_imports) == ([("square", 20)], {"": 20, "other": 3})


DOUBLING = [f"f{i} (p) => (q) {{ r = l.f{i + 1}(p) q = l.f{i + 1}(r) }}" for i in range(80)]
BODY = "b () => (r) { r = If(p) <then_branch: graph = @g, else_branch: graph = @g> }"
PASSING = [f"f{i} <g> (p) => (q) {{ q = l.f{i + 1} <g = {BODY}> (p) }}" for i in range(25)]
LAST = "f25 <g> (p) => (q) { q = If(p) <then_branch: graph = @g, else_branch: graph = @g> }"


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["y = l.f(x)", "f (p) => (q) { q = l.h(p) }", "h (p) => (q) { q = l.f(p) }"], "f -> h"),
        (["a = l.square(x) y = l.square(a, a)", SQUARE], "too many inputs"),
        (["y, z = l.square(x)", SQUARE], "too many outputs"),
        (["y = l.f0(x)", *DOUBLING], "5,000,000 nodes"),
        (["y = l.f0 <g = b () => (r) { r = Neg(x) }> (c)", *PASSING, LAST], "5,000,000 nodes"),
    ],
    ids=range(5),
)
def test_errors_leave_the_model_as_it_was(texts, message):
    model = model_of(*texts)
    before = ir.to_proto(model)
    with pytest.raises(GraphError, match=message):
        ir.inline(model)
    assert ir.to_proto(model) == before


def test_deep_calls_meet_no_recursion_limit():
    chain = [f"f{i} (p) => (q) {{ r = Neg(p) q = l.f{i + 1}(r) }}" for i in range(1501)]
    model = ir.inline(model_of("[top] y = l.f0(x)", *chain, "f1501 (p) => (p) { }"))
    assert len(model.graph) == 1502
    assert max(len(node.name) for node in model.graph) < 250


@pytest.mark.parametrize("seed", range(20))
def test_random_call_graphs_with_clashing_names(seed):
    rng = np.random.default_rng(seed)

    def body(known, callees):
        lines = []
        for name in [*(n for n in rng.permutation(list("abpqx")) if n not in known), "y"]:
            operator = rng.choice(["Add", "Sub", "Max", *(f"l.f{i}" for i in range(callees))])
            lines.append(f"{name} = {operator}({known[-1]}, {rng.choice(known)})")
            known.append(name)
        return " ".join(lines)

    functions = [f"f{i} (p, q) => (y) {{ {body(['p', 'q'], i)} }}" for i in range(3)]
    model = model_of(body(["x"], 3), *functions)
    expected = run(model)
    assert run(ir.inline(model)) == expected
