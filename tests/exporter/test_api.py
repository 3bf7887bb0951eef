"""The call, the file and the program."""

import collections
import dataclasses
import io
import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest
import torch
from export_kit import check_export, module, op_types
from torch import nn, randn

import onnxsmith
from onnxsmith import ops
from onnxsmith.diagnostics import ExportError


def network():
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(2), nn.Linear(4, 2)
    model = nn.Sequential(*layers)
    model(randn(8, 2, 4, 4))
    return model.eval()


X = randn(2, 2, 4, 4)


def names(values):
    return [value.name for value in values]


def test_a_path_a_file_object_and_external_data(tmp_path):
    model, buffer = network(), io.BytesIO()
    path = tmp_path / "é dir" / "my model.onnx"
    path.parent.mkdir()
    onnxsmith.export(model, X, buffer, dynamo=True, do_constant_folding=True)
    program = onnxsmith.export(model, (X,), path)
    assert path.read_bytes() == buffer.getvalue()
    assert __file__.encode() not in buffer.getvalue()
    assert "BatchNormalization" not in op_types(program)
    onnxsmith.export(nn.Linear(64, 64), (randn(1, 64),), path, external_data=True)
    assert sorted(p.name for p in path.parent.iterdir()) == ["my model.onnx", "my model.onnx.data"]
    onnx.checker.check_model(path, full_check=True)


@dataclasses.dataclass(frozen=True)
class Batch:
    tokens: torch.Tensor
    mask: torch.Tensor | None = None


def test_structures_and_default_names():
    Pair = collections.namedtuple("Pair", "low high")

    def forward(batch, unused, same):
        x = batch.tokens
        return {"logits": x * 2, "range": Pair(x.min(), x.max()), "same": same, "none": None}

    x = randn(3)
    program = check_export(forward, (Batch(x), x, x), (Batch(randn(3)), randn(3), randn(3)))
    assert names(program.model.graph.inputs) == ["batch_tokens", "unused", "same"]
    assert names(program.model.graph.outputs) == ["logits", "range_low", "range_high", "same_out"]
    assert torch.equal(program(Batch(x), same=-x, unused=x)[3], -x)


def test_a_last_dict_may_be_keywords():
    x = torch.ones(1)
    assert onnxsmith.export(lambda a, b=None: a + b, (x, {"b": x}))(x, b=x)[0] == 2
    assert onnxsmith.export(lambda a, d: a + d["b"], (x, {"b": x}))(x, {"b": x})[0] == 2
    assert onnxsmith.export(lambda d: -d["d"], ({"d": x}, {}))({"d": x})[0] == -1


def test_the_program_does_not_guess_between_two_orders():
    one, two = torch.ones(1), torch.full((1,), 2.0)
    program = onnxsmith.export(lambda a, b: a - b, kwargs={"b": one, "a": two})
    assert program(a=one, b=two)[0] == -1
    with pytest.raises(ExportError, match="keywords"):
        program(one, two)


def test_the_program_refuses_another_python_argument():
    program = onnxsmith.export(lambda x, scale=1: x * scale, (randn(2), 3))
    assert program(torch.ones(2))[0].tolist() == program(torch.ones(2), 3)[0].tolist() == [3, 3]
    with pytest.raises(ExportError, match="scale was 3"):
        program(torch.ones(2), 4)
    with pytest.raises(ExportError, match=r"must have \[2\]"):
        program(torch.ones(5))


@pytest.mark.parametrize("fails", [False, True])
def test_the_module_is_unchanged(fails, tmp_path):
    def forward(self, x):
        self.cached, self.calls = x * 2, self.calls + 1
        self.history.append(x)
        self.state += 1
        assert not fails
        return x + self.state

    model, path = module(forward, calls=0, history=[], state=torch.zeros(2)), tmp_path / "m.onnx"
    path.write_text("old")
    if fails:
        with pytest.raises(ExportError):
            onnxsmith.export(model, (randn(2),), path)
        assert path.read_text() == "old"
    else:
        onnxsmith.export(model, (randn(2),), path)
    assert (model.calls, model.history, model.state.tolist()) == (0, [], [0, 0])
    assert not hasattr(model, "cached")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"args": ()}, "do not fit"),
        ({"args": (randn(2, 5),)}, "cannot be multiplied"),
        ({"args": (np.ones(3),)}, "NumPy array"),
        ({"input_names": ["bias"], "export_params": False}, "names a weight"),
        ({"model": "text"}, "must be a module"),
        ({"opset_version": 9}, "from 11"),
        ({"input_names": list("abcdefghijkl")}, "12 names for 1"),
        ({"input_names": ["a"], "output_names": ["a"]}, "of its own"),
        ({"input_names": "x"}, "list of strings"),
        ({"f": "no/such/folder/m.onnx"}, "does not exist"),
        ({"f": io.StringIO()}, "binary"),
        ({"training": "yes"}, "training must be"),
        ({"optimise": True}, "'optimise'"),
    ],
)
def test_bad_calls(options, message):
    with pytest.raises(ExportError, match=message):
        onnxsmith.export(**{"model": nn.Linear(3, 2), "args": (randn(2, 3),), **options})


