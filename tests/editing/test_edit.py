import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from typer.testing import CliRunner

import onnxsmith
from onnxsmith import GraphError, VerificationError, ir
from onnxsmith.cli import app
from onnxsmith.editing import interface


def parse(text, opset=18):
    return ir.parse(f'<ir_version: 8, opset_import: ["" : {opset}]> g {text}')


def run(edited, **feeds):
    """The bare file in a default session."""
    proto = ir.to_proto(edited.model)
    onnx.checker.check_model(proto, full_check=True)
    return onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feeds)


def types(values):
    return {value.name: str(value.type) for value in values}


TEXT = """(int64[batch, seq] ids, int64[batch, seq] kinds)
    => (float[batch, seq] y, float[batch, seq] z)
    <float[3] table = {1, 2, 3}> {
    a = Gather(table, ids)  b = Gather(table, kinds)  hidden = Mul(a, b)
    sizes = Shape(ids)  y = Reshape(hidden, sizes)  z = Neg(a) }"""
IDS = np.array([[0, 2]])


def test_a_cut_reads_sizes_from_its_new_input():
    source = parse(TEXT)
    before = ir.to_text(source)
    edited = onnxsmith.edit(source, inputs=["hidden"], drop=["z"], rename={"hidden": "h"})
    assert edited.verification and ir.to_text(source) == before
    assert types(edited.model.graph.inputs) == {"h": "f32[batch, seq]"}
    assert run(edited, h=np.float32([[4, 5]]))[0].tolist() == [[4, 5]]
    assert not edited.model.graph.initializers


def test_inner_outputs_leave_only_the_inputs_that_they_need():
    edited = onnxsmith.edit(parse(TEXT), outputs=["b"], dtypes={"b": "int32"})
    (b,) = run(edited, kinds=IDS)
    assert (b.dtype, b.tolist()) == (np.int32, [[1, 3]])


@pytest.mark.parametrize("opset", [9, 13, 21])
def test_types_pins_and_sizes_together(opset):
    edited = onnxsmith.edit(
        parse(TEXT, opset), dtypes={"ids": np.int32}, pin={"kinds": 1}, sizes={"ids[0]": 1}
    )
    graph = edited.model.graph
    assert edited.verification
    assert types([*graph.inputs, graph.outputs[0]]) == {"ids": "i32[1, seq]", "y": "f32[1, seq]"}
    assert run(edited, ids=IDS.astype(np.int32))[0].tolist() == [[2, 6]]


def test_a_pinned_array_fixes_its_axes():
    edited = onnxsmith.edit(parse(TEXT), pin={"kinds": [0, 1]})
    assert types(edited.model.graph.inputs) == {"ids": "i64[batch, 2]"}
    assert run(edited, ids=IDS.repeat(2, 0))[0].tolist() == [[1, 6]] * 2


