import copy
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from onnxsmith import ir
from onnxsmith.diagnostics import GraphError, Location

HEAD = '<ir_version: 10, opset_import: ["": 20]> '
BRANCHES = (
    HEAD
    + """g (float[N] x, bool c) => (float[N] y) <float k = {3}> {
    a = Neg(x)
    y = If(c) <then_branch = t () => (float[N] r) { r = Mul(a, k) },
               else_branch = e () => (float[N] r) <float m = {5}> { r = Add(x, m) }>
}"""
)


def run(model, **feeds):
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    return [x.tolist() for x in session.run(None, {k: np.asarray(v) for k, v in feeds.items()})]


def both_branches(model):
    return [run(model, x=np.float32([1]), c=c)[0] for c in (True, False)]


def canonical(message):
    """Without what carries no meaning: fields set to their default, and the order of value_info."""
    fields = {}
    for field, held in message.ListFields():
        if field.message_type:
            single = hasattr(held, "ListFields")
            held = canonical(held) if single else [canonical(item) for item in held]
            fields[field.name] = sorted(held, key=repr) if field.name == "value_info" else held
        elif held != field.default_value or field.containing_oneof:
            fields[field.name] = repr(held)
    return fields


def test_every_operator_test_of_onnx_survives():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    assert len(cases) > 1000
    for case in cases:
        back = ir.to_proto(ir.clone(ir.from_proto(case.model)))
        assert back == case.model or canonical(back) == canonical(case.model), case.name


def test_rare_fields_survive(tmp_path):
    proto = onnx.parser.parse_model(
        """<ir_version: 11, opset_import: ["": 20, "l": 1], producer_name: "p", model_version: 3>
        g (float[N, ?] x, seq(float[2]) s, map(int64, seq(float)) m, optional(int8) o,
           float w = {1}) => (float[N] y) <float[1] k = {2}>
        { y, "", z = l.f:one <s = 2.0, text = ["a", "b"]> (x, "", k) }
        <domain: "l", overload: "one", opset_import: ["": 20]>
        f <s, alpha: float = 0.5> (p) => (q) { q = LeakyRelu <alpha: float = @s> (p) }"""
    )
    graph, function, node = proto.graph, proto.functions[0], proto.graph.node[0]
    graph.value_info.append(helper.make_tensor_value_info("k", 1, [1]))
    graph.value_info.append(helper.make_tensor_value_info("z", 1, [-1, "?", "a + b"]))
    function.value_info.append(helper.make_tensor_value_info("q", 1, ["M"]))
    graph.input.append(helper.make_sparse_tensor_value_info("sparse", 1, [2, 2]))
    graph.input.add(name="opaque").type.opaque_type.name = "Thing"
    graph.input[0].type.denotation = "IMAGE"
    graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    graph.initializer.append(numpy_helper.from_array(np.arange(600.0), "large"))
    values, indices = helper.make_tensor("sp", 1, [1], [4]), helper.make_tensor("", 7, [1], [2])
    graph.sparse_initializer.append(sparse := helper.make_sparse_tensor(values, indices, [5]))
    graph.quantization_annotation.add(tensor_name="y").quant_parameter_tensor_names.add(key="k")
    node.device_configurations.add(configuration_id="c", pipeline_stage=1)
    proto.configuration.add(name="c", num_devices=2)
    proto.training_info.add().algorithm.name = "train"
    kind = graph.input[1].type
    given = {"a": sparse, "b": [sparse], "c": kind, "d": [kind], "e": [values], "f": b"\xff"}
    node.attribute.extend(helper.make_attribute(k, v, doc_string=k) for k, v in given.items())
    node.attribute.add(name="none", type=onnx.AttributeProto.FLOATS)
    for part in (proto, graph, function, node, *graph.input, *graph.output, *graph.initializer):
        part.doc_string = "doc é"
        part.metadata_props.add(key="key", value="value")

    model = ir.from_proto(proto)
    assert canonical(ir.to_proto(copy.deepcopy(model))) == canonical(proto)
    ir.save(model, tmp_path / "m.onnx")
    assert canonical(ir.to_proto(ir.load(tmp_path / "m.onnx"))) == canonical(proto)
    assert canonical(ir.to_proto(ir.from_proto(function))) == canonical(function)
    assert model.graph.nodes()[0].outputs[2].shape == (None, None, ir.dims.symbol("a + b"))


