"""What code that was written for onnx-ir relies on."""

import numpy as np
import onnx
import pytest

from onnxsmith import GraphError, ir
from onnxsmith.ir.names import module_of

TEXT = """<ir_version: 10, opset_import: ["" : 20]>
    g (float[n, 2] x) => (float[n, 2] y) <float w = {2}> {
        c = Constant <value_floats = [1.0, 2.0]> ()
        a = Neg(x)  b = Neg(a)  d = Mul(b, w)  y = Add(d, c) }"""


def test_a_named_size_equals_its_name_and_hashes_alike():
    n = ir.parse(TEXT).graph.inputs[0].shape[0]
    assert n == "n" and n != "m" and n in {"n"} and {n: 1}["n"] == 1
    assert n == ir.SymbolicDim("n") == (2 * n) // 2 and (2 * n) // 2 in {"n"}
    assert n + 1 != "n" and ir.SymbolicDim(None) != ir.SymbolicDim(None)
    with pytest.raises(TypeError, match="formula"):
        assert n + 1 == "n + 1"


def test_a_constant_node_has_a_value_that_follows_its_attribute():
    model = ir.parse(TEXT)
    node = model.graph.nodes()[0]
    (value,) = node.outputs
    assert value.const_value is value.const_value
    assert value.const_value.numpy().tolist() == [1, 2]
    node.attributes["value_floats"][0] = 5.0
    assert value.const_value.numpy().tolist() == [5, 2]
    copy = ir.clone(model).graph.nodes()[0]
    copy.op_type = "RandomNormal"
    assert copy.outputs[0].const_value is None
    assert [tensor.name for tensor in ir.to_proto(model).graph.initializer] == ["w"]


def test_an_assigned_constant_reaches_the_file_or_is_refused():
    model = ir.parse(TEXT.replace("x) =>", "x, float w) =>"))
    model.graph.nodes()[0].outputs[0].const_value = ir.tensor([3.0, 4.0])
    (attribute,) = ir.to_proto(model).graph.node[0].attribute
    assert onnx.numpy_helper.to_array(attribute.t).tolist() == [3, 4]
    with pytest.raises(GraphError, match="default"):
        model.graph.inputs[1].const_value = ir.tensor(5.0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ir.TensorType(ir.DataType.FLOAT),
        lambda: ir.tensor(onnx.numpy_helper.from_array(np.ones(2))),
        lambda: ir.tensor(np.uint16([0x3F80]), ir.DataType.BFLOAT16),
        lambda: ir.tensor(np.uint8([0x38]), ir.DataType.FLOAT8E4M3FN),
    ],
)
def test_a_call_that_would_mean_something_else_is_refused(make):
    with pytest.raises(TypeError):
        make()


def test_the_standard_domain_has_one_spelling():
    assert ir.Node("ai.onnx", "Relu").op_identifier() == ("", "Relu", "")


def test_a_pass_checks_the_model_before_and_after():
    class Renaming(ir.Pass):
        def requires(self, model):
            names.append(model.graph.name)

        ensures = requires

        def call(self, model):
            model.graph.name = "new"
            return ir.PassResult(model, True)

    names = []
    Renaming()(ir.to_proto(ir.parse(TEXT)))
    assert names == ["g", "new"]


def test_what_a_value_is():
    graph = ir.parse(TEXT).graph
    values = graph.inputs[0], graph.initializers[0], graph.nodes()[0].outputs[0]
    assert [(v.is_graph_input(), v.is_initializer(), v.index()) for v in values] == [
        (True, False, None),
        (False, True, None),
        (False, False, 0),
    ]
    assert "w" in graph.initializers and "x" not in graph.initializers


def test_passes_in_sequence_edit_groups_of_nodes():
    class RemoveOnePair(ir.Pass):
        def call(self, model):
            for node in model.graph:
                first = node.inputs and node.inputs[0].producer()
                if first and first.op_type == node.op_type == "Neg":
                    with pytest.raises(GraphError, match="still in use"):
                        model.graph.remove([first, node])
                    node.outputs[0].replace_all_uses_with(first.inputs[0])
                    model.graph.remove([first, node])
                    model.meta["seen"] = True
                    return ir.PassResult(model, True, {"pairs": 1})
            return ir.PassResult(model, False)

    model = ir.parse(TEXT.replace("d = Mul(b, w)", "e = Neg(b)  f = Neg(e)  d = Mul(f, w)"))
    assert ir.Sequential(RemoveOnePair(), steps=5)(model).counts == {"pairs": 2}
    first = model.graph.nodes()[0]
    model.graph.insert_after(first, [ir.Node("", kind, first.outputs) for kind in ("Abs", "Exp")])
    assert [node.op_type for node in model.graph] == ["Constant", "Abs", "Exp", "Mul", "Add"]
    assert model.meta["seen"] and not ir.to_proto(model).metadata_props


def test_values_are_numbered_within_their_module():
    def names(*paths):
        graph = ir.Graph([value := ir.Value("x")])
        for path in paths:
            graph.append(node := ir.Node("", "Neg", [value], origin=ir.Origin(module_path=path)))
            (value,) = node.outputs
        return [node.output[0] for node in ir.to_proto(graph).node]

    assert names("a.0", "b", "b") == ["a.0/neg", "b/neg", "b/neg_1"]
    assert names("a.0", "a.0", "b", "b")[2:] == ["b/neg", "b/neg_1"]


@pytest.mark.parametrize("name", ["layer1.0.conv/Conv_1", "/layer1/layer1.0/conv/Conv", "node_3"])
def test_the_module_is_read_from_each_exporters_names(name):
    node = ir.Node("", "Conv", name=name)
    if "/" not in name:
        scopes = ["", "layer1", "layer1.0", "layer1.0.conv", "conv2d"]
        node.metadata_props["pkg.torch.onnx.name_scopes"] = repr(scopes)
    assert module_of(node) == ("layer1", "0", "conv")
