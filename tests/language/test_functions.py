import inspect
import pickle
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import onnx
import pytest
from language.scripts_kit import assert_same, check, f32, i64, op_types, run, run_cell, session

import onnxsmith
from onnxsmith import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT64,
    ModelBuilder,
    Opset,
    ScriptError,
    graph,
    ir,
    ops,
    opset13,
    script,
    traced,
)
from onnxsmith import opset18 as op
from onnxsmith.language import call_function

CUSTOM = Opset("org.example", 3)
T = TypeVar("T", FLOAT, DOUBLE)


@script(CUSTOM)
def leaky(x, slope: float = 0.25, flip: bool = False):
    """Leaks."""
    if flip:
        x = -x
    return op.LeakyRelu(x, alpha=slope) + op.CastLike(op.Constant(value_float=slope), x) - slope


@script(producer_name="tests", ir_version=11)
def outer(x: FLOAT["n"]) -> FLOAT["n"]:
    y = leaky(leaky(x), 0.5, flip=True)
    return y


def test_a_script_keeps_its_identity():
    assert (leaky.name, leaky.__name__, leaky.__doc__, leaky.opset) == (
        "leaky",
        "leaky",
        "Leaks.",
        CUSTOM,
    )
    assert list(inspect.signature(leaky).parameters) == ["x", "slope", "flip"]
    assert "def leaky(" in leaky.source


def test_attributes_stay_references():
    proto = leaky.to_function_proto()
    assert (proto.domain, list(proto.input), proto.doc_string) == ("org.example", ["x"], "Leaks.")
    assert [(x.name, x.f or x.i) for x in proto.attribute_proto] == [("slope", 0.25), ("flip", 0)]
    node = next(node for node in proto.node if node.op_type == "LeakyRelu")
    assert node.attribute[0].ref_attr_name == "slope"


def test_called_functions_and_their_opsets_are_collected():
    model = outer.to_model_proto()
    onnx.checker.check_model(model, full_check=True)
    assert list(model.functions) == [leaky.to_function_proto()]
    assert {x.domain: x.version for x in model.opset_import} == {"": 18, "org.example": 3}
    assert [x.name for x in model.graph.output] == ["y"]
    assert_same(run(model, f32(4, -8)), f32(-2, 2))
    assert_same(outer(f32(4, -8)), f32(-2, 2))


def test_options_of_the_call_override_the_decorators():
    model = outer.to_model_proto(ir_version=12, doc_string="d", opset_version=20)
    assert (model.producer_name, model.ir_version, model.doc_string) == ("tests", 12, "d")
    assert model.opset_import[0].version == model.functions[0].opset_import[0].version == 20
    model = leaky.to_model_proto(io_types=FLOAT[2, None], value_infos={"nothing": FLOAT})
    assert model.ir_version == 10
    assert model.graph.input[0].type == model.graph.output[0].type == FLOAT[2, None].to_type_proto()
    assert leaky.to_model_proto(io_types=FLOAT[2], opset_version=23).ir_version == 11


def test_value_infos_name_variables():
    @script
    def f(x: FLOAT[2]) -> FLOAT[2]:
        hidden = CUSTOM.Mystery(x, gain=2.0)
        return op.Relu(hidden)

    model = f.to_model_proto(value_infos={"hidden": FLOAT[2]})
    assert [(x.name, x.type) for x in model.graph.value_info] == [
        ("hidden", FLOAT[2].to_type_proto())
    ]


def test_a_required_attribute_is_refused_in_a_model():
    @script
    def f(x, axes: Sequence[int]):
        return op.Transpose(x, perm=axes)

    assert list(f.to_function_proto().attribute) == ["axes"]
    with pytest.raises(ScriptError, match="'axes' has no default"):
        f.to_model_proto()


def test_a_function_that_needs_its_arguments_is_inlined():
    @script
    def remainder(a, b):
        return a % b

    @script
    def shifted(x, axis: int, bias=None):
        return op.Softmax(x, axis=axis - 1) if bias is None else x + bias

    @script
    def f(x, y):
        return remainder(x, y) + shifted(x, 1) + shifted(x, 1, y)

    model = check(f, (f32(-3, -3), f32(2, 2)), want=lambda x, y: x % y + 0.5 + x + y)
    assert [x.name for x in model.functions] == ["shifted"]


def test_two_functions_with_one_name_stay_apart():
    def scaler(k):
        return script(lambda x: x * k)

    double, triple = scaler(2), scaler(3)
    assert (
        len(
            check(
                script(lambda x: double(x) + triple(x)), (f32(1),), want=lambda x: 5 * x
            ).functions
        )
        == 2
    )