def test_names_are_made_unique_without_changing_the_model():
    model = ir.parse(BRANCHES)
    values = [value for node in model.graph.all_nodes() for value in node.outputs]
    for value in (*values, *model.graph.initializers):
        value.name = "x" if value not in model.graph.outputs else "y"
    for node in model.graph.all_nodes():
        node.name = "node"
    assert both_branches(model) == [[-3], [6]]
    assert [value.name for value in values] == ["x", "y", "x", "x"]


def test_unnamed_values_and_nodes_get_readable_names_and_no_file_path():
    x = ir.Value("x", ir.DataType.FLOAT, (ir.dims.symbol("n") * 2, ir.dims.symbol()))
    origin = ir.Origin(Location("/secret/model.py", 3), "layer.0")
    first = ir.Node("", "Add", [x, ir.constant(1.0)], origin=origin)
    second = ir.Node("", "Add", [first.outputs[0], x], origin=origin)
    graph = ir.to_proto(ir.Graph([x], second.outputs, nodes=[first, second]))
    assert [(node.name, node.input, node.output) for node in graph.node] == [
        ("layer.0/Add", ["x", "const"], ["layer.0/add_1"]),
        ("layer.0/Add_1", ["layer.0/add_1", "x"], ["layer.0/add"]),
    ]
    assert [dim.dim_param for dim in graph.input[0].type.tensor_type.shape.dim] == ["2*n", ""]
    assert b"secret" not in graph.SerializeToString()


def test_a_constant_of_one_branch_can_be_used_by_the_other():
    model = ir.parse(BRANCHES)
    then, otherwise = model.graph.nodes()[1].subgraphs
    then.nodes()[0].replace_input_with(1, otherwise.initializers[0])
    assert both_branches(model) == [[-5], [6]]
    assert [tensor.name for tensor in ir.to_proto(model).graph.initializer] == ["k", "m"]


def test_a_branch_can_return_an_outer_value_or_a_constant():
    model = ir.parse(BRANCHES)
    then, otherwise = model.graph.nodes()[1].subgraphs
    then.outputs, otherwise.outputs = model.graph.inputs[:1], [ir.constant([9.0])]
    assert both_branches(model) == [[1], [9]]


def test_a_function_holds_its_constants_as_nodes():
    model = ir.parse(
        """<ir_version: 10, opset_import: ["": 20, "l": 1]> g (float x) => (float y) { y = l.f(x) }
        <domain: "l", opset_import: ["": 20]> f (p) => (q) { q = Add(p, p) }"""
    )
    model.functions["l", "f", ""].graph.nodes()[0].replace_input_with(1, ir.constant(4.0))
    assert run(model, x=np.float32(1)) == [5]


def test_an_initializer_that_is_an_input_is_a_default_and_no_constant():
    model = ir.parse(HEAD + "g (float x = {2}) => (float y) { y = Neg(x) }")
    assert model.graph.inputs[0].const_value is None
    assert (run(model), run(model, x=np.float32(3))) == ([-2], [-3])


def test_an_old_ir_version_is_raised_only_for_a_new_constant():
    model = ir.parse(
        '<ir_version: 3, opset_import: ["": 8]> g (float x) => (float y) {y = Add(x, x)}'
    )
    assert ir.to_proto(model).ir_version == 3
    model.graph.nodes()[0].replace_input_with(1, ir.constant(4.0))
    assert run(model, x=np.float32(1)) == [5]


def test_an_unsorted_graph_loads_sorted():
    proto = onnx.parser.parse_model(BRANCHES)
    proto.graph.node.reverse()
    assert both_branches(ir.from_proto(proto)) == [[-3], [6]]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Neg(z)", "'z' is used, but nothing defines it"),
        ("y = Neg(x) y = Abs(x)", "'y' is defined twice"),
        ("y = Neg(z) z = Neg(y)", "depends on itself"),
        ("y = Neg(", "the text is not a model"),
        ("y = Neg <a = 99999999999999999999> (x)", "the text is not a model"),
        ("y = If(x) <b = g () => () {" * 5000, "nested"),
    ],
    ids=range(6),
)
def test_invalid_text_is_refused(body, message):
    with pytest.raises(GraphError, match=message):
        ir.parse(HEAD + f"g (float x) => (float y) {{ {body} }}")