def test_weights_as_inputs():
    model, x = nn.Linear(3, 2), randn(4, 3)
    bare = check_export(model, (x,), export_params=False)
    assert not bare.model_proto.graph.initializer
    assert names(bare.model.graph.inputs) == ["input", "weight", "bias"]
    kept = onnxsmith.export(model, (x,), keep_initializers_as_inputs=True)
    (got,) = ops.Session(kept.model).run({"input": x.numpy(), "bias": np.zeros(2, np.float32)})
    torch.testing.assert_close(torch.tensor(got), x @ model.weight.T)


def test_tied_weights_are_stored_once():
    embed, head = nn.Embedding(600, 500), nn.Linear(500, 600, bias=False)
    head.weight = embed.weight
    program = check_export(nn.Sequential(embed, head), (torch.tensor([[1, 2]]),), atol=1e-3)
    assert program.model_proto.ByteSize() < 1.1 * 600 * 500 * 4


def test_other_weights_and_changed_weights(tmp_path):
    model, other = network(), network()
    program = onnxsmith.export(model, (X,), dynamic_shapes=({0: "b"},))
    program.rename_axes({"b": "batch"})
    model.load_state_dict(other.state_dict())
    with pytest.raises(ExportError, match="changed in place"):
        program.save(tmp_path / "m.onnx")
    program.apply_weights(other.state_dict())
    torch.testing.assert_close(program(X)[0], other(X))
    assert str(program.model.graph.outputs[0].type) == "f32[batch, 3, 2]"


def test_meta_weights_can_be_supplied_later():
    real = network()
    program = onnxsmith.export(network().to("meta"), (X,))
    with pytest.raises(onnxsmith.OnnxsmithError, match=r"(?s)meta device.*apply_weights"):
        program.save(io.BytesIO())
    program.apply_weights(real.state_dict())
    torch.testing.assert_close(program(X)[0], real(X))


def test_optimizing_later():
    model = network()
    program = onnxsmith.export(model, (X,), optimize=False)
    assert "BatchNormalization" in op_types(program)
    program.optimize()
    assert "BatchNormalization" not in op_types(program)
    torch.testing.assert_close(program(X)[0], model(X))


def test_modules_as_functions():
    layer = lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, examples = (
        nn.Sequential(layer(), layer(), layer()).eval(),
        [(randn(2, n, 8),) for n in (3, 5)],
    )
    chosen = {nn.TransformerEncoderLayer, nn.LayerNorm}
    program = check_export(
        model, *examples, dynamic_shapes=({1: "n"},), export_modules_as_functions=chosen
    )
    kinds = [name.partition(".")[0] for _, name, _ in program.model.functions]
    assert set(kinds) == {"TransformerEncoderLayer", "LayerNorm"} and len(kinds) <= 3
    inlined = onnxsmith.inline(program.model_proto)
    assert not inlined.functions
    (got,) = ops.Session(inlined).run({"input": examples[1][0].numpy()})
    torch.testing.assert_close(torch.tensor(got), model(*examples[1]))


def torch_state():
    flags = torch.compiler.is_compiling(), torch.is_grad_enabled(), torch.onnx.is_in_onnx_export()
    patches = nn.Module.__call__, nn.functional.scaled_dot_product_attention
    return flags, patches, torch.get_rng_state().tolist(), (torch.ones(1) + 1).item()


def test_torch_is_left_as_it_was_after_an_interrupt():
    def forward(x):
        assert torch.onnx.is_in_onnx_export()
        torch.rand_like(x)
        raise KeyboardInterrupt

    x = randn(2)
    before = torch_state()
    with pytest.raises(KeyboardInterrupt):
        onnxsmith.export(forward, (x,))
    assert torch_state() == before


def test_two_threads_write_the_same_bytes():
    model, files = network(), [io.BytesIO() for _ in range(6)]

    def work(own):
        for file in own:
            onnxsmith.export(model, (X,), file, dynamic_shapes=({0: "b"},))

    threads = [threading.Thread(target=work, args=(files[i::2],)) for i in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert len({file.getvalue() for file in files}) == 1 and files[0].getvalue()


def test_the_command(tmp_path):
    source = "import torch\ndef make():\n    return torch.nn.Linear(3, 2), (torch.ones(1, 3),)\n"
    (tmp_path / "factory.py").write_text(source)
    command = [sys.executable, "-m", "onnxsmith", "export", "factory:make", "out.onnx"]
    done = subprocess.run(
        [*command, "--dynamic", "input:0=batch"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "f32[batch, 2]" in done.stdout, done.stderr
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)


def test_the_command_on_a_pt2_file(tmp_path):
    from typer.testing import CliRunner

    from onnxsmith.cli import app

    model, paths = network(), [str(tmp_path / name) for name in ("m.pt2", "m.onnx")]
    torch.export.save(torch.export.export(model, (X,)), paths[0])
    assert CliRunner().invoke(app, ["export", *paths]).exit_code == 0
    (got,) = ops.Session(paths[1]).run({"input": X.numpy()})
    torch.testing.assert_close(torch.tensor(got), model(X))