def test_types():
    @script
    def f(x: T, y: T, items: Sequence[FLOAT[2]], bias: FLOAT[2] | None) -> tuple[FLOAT[2], INT64]:
        z = x * y + items[0]
        if op.OptionalHasElement(bias):
            z = z + op.OptionalGetElement(bias)
        return z, len(items)

    items = [f32(1, 1), f32(0, 0)]
    assert_same(f(f32(1, 2), 2, items, None), (f32(3, 5), 2))
    assert_same(f(f32(1, 2), 2, items, f32(1, 1)), (f32(4, 6), 2))
    model = f.to_model_proto(input_types=[FLOAT[2], FLOAT, Sequence[FLOAT[2]], FLOAT[2] | None])
    onnx.checker.check_model(model, full_check=True)
    assert_same(run(model, f32(1, 2), np.array(2, np.float32), items, f32(1, 1)), (f32(4, 6), 2))
    assert f.op_signature.inputs[0].dtypes == {FLOAT.dtype, DOUBLE.dtype}


def test_outputs_are_counted_from_the_assignment():
    @script
    def f(x):
        a, b = opset13.Split(x)
        (whole,) = opset13.Split(abs(x))
        values, _, _, counts = opset13.Unique(whole)
        return a - b, values, counts

    check(f, (f32(1, 2, 1, 5),), want=lambda x: (f32(0, -3), f32(1, 2, 5), i64([2, 1, 1])))


def test_onnx_tensors_serve_as_attributes_and_trailing_nones_are_dropped():
    @script
    def f(x):
        k = op.Constant(value=onnx.helper.make_tensor("k", onnx.TensorProto.FLOAT, [1], [2]))
        return op.Cast(op.Clip(x * k, 0, None), to=INT64)

    model = check(f, (f32(-1, 2),), want=lambda x: i64([0, 4]))
    assert [len(x.input) for x in model.graph.node if x.op_type == "Clip"] == [2]


def test_nested_functions_are_graph_attributes_and_capture():
    @script
    def f(x, scale, n):
        @graph()
        def step(total, row):
            if row > 1:
                total = total + row * scale
            return total, total

        def turn(i, going, v):
            return going, v * scale

        @graph()
        def each(item: FLOAT[...]):
            return item + scale

        _, sums = op.Scan(scale * 0, x, body=step, num_scan_inputs=1)
        mapped = op.SequenceMap([x, -x], body=each)
        return sums, op.Loop(n, True, x, body=turn), op.ConcatFromSequence(mapped, axis=0)

    want = f32(0, 4, 10), f32(8, 16, 24), f32(3, 4, 5, 1, 0, -1)
    check(f, (f32(1, 2, 3), np.array(2, np.float32), i64(3)), want=lambda *_: want)


def test_notebooks_string_annotations_and_missing_source():
    text = """
        from __future__ import annotations
        from onnxsmith import FLOAT, script

        @script
        def f(x: FLOAT[2], k: int = 3) -> FLOAT[2]:
            return x * k if x[0] == 1 else x
    """
    assert_same(run(run_cell(text, "<cell 1>")["f"].to_model_proto(), f32(1, 2)), f32(3, 6))
    f = script(eval("lambda x, y: x != y"))
    assert f.source is None and [x.name for x in f.op_signature.inputs] == ["x", "y"]
    assert_same(
        run(f.to_model_proto(input_types=[FLOAT[1]] * 2, output_types=[BOOL[1]]), f32(1), f32(1)),
        [[0]],
    )


class Foreign:
    def to_function_proto(self):
        return onnx.parser.parse_function("""<domain: "d", opset_import: ["" : 13]>
            f <gain> (x) => (y) {
                k = Constant <value_float: float = @gain> ()
                m = ReduceMax <axes = [0], keepdims = 0> (x)
                c = Greater(m, k)
                y = If(c) <then_branch = a () => (p) { p = Mul(x, k) },
                           else_branch = b () => (q) { q = Neg(x) }> }""")


