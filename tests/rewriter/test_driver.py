import random

import onnx
import pytest
from rule_kit import apply, assert_declines, assert_rewrites, assert_same_values, op_types, parse

from onnxsmith import RewriteError, ir, ops, script
from onnxsmith.ops import op
from onnxsmith.rewriter import Rewriter, as_function, call_function, constant_tensor, rewrite, rule

XY = "(float[n, 4] x) => (float[n, 4] y) "
LOCAL = '<ir_version: 10, opset_import: ["" : 20, "local" : 1]> g ' + XY
FUNCTION = '<domain: "local", opset_import: ["" : 20]> '


@rule(lambda x: op.Neg(op.Neg(x)))
def cancel_negations(x):
    return x


@rule(lambda x: op.Abs(-x), exclusive=True)
def drop_sign(x):
    return op.Abs(x)


@rule.on("Identity")
def drop_identity(node):
    return node.inputs[0]


@rule.on()
def fold(node):
    return [constant_tensor(value) for value in node.outputs]


@rule.on()
def merge_equal_nodes(node, match):
    first = match.state.get(key := (node.op_type, node.inputs))
    if first is not None and first.graph is node.graph and first.inputs == node.inputs:
        return first.outputs
    match.state[key] = node


def chain(op_type, length):
    graph = ir.Graph([value := ir.Value("x", ir.DataType.FLOAT, (2,))])
    for _ in range(length):
        graph.append(node := ir.Node("", op_type, [value]))
        (value,) = node.outputs
    graph.add_output(value, "y")
    return ir.Model(graph, opset_imports={"": 20})


def test_a_long_chain_needs_no_recursion():
    assert op_types(rewrite(chain("Neg", 5001), [cancel_negations])) == ["Neg"]


def test_outputs_keep_their_names_and_needed_copies():
    before = """(float[2] x) => (float[2] y, float[2] z, float[2] w) <float[2] k = {1, 2}> {
        a = Neg(x)  y = Neg(a)  b = Identity(y)  z = Identity(b)  w = Identity(k) }"""
    model = assert_rewrites([cancel_negations, drop_identity, fold], before, ["Identity"] * 3)
    assert [value.name for value in model.graph.outputs] == ["y", "z", "w"]


def test_subgraphs_and_values_that_they_capture():
    before = """(float[2] x, bool c) => (float[2] y) { t = Neg(x)  y = If(c) <
        then_branch = a () => (float[2] r) { u = Neg(t)  r = Exp(u) },
        else_branch = b () => (float[2] s) { s = Neg(t) }> }"""
    model = assert_rewrites(cancel_negations, before, ["If", "Exp", "Identity"])
    assert len(model.graph) == 1


def test_function_bodies_are_rewritten_except_where_the_caller_decides():
    @rule(lambda x, slope: op.LeakyRelu(x, alpha=slope))
    def spell_out(x, slope):
        return op.Where(x > 0, x, x * slope)

    text = f"""{LOCAL} {{ y = local.f<k=0.5>(x) }} {FUNCTION} f <k> (a) => (c) {{
        b = LeakyRelu<alpha=0.25>(a)  c = LeakyRelu<alpha: float = @k>(b) }}"""
    (function,) = assert_rewrites(spell_out, text, ["f"]).functions.values()
    kinds = [node.op_type for node in function.graph]
    assert kinds.count("LeakyRelu") == kinds.count("Where") == 1


def test_a_declined_attempt_leaves_nothing_behind():
    @rule(lambda x: -x)
    def hesitate(x):
        ops.Opset("other", 1).Thing(op.Reshape(x, [x.shape[0], 2, 2]))

    model = apply(hesitate, XY + "{ y = Neg(x) }")
    assert op_types(model) == ["Neg"] and model.opset_imports == {"": 23}
    assert model.graph.inputs[0].use_count() == 1


def test_an_error_in_a_rule_names_it():
    @rule(lambda x: -x)
    def broken(x):
        return op.Abs(x).missing

    model = parse(XY + "{ y = Neg(x) }")
    with pytest.raises(AttributeError, match="in the rule broken"):
        rewrite(model, [broken])
    assert op_types(model) == ["Neg"]