def test_names_may_swap():
    edited = onnxsmith.edit(parse(TEXT), rename={"ids": "kinds", "kinds": "ids"})
    assert run(edited, kinds=IDS, ids=0 * IDS)[1].tolist() == [[-1, -3]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["hiden"]}, "no value 'hiden'"),
        ({"drop": ["kinds"]}, "depend on the input 'kinds'"),
        ({"drop": ["y", "z"]}, "no output"),
        ({"rename": {"y": "ids"}}, "would be named 'ids'"),
        ({"inputs": ["b"], "outputs": ["z"]}, "no output is computed from 'b'"),
        ({"inputs": ["b"], "outputs": ["b"]}, "both an input and an output"),
        ({"sizes": {"n": 1}}, "no axis 'n'"),
        ({"sizes": {"ids[2]": 1}}, "no axis 2"),
        ({"sizes": {"batch": 1, "ids[0]": 2}}, "has the size 1"),
        ({"pin": {"kinds": 0.5}}, "does not hold"),
        ({"pin": {"kinds": [[[1]]]}}, "cannot pin"),
        ({"pin": {"kinds": 0, "ids": 0}}, "no other input gives"),
        ({"dtypes": {"ids": "int33"}}, "not an element type"),
        ({"dtypes": {"a": "int32"}}, "no input of the source or output"),
        ({"dynamic": {"batch": "?"}}, "cannot name an axis"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(GraphError, match=message):
        onnxsmith.edit(parse(TEXT), **options)


def test_a_wrong_or_unverified_result_is_not_written(tmp_path, monkeypatch):
    with pytest.raises(VerificationError, match="cannot be verified"):
        onnxsmith.edit(parse(TEXT), tmp_path / "m.onnx", pin={"kinds": 7})
    monkeypatch.setattr(interface, "tidy", lambda m: setattr(m.graph.nodes()[-1], "op_type", "Abs"))
    with pytest.raises(VerificationError, match="differs"):
        onnxsmith.edit(parse(TEXT), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


class Tokens(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.token = torch.nn.Parameter(torch.randn(1, 1, 8))
        self.layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        return self.layer(torch.cat([self.token.expand(len(x), -1, -1), x], 1)).flatten(1)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_static_batch_becomes_dynamic(batch):
    model = Tokens().eval()
    program = onnxsmith.export(model, (torch.randn(batch, 4, 8),), verify=False)
    edited = onnxsmith.edit(program, dynamic={"x[0]": "batch"})
    assert edited.verification and str(edited.model.graph.outputs[0].type) == "f32[batch, 40]"
    x = torch.randn(5, 4, 8)
    np.testing.assert_allclose(run(edited, x=x.numpy())[0], model(x).detach(), atol=1e-5)
    with pytest.raises(GraphError, match="export the model again"):
        onnxsmith.edit(program, dynamic={"x[1]": "seq"})


class Masked(torch.nn.Module):
    """It has positions, a buffer of token types, and a mask that is indexed as in transformers."""

    def __init__(self):
        super().__init__()
        self.words, self.kinds = torch.nn.Embedding(9, 8), torch.nn.Embedding(2, 8)
        self.positions = torch.nn.Parameter(torch.randn(6, 8))
        self.register_buffer("kind_ids", torch.tensor([[0, 1, 1, 0, 1, 0]]))

    def forward(self, ids, mask):
        batch, length = ids.shape
        kind_ids = self.kind_ids.expand(batch, -1).gather(1, ids % 6)
        x = self.words(ids) + self.kinds(kind_ids) + self.positions[:length]
        x = x.reshape(-1, 8).tanh().reshape(batch, length, 8)
        rows, columns = torch.arange(batch)[:, None, None], torch.arange(length)[None, None]
        keep = mask.bool()[rows, columns] & torch.ones(length, length, dtype=torch.bool).tril()
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, keep)


def masked_inputs(batch, length):
    lengths = torch.arange(batch)[:, None] % length + 1
    return torch.randint(0, 9, (batch, length)), (torch.arange(length) < lengths).long()


@pytest.mark.parametrize("batch", [1, 2])
def test_a_static_text_model_takes_any_batch_and_shorter_texts(batch):
    model = Masked().eval()
    program = onnxsmith.export(model, masked_inputs(batch, 6), verify=False)
    with pytest.warns(UserWarning, match="seq can be 6 at most"):
        edited = onnxsmith.edit(program, dynamic={"[0]": "batch", "[1]": "seq"})
    assert edited.verification and str(edited.model.graph.outputs[0].type) == "f32[batch, seq, 8]"
    for sizes in [(5, 4), (1, 6), (7, 2)]:
        ids, mask = masked_inputs(*sizes)
        (got,) = run(edited, ids=ids.numpy(), mask=mask.numpy())
        np.testing.assert_allclose(got, model(ids, mask).detach(), atol=1e-5)
    with pytest.raises(Exception, match=r"<= 6|out of data bounds"):
        run(edited, ids=np.ones((1, 7), np.int64), mask=np.ones((1, 7), np.int64))


def test_an_input_that_stays_static_is_named():
    program = onnxsmith.export(Masked().eval(), masked_inputs(2, 6), verify=False)
    with pytest.raises(GraphError, match="the input 'mask', which is still static"):
        onnxsmith.edit(program, dynamic={"ids[0]": "batch"})


def test_a_table_is_not_shortened_where_padding_counts():
    source = parse("""(float[4] x) => (float[4] z) <float[4] table = {1, 2, 3, 5}>
        { y = Add(x, table)  z = Softmax(y) }""")
    with pytest.warns(UserWarning), pytest.raises(GraphError, match="another result"):
        onnxsmith.edit(source, dynamic={"x[0]": "n"})


def test_a_rounding_that_the_runtime_tips_is_compared_in_steps(monkeypatch):
    """The edit stands in for a fusion that the runtime makes in only one of the two graphs."""
    source = parse("""(int64[n] ids, float[n] x) => (float[n] y)
        <float half = {0.5}, float scale = {1}> {
        whole = Cast<to = 1>(ids)  zero = Sub(x, x)  tie = Add(whole, half)  sum = Add(tie, zero)
        scaled = Mul(sum, scale)  y = Round(scaled) }""")

    def edit_with(scale):
        def tidy(model):
            model.graph.nodes()[-2].replace_input_with(1, ir.constant(np.float32(scale)))

        monkeypatch.setattr(interface, "tidy", tidy)
        return onnxsmith.edit(source, pin={"x": 1}, rename={"ids": "tokens"})

    assert "compared in steps" in str(edit_with(1 + 2**-22).verification)
    with pytest.raises(VerificationError, match="differs"):
        edit_with(1.01)


def test_an_axis_that_is_no_batch_is_inconclusive():
    with pytest.warns(UserWarning, match="no batch axis"):
        edited = onnxsmith.edit(
            parse("(float[2, 3] x) => (float[2, 3] y) { y = Softmax(x) }"), dynamic={"x[1]": "n"}
        )
    assert not edited.verification
    assert run(edited, x=np.zeros((2, 4), np.float32))[0].tolist() == [[0.25] * 4] * 2


@pytest.mark.parametrize(
    "body", ["y = Slice(x, zero, four)", "y = Resize(x, , , four)", "y = Reshape(x, four)"]
)
def test_a_size_that_a_node_holds_is_not_freed_unseen(body):
    source = parse(f"""(float[4] x) => (float[4] z) <int64[1] zero = {{0}}, int64[1] four = {{4}}>
        {{ {body}  z = Softmax(y) }}""")
    with pytest.raises(GraphError, match="holds the size of n"):
        onnxsmith.edit(source, dynamic={"x[0]": "n"})


class Checked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Tanh()

    def forward(self, x, scale):
        assert x.shape[1] % 2 == 0
        return self.first(x).sum(1), scale.exp()


@pytest.fixture(scope="module")
def guarded():
    example = torch.randn(3, 4), torch.randn(3)
    shapes = {0: "n", 1: "width"}, {0: "n"}
    return onnxsmith.export(
        Checked(), example, dynamic_shapes=shapes, output_names=["sums", "exps"]
    )


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"drop": ["exps", "scale"]}, "x"),
        ({"outputs": ["first/tanh"], "rename": {"x": "pixels"}}, "pixels"),
        ({"inputs": ["first/tanh"], "outputs": ["sums"]}, "first/tanh"),
        ({"pin": {"scale": 2}, "dtypes": {"sums": "float16"}}, "x"),
    ],
)
def test_guards_stay_in_force(guarded, options, name):
    edited = onnxsmith.edit(guarded, **options)
    assert edited.verification and [x.name for x in edited.model.graph.inputs] == [name]
    run(edited, **{name: np.ones((2, 6), np.float32)})
    with pytest.raises(Exception, match="input check: width"):
        run(edited, **{name: np.ones((2, 5), np.float32)})


