"""What code that was written for torch.onnx relies on."""

import inspect
import io
import operator
import types

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from export_kit import check_export, module
from torch import nn

import onnxsmith
from onnxsmith import ExportError, Opset

close = torch.testing.assert_close


def network():
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(4)
    norm.running_mean.normal_()
    return nn.Sequential(nn.Conv2d(3, 4, 3), norm, nn.ReLU(), nn.Linear(6, 5)).eval()


def saved(program, **options):
    program.save(file := io.BytesIO(), **options)
    onnx.checker.check_model(proto := onnx.load_from_string(file.getvalue()), full_check=True)
    return proto


def run(proto, feeds):
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    return torch.from_numpy(session.run(None, feeds)[0])


IMAGE = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def test_a_librarys_own_export_goes_through_onnxsmith(tmp_path):
    model, plain = network(), torch.onnx.export
    with onnxsmith.replace_torch_onnx(opset_version=17) as programs:
        assert "dynamo" in inspect.signature(torch.onnx.export).parameters
        torch.onnx.export(model, IMAGE, tmp_path / "m.onnx", opset_version=12, dynamo=False)
    assert torch.onnx.export is plain
    proto = onnx.load(tmp_path / "m.onnx")
    assert (proto.producer_name, proto.opset_import[0].version) == ("onnxsmith", 17)
    close(programs[0](IMAGE)[0], model(IMAGE))


def test_a_block_that_replaced_nothing_says_so():
    with pytest.warns(UserWarning, match="nothing-replaced"), onnxsmith.replace_torch_onnx():
        pass


def test_a_translation_may_name_types_that_only_a_checker_imports():
    def relu(x: "TReal") -> "TReal":
        return onnxsmith.opset20.Max(x, 0)

    table = {torch.ops.aten.relu.default: relu, operator.floordiv: relu}
    program = onnxsmith.export(nn.ReLU(), IMAGE, custom_translation_table=table)
    assert program.verification and "Max" in [node.op_type for node in program.model.graph]


def test_torch_onnx_is_put_back_after_an_error():
    plain = torch.onnx.export
    with pytest.raises(ExportError), onnxsmith.replace_torch_onnx():
        torch.onnx.export(network(), IMAGE, opset_version=9)
    assert torch.onnx.export is plain


def test_saving_with_weights_as_inputs():
    model = network()
    program = onnxsmith.export(model, IMAGE, input_names=["x"])
    kept = saved(program, keep_initializers_as_inputs=True)
    names = [each.name for each in kept.graph.input[1:]]
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in kept.graph.initializer}
    assert len(names) == 4
    close(run(kept, {"x": IMAGE.numpy()}), model(IMAGE))
    zeros = {name: np.zeros_like(stored[name]) for name in names}
    assert not run(kept, {"x": IMAGE.numpy(), **zeros}).any()

    bare = saved(program, include_initializers=False, keep_initializers_as_inputs=True)
    assert not {each.name for each in bare.graph.initializer} & set(names)
    close(run(bare, {"x": IMAGE.numpy()} | {name: stored[name] for name in names}), model(IMAGE))
    assert len(saved(program).graph.input) == 1
    assert program.verification is not None


def test_computing_inner_values():
    model = network()
    program = onnxsmith.export(model, IMAGE, input_names=["x"], output_names=["y"])
    (name,) = [node.output[0] for node in saved(program).graph.node if node.op_type == "Relu"]
    hidden, given, result = program.compute_values([name, "x", "y"], (IMAGE,))
    close((hidden, given, result), (model[:3](IMAGE), IMAGE, model(IMAGE)))
    with pytest.raises(ExportError, match="no value named 'nothing'"):
        program.compute_values(["nothing"], (IMAGE,))


def test_the_user_opens_the_session():
    opened = []

    def initializer(source):
        opened.append(onnxruntime.InferenceSession(source))
        return opened[-1]

    model = network()
    program = onnxsmith.export(model, IMAGE, verify=False)
    program.initialize_inference_session(initializer)
    close(program(IMAGE)[0], model(IMAGE))
    assert len(opened) == 1
    program.release()
    program(IMAGE)
    assert len(opened) == 2