def test_a_node_is_tried_again_when_its_input_becomes_private():
    @rule(lambda x: op.Max(x, -x))
    def absolute(x):
        return op.Abs(x)

    before = XY + "{ t = Neg(x)  a = Abs(t)  b = Max(x, t)  y = Add(a, b) }"
    assert_rewrites([drop_sign, absolute], before, "{ a = Abs(x)  b = Abs(x)  y = Add(a, b) }")


def test_shapes_follow_a_replacement():
    text = """(float[2, 6] x) => (float[3, 4] y) <float[2] k = {9, 16}> {
        r = Sqrt(k)  s = Cast<to=7>(r)  t = Reshape(x, s)  y = Relu(t) }"""
    assert apply(fold, text).graph.outputs[0].shape == (3, 4)


@rule(lambda x: op.Flatten(x, axis=2))
def flatten_by_reshape(x):
    batch, length, width = x.shape
    return op.Reshape(x, [batch * length, width])


def test_sizes_are_computed_once_from_the_inputs():
    before = """(float[b, s, 4] x) => (float[?, 4] y) {
        p = Exp(x)  q = Relu(x)  f = Flatten<axis=2>(p)  g = Flatten<axis=2>(q)  y = Add(f, g) }"""
    sizes = ["Shape", "Shape", "Mul", "Concat"]
    after = ["Exp", "Relu", *sizes, "Reshape", "Reshape", "Add"]
    model = assert_rewrites(flatten_by_reshape, before, after)
    assert {node.inputs[0].name for node in model.graph if node.op_type == "Shape"} == {"x"}


def test_a_size_that_no_input_gives_declines():
    text = """(float[b, 2, 4] x, bool[b] c) => (float[?, 4] y) {
        t = Compress<axis=0>(x, c)  y = Flatten<axis=2>(t) }"""
    assert_declines(flatten_by_reshape, text)


def test_editing_in_place():
    @rule.on("Abs")
    def skip_negation(node):
        source = node.inputs[0].producer()
        if source is not None and source.op_type == "Neg":
            node.replace_input_with(0, source.inputs[0])
            return True

    assert_rewrites(skip_negation, XY + "{ a = Neg(x)  b = Neg(a)  y = Abs(b) }", "{ y = Abs(x) }")


def test_replacements_inherit_origin_names_and_metadata():
    model = parse(XY + "{ t = Neg(x)  [top] u = Abs(t)  y = Exp(u) }")
    root = model.graph.nodes()[1]
    root.origin, root.metadata_props["layer"] = ir.Origin(module_path="block.0"), "7"
    made = rewrite(model, [drop_sign]).graph.nodes()[0]
    assert made.origin == ir.Origin(module_path="block.0", rule="drop_sign")
    assert (made.name, made.outputs[0].name, made.metadata_props) == ("top", "u", {"layer": "7"})


def test_a_limit_stops_after_that_many_rewrites():
    text = XY + "{ a = Neg(x)  b = Neg(a)  c = Neg(b)  y = Abs(c) }"
    outcomes = []
    for limit in range(4):
        rewriter = Rewriter([cancel_negations, drop_sign], limit=limit)
        rewriter.run(model := ops.infer_shapes(parse(text)))
        outcomes.append((rewriter.count, rewriter.last_rule, len(model.graph)))
    last = (2, "drop_sign", 1)
    assert outcomes == [(0, None, 4), (1, "cancel_negations", 2), last, last]


def test_rules_that_undo_each_other_are_reported():
    @rule(lambda x: x + x)
    def to_product(x):
        return x * 2

    @rule(lambda x: x * 2)
    def to_sum(x):
        return x + x

    model = parse(text := XY + "{ a = Neg(x)  b = Neg(a)  y = Add(b, b) }")
    with pytest.raises(RewriteError, match="again: to_product, to_sum") as caught:
        rewrite(model, [cancel_negations, to_product, to_sum])
    assert caught.value.code == "rule-loop"
    assert_same_values(parse(text), model)