def test_a_guard_on_a_lost_size_is_dropped(guarded):
    with pytest.warns(UserWarning, match="input-check-dropped"):
        edited = onnxsmith.edit(guarded, outputs=["exps"])
    assert run(edited, scale=np.zeros(2, np.float32))[0].tolist() == [1, 1]
    assert "onnxsmith.input_checks" not in edited.model.metadata_props


def test_guards_survive_a_merge(guarded):
    double = parse("(float[rows, columns] a) => (float[rows, columns] x) { x = Add(a, a) }")
    merged = onnxsmith.merge([double, guarded])
    assert types(merged.model.graph.inputs) == {"a": "f32[rows, columns]", "scale": "f32[rows]"}
    (check,) = json.loads(merged.model.metadata_props["onnxsmith.input_checks"])
    assert check["condition"].startswith("columns")
    with pytest.raises(Exception, match="input check: columns"):
        run(merged, a=np.ones((2, 5), np.float32), scale=np.ones(2, np.float32))


def test_merging_converts_opsets():
    """Before opset 13, Softmax flattens all axes from its own."""
    old = parse("(float[n, 2, 2] x) => (float[n, 2, 2] y) { y = Softmax <axis = 1> (x) }", 11)
    new = parse("(float[m, 2, 2] x) => (float[m, 2, 2] y) { y = Gelu(x) }", 20)
    merged = onnxsmith.merge([old, new], keep=["y"])
    assert merged.verification and merged.model.opset_imports == {"": 20}
    assert types(merged.model.graph.outputs) == {"y": "f32[n, 2, 2]", "y_1": "f32[n, 2, 2]"}
    assert (run(merged, x=np.zeros((1, 2, 2), np.float32))[0] == 0.25).all()