def test_custom_opsets_set_the_versions_of_used_domains():
    table = {torch.ops.aten.relu.default: lambda x: Opset("acme", 1).Rectify(x)}
    options = {"custom_translation_table": table, "verify": False}
    program = onnxsmith.export(nn.ReLU(), IMAGE, custom_opsets={"acme": 3, "other": 2}, **options)
    assert program.model.opset_imports == {"": 20, "acme": 3}
    with pytest.raises(ExportError, match="use opset_version"):
        onnxsmith.export(nn.ReLU(), IMAGE, custom_opsets={"": 11})


@pytest.mark.parametrize("export_params", [True, False])
def test_input_names_go_on_to_the_weights(export_params):
    model = nn.Conv2d(3, 4, 3)
    names = ["x", "learned_0", "learned_1"]
    program = check_export(model, (IMAGE,), input_names=names, export_params=export_params)
    graph = program.model_proto.graph
    assert {each.name for each in (*graph.input, *graph.initializer)} == set(names)
    for wrong in ([*names, "more"], ["x", "x"]):
        with pytest.raises(ExportError, match="input_names"):
            onnxsmith.export(model, IMAGE, input_names=wrong)


def test_onnxscripts_operators_get_their_own_error():
    foreign = types.ModuleType("onnxscript.values")
    exec("def Relu(x): raise TypeError('unexpected input type')", vars(foreign))
    table = {torch.ops.aten.relu.default: lambda x: foreign.Relu(x)}
    with pytest.raises(ExportError) as raised:
        onnxsmith.export(nn.ReLU(), IMAGE, custom_translation_table=table)
    assert raised.value.code == "onnxscript-opset"
    assert raised.value.diagnostics[0].location.file == __file__


@pytest.mark.parametrize("opset", [11, 12])
def test_old_opsets_keep_guards_and_accuracy(opset):
    def forward(self, x):
        assert x.shape[0] % 2 == 0
        return x.sigmoid().log(), x.softmax(0)

    x = torch.linspace(-30, 5, 12).reshape(4, 3)
    options = {"opset_version": opset, "dynamic_shapes": [{0: "n"}]}
    proto = check_export(module(forward), (x,), (x[:2],), **options).model_proto
    with pytest.raises(Exception, match="n % 2"):
        run(proto, {"x": x[:3].numpy()})


@pytest.mark.parametrize("opset", [11, 12])
def test_architectures_at_old_opsets(opset):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
    upsampling = nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.GroupNorm(2, 4),
        nn.Hardswish(),
        nn.MaxPool2d(2),
        nn.Upsample(scale_factor=2, mode="bilinear"),
    )
    for model, example, other in [
        (layer, (2, 5, 8), (3, 7, 8)),
        (nn.LSTM(8, 4, 2, bidirectional=True), (2, 5, 8), (3, 7, 8)),
        (upsampling, (2, 3, 8, 8), (3, 3, 8, 8)),
    ]:
        axes = {"x": [0, 1] if len(example) == 3 else [0]}
        options = {"opset_version": opset, "input_names": ["x"], "dynamic_axes": axes}
        check_export(model.eval(), (torch.randn(example),), (torch.randn(other),), **options)


def test_extremes_of_large_integers_at_opset_11():
    def forward(x, y):
        return torch.maximum(x, y), torch.minimum(x, y), x.clamp(-3, 2**60), y.clamp(min=1)

    x = torch.tensor([2**60 + 1, -5, 2**60 - 1])
    check_export(forward, (x, x.flip(0)), opset_version=11)


def test_a_dynamic_int_argument():
    def forward(self, x, count, scale=2):
        return x[:count] * scale + count if count > 2 else x[:1] - count

    model, x = module(forward), torch.randn(6, 2)
    shapes = {"x": None, "count": torch.export.Dim.DYNAMIC}
    program = onnxsmith.export(model, (x, 3), dynamic_shapes=shapes, input_names=["x", "k"])
    assert [str(value.type) for value in program.model.graph.inputs] == ["f32[6, 2]", "i64[]"]
    for count in (-1, 0, 3, 5, 9):
        close(program(x, count)[0], model(x, count))