@pytest.mark.parametrize(
    "endless",
    [
        rule(lambda x: op.Relu(x))(lambda x: op.Relu(op.Relu(x))),
        rule.on("Relu")(lambda node: True),
    ],
)
def test_a_rule_that_never_settles_is_reported(endless):
    with pytest.raises(RewriteError, match="does not end"):
        apply(endless, XY + "{ y = Relu(x) }")


def test_moving_a_node_a_long_way_is_no_loop():
    @rule(lambda x: -op.Sin(x))
    def hoist(x):
        return op.Sin(-x)

    model = chain("Sin", 1000)
    model.graph.nodes()[-1].op_type = "Neg"
    assert op_types(rewrite(model, [hoist])) == ["Neg", *["Sin"] * 999]


@rule(lambda x, scale, slope: op.LeakyRelu(x * scale + 1, alpha=slope))
def outline(x, scale, match):
    return as_function(match, "local", "Block", x, scale)


def test_matches_become_calls_of_shared_functions():
    layers = [
        f"a{i} = Mul(x{i}, k)  b{i} = Add(a{i}, one)  x{i + 1} = LeakyRelu<alpha={slope}>(b{i})"
        for i, slope in enumerate([0.5, 0.5, 0.25])
    ]
    text = "(float[4] x0, float[4] k) => (float[4] x3) <float one = {1}> {" + " ".join(layers) + "}"
    model = assert_rewrites(outline, text, ["Block", "Block", "Block_1"])
    assert len(model.functions) == 2
    once = ir.to_text(model)
    assert ir.to_text(rewrite(model, [outline])) == once


def test_a_given_function_is_added_and_never_calls_itself():
    library = parse(f"{LOCAL} {{ y = local.sq(x) }} {FUNCTION} sq (a) => (b) {{ b = Mul(a, a) }}")
    (square,) = library.functions.values()

    @rule(lambda x: x * x)
    def use_square(x, match):
        return call_function(match, square, x)

    model = assert_rewrites(
        use_square, XY + "{ t = Mul(x, x)  y = Mul(t, t) }", ["sq"] * 2, opset=20
    )
    (function,) = rewrite(model, [use_square]).functions.values()
    assert [node.op_type for node in function.graph] == ["Mul"]


def test_a_script_as_a_replacement_inline_or_called():
    opset = ops.Opset("", 18)

    @script(ops.Opset("local", 1))
    def total(x):
        return opset.ReduceSum(x, [1])

    pattern, text = lambda x: op.ReduceL1(abs(x), [1]), "{ t = Abs(x)  y = ReduceL1<axes=[1]>(t) }"
    text = "(float[n, 4] x) => (float[n, 1] y)" + text
    inline = rule(pattern)(lambda x: total(abs(x)))
    called = rule(pattern)(lambda x, match: call_function(match, total, abs(x)))
    assert_rewrites(inline, text, ["Abs", "ReduceSum"], opset=12)
    assert_rewrites(called, text, ["Abs", "total"], opset=12)


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_reach_a_valid_fixed_point(seed):
    rng, names, lines = random.Random(seed), ["x"], []
    for index in range(40):
        kind = rng.choice(["Neg", "Neg", "Neg", "Abs", "Identity", "Sin", "Add", "Sub"])
        inputs = rng.choices(names[-4:], k=2 if kind in ("Add", "Sub") else 1)
        lines.append(f"v{index} = {kind}({', '.join(inputs)})")
        names.append(f"v{index}")
    outputs = ", ".join(f"float[n] {name}" for name in [*rng.sample(names[1:-1], 4), names[-1]])
    text = f"(float[n] x) => ({outputs}) {{ {' '.join(lines)} }}"
    rules = [cancel_negations, drop_sign, drop_identity, merge_equal_nodes]
    model = apply(rules, text)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    assert_same_values(parse(text), model)
    assert ir.to_text(model) == ir.to_text(apply(rules, text))
    assert Rewriter(rules).run(model) == 0


def test_a_rule_declines_where_its_replacement_needs_a_newer_opset():
    @rule(lambda x: op.Relu(x))
    def build_a_newer_operator(x):
        return op.DFT(x)

    assert_declines(
        build_a_newer_operator, "(float[1, 4, 2] x) => (float[1, 4, 2] y) { y = Relu(x) }", opset=13
    )
