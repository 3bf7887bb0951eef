"""TorchScript, against its own executor."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from export_kit import check_export, module, op_types
from torch import Tensor, nn, randn
from torchscript_kit import PROGRAMS, Accumulator, Mode, Pair, objects_in_branches_and_loops
from typer.testing import CliRunner

import onnxsmith
from onnxsmith import ops
from onnxsmith.cli import app
from onnxsmith.diagnostics import ExportError, OnnxsmithError
from onnxsmith.exporter.inputs.signature import named_results

pytestmark = pytest.mark.filterwarnings("ignore")
N = {"dynamic_shapes": ({0: "n"},)}


def reloaded(script):
    torch.jit.save(script, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def scripted(source):
    return torch.jit.script(source().eval() if isinstance(source, type) else source)


def check_rows(script):
    """Export at three rows, and compare numbers too at other sizes and data."""
    torch.manual_seed(0)
    program = onnxsmith.export(script, (randn(3, 4),), **N)
    session = ops.Session(program.model_proto.SerializeToString())
    for rows in (1, 2, 3, 3, 3, 4, 5, 6, 7, 20):
        x = randn(rows, 4)
        with torch.no_grad(), torch.jit.optimized_execution(False):
            wanted = [torch.as_tensor(value) for _, value in named_results(script(x.clone()))]
        for got, want in zip(session.run(program.feeds([x])), wanted, strict=True):
            torch.testing.assert_close(torch.tensor(got), want, rtol=1e-4, atol=1e-4)
    return program


@pytest.mark.parametrize("name", PROGRAMS)
def test_loaded_programs(name):
    check_rows(reloaded(scripted(PROGRAMS[name])))


@pytest.mark.parametrize("name", ["ObjectsAsAttributes", "Scratchpad"])
def test_frozen_modules(name):
    check_rows(frozen := torch.jit.freeze(scripted(PROGRAMS[name])))
    assert not hasattr(frozen, "training")


@pytest.mark.parametrize("name", ["indexing", "writes", "resizing", "splitting", "Hooked"])
def test_traced_programs(name):
    source = PROGRAMS[name]
    source = source().eval() if isinstance(source, type) else source
    check_rows(reloaded(torch.jit.trace(source, randn(3, 4))))


def test_objects_whose_classes_this_process_never_compiled():
    script = scripted(PROGRAMS["ObjectsAsAttributes"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.jit._state, "_name_to_pyclass", {})
        check_rows(reloaded(script))


def test_objects_keep_their_class_through_a_join():
    check_rows(scripted(objects_in_branches_and_loops))  # torch cannot save this one


class Subclass(torch.jit.ScriptModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Dropout())

    @torch.jit.script_method
    def forward(self, x):
        return self.layers(x).view(x.size(0) * 2, -1)


def test_a_subclass_in_training_mode():
    script, x = Subclass(), randn(5, 4)
    program = onnxsmith.export(script, (randn(3, 4),), **N)
    assert all(part.training for part in script.modules())
    torch.testing.assert_close(program(x)[0], script.eval()(x))


class Methods(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.drop = nn.Linear(4, 2), nn.Dropout()

    @torch.jit.export
    def encode(self, x, scale: float = 2.0):
        return self.drop(self.linear(x)) * scale


def test_a_method_is_exported_in_eval_mode_with_its_names():
    script, x = reloaded(torch.jit.script(Methods())), randn(5, 4)
    program = onnxsmith.export(script.encode, (randn(3, 4),), optimize=False, **N)
    assert script.drop.training
    assert [value.name for value in program.model.graph.inputs] == ["x"]
    assert "linear.bias" in [value.name for value in program.model_proto.graph.initializer]
    torch.testing.assert_close(program(x)[0], script.eval().encode(x))
    with pytest.raises(ExportError, match="has no forward"):
        onnxsmith.export(script, (x,))


def converting(x, shape: list[int], scale: float, dtype: torch.dtype, total: Accumulator):
    shape.append(1)
    return Pair(total.apply(x).reshape(shape).to(dtype), x * scale), total


def test_values_cross_between_python_and_a_script():
    script = torch.jit.script(converting)

    def forward(self, x):
        total = Accumulator(Mode.ADD, 1.0)
        pair, total = script(x, x.shape, x.shape[0], torch.float64, total=total)
        return pair.low, total.apply(pair.high)

    check_export(module(forward), (randn(3, 4),), (randn(7, 4),), **N)


@torch.jit.ignore
def in_python(x: Tensor, rows: int) -> Tensor:
    return x.reshape(rows, 2, 2)


def calls_python(x):
    return in_python(x + 1, x.size(0)) * 2


def test_an_ignored_function_is_traced():
    check_rows(torch.jit.script(calls_python))


def checked(x):
    if x.size(0) % 2:
        raise ValueError(f"{x.size(0)} rows are odd")
    assert x.min() > -50, "too small"
    return x + 1


def test_exceptions_become_input_checks():
    script = reloaded(scripted(checked))
    program = check_export(script, (randn(2, 4),), (randn(6, 4),), **N)
    for rejected in (randn(3, 4), randn(2, 4) - 100):
        with pytest.raises(OnnxsmithError):
            program(rejected)
    with pytest.raises(ExportError, match="n rows are odd"):
        onnxsmith.export(script, (randn(3, 4),), **N)


def many_branches(x):
    for i in range(12):
        if x.size(0) > i and x[0, 0] > 0:
            x = (x * 3).sin()
    return x


def test_branches_join_where_they_end():
    assert op_types(check_rows(scripted(many_branches))).count("Sin") == 12


@pytest.mark.parametrize(
    ("name", "step"), [("recurrence", "Tanh"), ("long_static_loop_with_an_exit", "Abs")]
)
def test_the_body_of_a_loop_is_in_the_file_once(name, step):
    kinds = op_types(onnxsmith.export(scripted(PROGRAMS[name]), (randn(3, 4),), **N))
    assert "Loop" in kinds
    assert kinds.count(step) == 1


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.level, self.calls, self.sizes = torch.zeros(0), 0, [0]
        self.total = Accumulator(Mode.ADD, 0.0)

    def forward(self, x):
        self.level = x + self.level if len(self.level) else x
        self.calls += 1
        self.sizes.append(x.size(0))
        self.total.start += 1.0
        return self.level

    @torch.jit.export
    def summary(self):
        return self.level.shape, self.calls, self.sizes, self.total.start


def test_state_in_attributes_is_refused_and_left_as_it_was():
    script = reloaded(scripted(Stream))
    with pytest.raises(ExportError, match=r"(?s)keeps state in calls, level.*summary"):
        onnxsmith.export(script, (randn(3, 4),), **N)
    assert script.summary() == ([0], 0, [0], 0.0)


class Toggle(nn.Module):
    def __init__(self):
        super().__init__()
        self.mode = Mode.ADD

    def forward(self, x):
        y, self.mode = x * self.mode.value, Mode.MULTIPLY
        return y


def test_state_that_could_not_be_put_back_is_refused_before_a_real_run():
    script = reloaded(scripted(Toggle))
    with pytest.raises(ExportError, match="a change to mode"):
        onnxsmith.export(script, (randn(3, 4),))
    assert script(torch.ones(())) == 1


def test_a_wrapper_passes_the_state():
    def forward(self, x, level):
        self.stream.level = level
        return self.stream(x) * 2, self.stream.level

    model = module(forward, stream=reloaded(scripted(Stream)))
    axes = {"dynamic_shapes": ({0: "n"}, {0: "n"})}
    program = onnxsmith.export(model, (randn(3, 4), randn(3, 4)), **axes)
    assert model.stream.summary() == ([0], 0, [0], 0.0)
    x, level = randn(5, 4), randn(5, 4)
    torch.testing.assert_close(tuple(program(x, level)), model(x, level))


class Totals(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("written", torch.ones(4))
        self.register_buffer("rebound", torch.ones(4))

    def forward(self, x):
        self.written.add_(x.sum(0))
        self.rebound = self.rebound + x.sum(0)
        return x + self.written * self.rebound


def test_buffers_become_outputs():
    script, x = reloaded(scripted(Totals)), randn(5, 4)
    program = onnxsmith.export(script, (randn(3, 4),), **N)
    assert script.written.tolist() == script.rebound.tolist() == [1] * 4
    names = [value.name for value in program.model.graph.outputs]
    assert names == ["output", "written_updated", "rebound_updated"]
    torch.testing.assert_close(tuple(program(x)), (script(x), script.written, script.rebound))


def text_of_a_tensor(x):
    return x * len(str(x))


def test_a_refusal_names_the_scripts_line():
    with pytest.raises(ExportError, match="text of a tensor") as caught:
        onnxsmith.export(reloaded(scripted(text_of_a_tensor)), (randn(3, 4),))
    assert caught.value.code == "torchscript-unsupported"
    assert f"test_torchscript.py:{text_of_a_tensor.__code__.co_firstlineno + 1}" in str(
        caught.value
    )


def test_other_threads_run_scripts_for_real():
    script, ones = reloaded(scripted(PROGRAMS["literals"])), torch.ones(1, 4)

    def forward(self, x):
        with ThreadPoolExecutor() as pool:
            total = pool.submit(lambda: script(ones)[0].sum().item()).result()
        return script(x)[0] * total

    check_export(module(forward), (randn(3, 4),))


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script := scripted(Methods)).save("m.pt")
    np.save("x.npy", randn(3, 4).numpy())
    torch.save(script.state_dict(), "weights.pt")

    def run(source, *options):
        return CliRunner().invoke(app, ["export", source, "m.onnx", *options])

    x = randn(5, 4)
    for given in ("x=f32[3,4]", "x=x.npy"):
        options = "--example", "scale=3", "--example", given, "--dynamic", "x:0=n"
        assert run("m.pt:encode", *options).exit_code == 0
        (got,) = ops.Session("m.onnx").run({"x": x.numpy()})
        torch.testing.assert_close(torch.tensor(got), script.encode(x, 3.0))
    assert run("m.pt:linear", "--example", "input=f32[4]").exit_code == 0
    for arguments, text in [
        (["m.pt"], "encode, linear, drop"),
        (["m.pt:encode"], "x: Tensor, scale: float"),
        (["m.pt:encode", "--example", "x=f31[3]"], "cannot be read"),
        (["weights.pt"], "cannot be loaded as TorchScript"),
        (["absent.pt"], "absent.pt"),
    ]:
        result = run(*arguments)
        assert result.exit_code
        assert text in str(result.exception)


def forces(x):
    x = x.detach().requires_grad_()
    with torch.no_grad():
        fixed = x.cos()
    (gradient,) = torch.autograd.grad([(x.sin() * fixed).sum()], [x])
    assert gradient is not None
    return -gradient


def test_gradients():
    script, x = reloaded(scripted(forces)), randn(5, 4)
    torch.testing.assert_close(onnxsmith.export(script, (randn(3, 4),), **N)(x)[0], script(x))


class Encoders(nn.Module):
    def __init__(self):
        super().__init__()
        plain = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.nesting = nn.TransformerEncoder(plain, 2)
        self.layer = nn.TransformerEncoderLayer(
            4, 2, 8, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x, padding):
        causal = torch.ones(x.size(1), x.size(1), dtype=torch.bool).triu(1)
        nested = self.nesting(x, src_key_padding_mask=padding)
        return nested, self.layer(x, causal, padding), self.attention(x, x, x, padding)


def test_fused_transformer_kernels():
    def call(*rows):
        return randn(len(rows), len(rows[0]), 4), torch.tensor(rows).bool()

    calls = call([0, 0, 1], [0, 0, 0]), call([0, 1, 0, 0]), call([0, 1], [0, 1], [0, 0])
    axes = ({0: "batch", 1: "length"},) * 2
    check_export(reloaded(scripted(Encoders)), *calls, dynamic_shapes=axes)


def test_a_module_that_is_optimized_for_inference():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Hardswish(), nn.Conv2d(4, 2, 1), nn.ReLU6()
    script = torch.jit.optimize_for_inference(torch.jit.script(nn.Sequential(*layers).eval()))
    check_export(script, (randn(2, 2, 5, 5) * 30,), (randn(3, 2, 5, 5),), **N)