def test_nesting_is_limited_to_what_protobuf_reads():
    def nested(depth):
        body = "y = Neg(x)"
        for _ in range(depth):
            body = f"y = If(x) <then_branch = g () => (float[1] y) {{ {body} }}>"
        return ir.parse(HEAD + f"g (float x) => (float y) {{ {body} }}")

    assert ir.to_proto(nested(30)).SerializeToString()
    with pytest.raises(GraphError, match="nested"):
        nested(31)


def test_a_value_whose_node_was_taken_out_is_not_written():
    model = ir.parse(BRANCHES)
    model.graph.take(model.graph.nodes()[0])
    with pytest.raises(GraphError, match="nothing defines it"):
        ir.to_proto(model)


def test_a_clone_shares_no_value_or_note():
    model = ir.parse(BRANCHES)
    model.graph.nodes()[0].metadata_props["a"] = "b"
    before, twin = ir.to_proto(model), ir.clone(model)
    negation = twin.graph.nodes()[0]
    negation.metadata_props["a"] = "c"
    negation.outputs[0].replace_all_uses_with(twin.graph.inputs[0])
    twin.graph.remove(negation)
    assert ir.to_proto(model) == before
    assert model.graph.initializers[0].use_count() == 1
    assert both_branches(twin) == [[3], [6]]


def test_extract_follows_captured_values():
    model = ir.parse(
        HEAD
        + """g (float[2] x, bool c, float unused) => (float[1] y) <float[1] a> {
        a, b = Split <num_outputs = 2> (x)
        y = If(c) <then_branch = t () => (float[1] r) { r = Add(a, b) },
                   else_branch = e () => (float[1] r) { r = Neg(b) }> }"""
    )
    x = np.float32([1, 2])
    assert run(ir.extract(model, outputs=["a"]), x=x) == [[1]]
    assert run(ir.extract(model, ["a", "x", "c"]), a=np.float32([10]), x=x, c=True) == [[12]]
    with pytest.raises(GraphError, match="also depend on the input 'c'"):
        ir.extract(model, ["x"], ["y"])
    with pytest.raises(GraphError, match="no value 'nothing'"):
        ir.extract(model, outputs=["nothing"])


def test_a_pass_leaves_a_proto_alone():
    class NegToAbs(ir.Pass):
        def call(self, model):
            model.graph.nodes()[0].op_type = "Abs"
            return ir.PassResult(model, modified=True)

    proto = onnx.parser.parse_model(BRANCHES)
    result = NegToAbs()(proto)
    assert (proto.graph.node[0].op_type, result.model.graph.node[0].op_type) == ("Neg", "Abs")


def test_printing():
    assert str(ir.parse(BRANCHES).graph).splitlines()[:6] == [
        "graph g(%x: f32[N], %c: bool[]) {",
        "    %a = Neg(%x)",
        "    %y: f32[N] = If(%c)",
        "        then_branch() {",
        "            %r: f32[N] = Mul(%a, %k=f32[]{3.0})",
        "            return %r",
    ]


def test_a_long_chain_meets_no_recursion_limit():
    graph = ir.Graph([value := ir.Value("x", ir.DataType.FLOAT, ())])
    for _ in range(20_000):
        graph.append(node := ir.Node("", "Neg", [value]))
        value = node.outputs[0]
    graph.outputs = [value]
    proto = ir.to_proto(copy.deepcopy(ir.Model(graph, opset_imports={"": 20})))
    proto.graph.node.reverse()
    assert len(ir.extract(ir.from_proto(proto)).graph) == 20_000


def test_text_and_summary_take_a_proto_too():
    model = ir.parse('<opset_import: ["": 20]> g (float x) => (float y) { y = Abs(x) }')
    assert ir.to_text(ir.to_proto(model)) == ir.to_text(model)
    assert ir.summarize(ir.to_proto(model))["operators"] == {"Abs": 1}