def test_side_by_side_shares_inputs_but_not_axes_or_functions():
    def part(own, operator):
        return ir.parse(f"""<ir_version: 8, opset_import: ["" : 18, "local": 1]>
            g (float[1] x, float[n] {own}) => (float[n] y) {{ y = local.f(x, {own}) }}
            <domain: "local", opset_import: ["" : 18]>
            f (a, b) => (c) {{ c = {operator}(a, b) }}""")

    merged = onnxsmith.merge([part("p", "Add"), part("q", "Mul")], side_by_side=True)
    assert types(merged.model.graph.inputs) == {"x": "f32[1]", "p": "f32[n]", "q": "f32[n_1]"}
    results = run(merged, x=np.float32([2]), p=np.float32([1]), q=np.float32([3, 4]))
    assert [x.tolist() for x in results] == [[3], [6, 8]]


def test_a_fixed_size_stays_enforced_inside():
    fixed = parse("(float[4] x) => (float[4] y) { y = Softmax(x) }")
    narrowed = onnxsmith.merge([parse("(float[n] a) => (float[n] b) { b = Neg(a) }"), fixed])
    assert types(narrowed.model.graph.inputs) == {"a": "f32[4]"}
    doubled = parse("(float[n] a) => (float[?] b) { b = Concat <axis = 0> (a, a) }")
    merged = onnxsmith.merge([doubled, fixed], verify_inputs={"a": np.float32([1, 2])})
    assert run(merged, a=np.zeros(2, np.float32))[0].tolist() == [0.25] * 4
    with pytest.raises(Exception, match=r"input check: b.shape\[0\] == 4"):
        run(merged, a=np.zeros(3, np.float32))


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        ("(float[n, m] p) => (float[n, m] q) { q = Neg(p) }", {}, "which output each input"),
        ("(int64[n, m] y) => (int64[n, m] q) { q = Neg(y) }", {}, "would get f32"),
        ("(float[n] y) => (float[n] q) { q = Neg(y) }", {}, "would get f32"),
        (
            "(float[n, m] p) => (float[n, m] q) { q = Neg(p) }",
            {"connect": {"p": "w"}},
            "no earlier",
        ),
        ("(float[n, m] p) => (float[n, m] q) { q = Neg(p) }", {"connect": {"y": "p"}}, "no input"),
    ],
)
def test_bad_merges(second, options, message):
    with pytest.raises(GraphError, match=message):
        onnxsmith.merge([parse(TEXT), parse(second)], **options)


def test_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ir.save(parse(TEXT), "a.onnx", external_data=True)
    ir.save(parse("(float[n, m] p) => (float[n, m] q) { q = Neg(p) }", 13), "b.onnx")
    for line in (
        "edit a.onnx a.onnx --pin kinds=1 --dtype ids=int32 --rename y=out --drop z",
        "merge a.onnx b.onnx -o c.onnx --connect p=out",
    ):
        result = CliRunner().invoke(app, line.split())
        assert result.exit_code == 0 and "verified on 3" in result.output, result.exception
    (q,) = onnxruntime.InferenceSession("c.onnx").run(["q"], {"ids": IDS.astype(np.int32)})
    assert q.tolist() == [[-2, -6]]