@pytest.mark.parametrize("version", [13, 18, 23])
def test_functions_are_built_inline_under_a_graph_builder(version):
    @script
    def repeated(x, n):
        for i in range(n):
            x = leaky(x, 0.5) + i
        return x

    size = ir.dims.symbol("n")
    x = ir.Value("x", ir.DataType.FLOAT, (size,))
    model = ir.Model(ir.Graph([x]), opset_imports={"": version}, ir_version=11)
    with ops.GraphBuilder(model.graph, model.opset_imports, strict=False):
        for y in (
            repeated(x, size),
            traced(lambda v: op.Where(v == 4, 0, v))(x),
            call_function(Foreign(), x, gain=2.0),
        ):
            model.graph.add_output(y)
    assert_same(run(ir.to_proto(model), f32(4, -8)), (f32(5, -1), f32(0, -8), f32(8, -16)))


def test_scripts_call_foreign_functions():
    foreign = Foreign()

    @script
    def f(x):
        return foreign(x, 2.0)

    check(f, (f32(4, -8),), (f32(1, 1),), want=lambda x: x * 2 if x.max() > 2 else -x)


def test_a_foreign_function_brings_those_that_it_calls():
    class Caller:
        def __init__(self, function):
            self.function = function

        def to_function_proto(self):
            return onnx.parser.parse_function("""<domain: "d", opset_import: ["d" : 1]>
                g (x) => (y) { y = d.f <gain = 2.0> (x) }""")

    inner = Foreign()
    assert_same(call_function(Caller(lambda x: inner(x)), f32(4, -8)), f32(8, -16))


def test_the_model_builder():
    with ModelBuilder(op) as builder:
        x = builder.input("x", FLOAT["n", 2])
        with builder.scope("block"), builder.scope("dense"):
            y = leaky(x @ builder.initializer("weight", np.eye(2, dtype=np.float32)))
        with builder.subgraph() as body:
            total, row = body.input("total", FLOAT[2]), body.input("row", FLOAT[2])
            body.output(total + op.Where(row == 1, 0, row))
        builder.output(op.Scan(f32(0, 0), y, body=body.graph, num_scan_inputs=1), "sum")
    model = builder.to_model_proto()
    onnx.checker.check_model(model, full_check=True)
    assert "block.dense.weight" in [x.name for x in model.graph.initializer]
    assert "dense" in model.graph.node[0].name and "leaky" in op_types(model)
    assert_same(session(model).run(["sum"], {"x": f32([1, 2], [3, -4])}), f32(3, 1))


def test_an_optional_input_is_tested_with_is_none():
    @script
    def f(x: FLOAT[2], bias: FLOAT[2] | None = None) -> FLOAT[2]:
        if bias is not None:
            x = op.Relu(bias) + x + bias
        return x

    model = f.to_model_proto()
    for arrays, want in ((f32(1, 2),), f32(1, 2)), ((f32(1, 2), f32(1, -1)), f32(3, 1)):
        assert_same(run(model, *arrays), want)
        assert_same(f(*arrays), want)


@pytest.mark.parametrize(
    "use",
    [
        "{3: 2}.get(k, 5)",
        "2 if flag is True else 5",
        "2 if isinstance(k, int) else 5",
        "len(f'{k}') + 1",
        "16 * 2 ** -k",
    ],
)
def test_attributes_act_as_the_python_values_that_they_are(use):
    g = script(run_cell(f"def g(x, k: int, flag: bool):\n return x * ({use})", f"<{use}>")["g"])
    check(script(lambda x: g(x, 3, True)), (f32(1, 2),), want=lambda x: x * 2)


def test_a_list_is_returned_as_the_sequence_that_is_declared():
    @script
    def pair(x: FLOAT[2]) -> Sequence[FLOAT[2]]:
        return [x, -x]

    assert_same(pair(f32(1, 2)), [[1, 2], [-1, -2]])
    assert_same(run(pair.to_model_proto(), f32(1, 2))[0], [[1, 2], [-1, -2]])


@script
def at_module_level(x: FLOAT[2]):
    return -x


def test_a_script_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(at_module_level)) is at_module_level


def test_other_names_of_onnxscript(tmp_path):
    negated = onnxsmith.values.TracedOnnxFunction(op, lambda x: -x)
    assert_same(negated(onnxsmith.tensor.Tensor(f32(1, 2))), f32(-1, -2))
    (tmp_path / "w.bin").write_bytes(b"skip" + f32(3, 4).tobytes())
    weight = onnxsmith.external_tensor("w", FLOAT.dtype, [2], "w.bin", offset=4, length=8)

    @script
    def shifted(x: FLOAT[2]):
        return x + op.Constant(value=weight)

    onnx.save(shifted.to_model_proto(), tmp_path / "m.onnx")
    assert_same(run(onnx.load(tmp_path / "m.onnx"), f32(1, 2)), f32(4, 6))
