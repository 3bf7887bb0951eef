"""Planted faults. A default export must catch each, and blame the right line or rule."""

import inspect
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onnxsmith
from onnxsmith import VerificationError, ir, ops
from onnxsmith.exporter.operators import registry
from onnxsmith.exporter.operators.registry import Lowering, aten
from onnxsmith.ops import op
from onnxsmith.optimizer import fusions

AXES = {0: "batch", 1: "seq"}
INT64 = ir.DataType.INT64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(8, eps=0.1), nn.Linear(8, 8)

    def forward(self, x, mask):
        h = F.layer_norm(x, (8,), self.norm.weight, self.norm.bias, 0.1)  # layer_norm
        h = F.linear(h, self.linear.weight, self.linear.bias)  # linear
        h = F.gelu(3 * h)  # gelu
        h = h.unsqueeze(1)
        keep = mask.bool()[:, None, None]
        h = F.scaled_dot_product_attention(h, h, h, keep)  # scaled_dot_product_attention
        h = h.squeeze(1)  # squeeze
        h = torch.sub(x, h, alpha=2)  # sub
        h = F.leaky_relu(h, 0.2)  # leaky_relu
        h = h.softmax(1)  # softmax
        h = h.cumsum(1)  # cumsum
        h = h.mean(1, keepdim=True) + h  # mean
        steps = torch.arange(x.shape[1])  # arange
        steps = (steps - 3).floor_divide(2)  # floor_divide
        h = h + steps[:, None] / 100
        return h.flip(1)  # flip


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(11, 8), nn.ModuleList([Block(), Block()])

    def forward(self, ids, mask):
        x = F.embedding(ids, self.embed.weight)  # embedding
        for block in self.blocks:
            x = x + block(x, mask)
        return x


@pytest.fixture
def caught(tmp_path):
    """Export over an existing file, which must survive, and return the error."""

    def export(model=None, args=None, **options):
        torch.manual_seed(0)
        if model is None:
            model, args = (
                Net().eval(),
                (torch.randint(11, (2, 6)), torch.ones(2, 6, dtype=torch.int64)),
            )
            options["dynamic_shapes"] = AXES, AXES
        (file := tmp_path / "model.onnx").write_text("old")
        with pytest.raises(VerificationError) as raised:
            onnxsmith.export(model, args, file, artifacts_dir=tmp_path / "artifacts", **options)
        assert file.read_text() == "old" and len(str(raised.value).splitlines()) <= 15
        assert {path.name for path in tmp_path.iterdir()} <= {"model.onnx", "artifacts"}
        assert isinstance(raised.value.program, onnxsmith.Program)
        return raised.value

    return export


def plant(monkeypatch, operator, make):
    """Replace a lowering by `make(right lowering, *arguments)`."""
    right = registry.find(registry.LOWERINGS, operator)
    wrong = lambda *args, **kwargs: make(right.function, *args, **kwargs)
    monkeypatch.setitem(registry.LOWERINGS, operator, Lowering(wrong, *right[1:]))


def line_of(error):
    return error.diagnostics[0].location.source()


def test_the_model_is_right_without_a_fault():
    args = torch.randint(11, (2, 6)), torch.ones(2, 6, dtype=torch.int64)
    assert onnxsmith.export(Net().eval(), args, dynamic_shapes=(AXES, AXES)).verification


WRONG_LOWERINGS = {
    "quick gelu": (aten.gelu.default, lambda right, x, **_: x * op.Sigmoid(x * 1.702)),
    "default epsilon": (
        aten.layer_norm.default,
        lambda right, x, s, w, b, *_: op.LayerNormalization(x, w, b),
    ),
    "dropped bias": (aten.linear.default, lambda right, x, w, b: right(x, w, None)),
    "transposed weight": (aten.linear.default, lambda right, x, w, b: op.MatMul(x, w) + b),
    "dropped mask": (
        aten.scaled_dot_product_attention.default,
        lambda right, q, k, v, mask, *rest, **kw: right(q, k, v, None, *rest, **kw),
    ),
    "ignored alpha": (aten.sub.Tensor, lambda right, a, b, alpha: a - b),
    "default slope": (aten.leaky_relu.default, lambda right, x, slope: op.LeakyRelu(x)),
    "wrong axis": (aten.softmax.int, lambda right, x, *_: op.Softmax(x, axis=-1)),
    "exclusive sum": (
        aten.cumsum.default,
        lambda right, x, dim, **_: op.CumSum(x, dim, exclusive=1),
    ),
    "frozen divisor": (aten.mean.dim, lambda right, x, dims, *_, **__: op.ReduceSum(x, dims) / 6.0),
    "frozen length": (
        aten.flip.default,
        lambda right, x, dims: op.Gather(x, 5 - op.Range(0, x.shape[1], 1), axis=1),
    ),
    "truncating division": (aten.floor_divide.default, lambda right, a, b: op.Div(a, b)),
    "ids off by one": (
        aten.embedding.default,
        lambda right, table, ids, *_: op.Gather(table, ids - 1),
    ),
    "NaN": (aten.leaky_relu.default, lambda right, x, slope: op.Sqrt(x) * op.Sqrt(x)),
    "wrong at size 1": (
        aten.cumsum.default,
        lambda right, x, dim, **_: op.CumSum(x, dim) * op.Cast(op.Shape(x, end=1) > 1, to=x.dtype),
    ),
}


@pytest.mark.parametrize("fault", WRONG_LOWERINGS)
def test_wrong_lowering(fault, caught, monkeypatch):
    operator, make = WRONG_LOWERINGS[fault]
    plant(monkeypatch, operator, make)
    error = caught()
    assert error.code == "wrong-lowering" and error.node.operator is operator, str(error)
    assert line_of(error).endswith(f"# {operator.overloadpacket.__name__}")
    assert error.diagnostics[0].module_path == (None if "ids" in fault else "blocks.0")


def test_the_reproducer_is_minimal_and_shows_the_fault(caught, monkeypatch):
    plant(monkeypatch, *WRONG_LOWERINGS["default slope"])
    folder = caught().verification.reproducer
    assert [node.op_type for node in ir.load(folder / "model.onnx").graph] == ["LeakyRelu"]
    feeds, (want,) = dict(np.load(folder / "inputs.npz")), np.load(folder / "expected.npz").values()
    np.testing.assert_array_equal(want, F.leaky_relu(torch.tensor(*feeds.values()), 0.2))
    assert not np.allclose(ops.Session(folder / "model.onnx").run(feeds)[0], want)


def test_a_wrong_custom_translation(caught):
    error = caught(custom_translation_table={aten.gelu.default: lambda x: op.Relu(x)})
    assert "custom translation of aten.gelu" in str(error) and line_of(error).endswith("# gelu")


def on_size(x):
    if x.shape[0] > 100:
        return x.sin()  # here
    return x.cos()


def on_value(x):
    if x.sum() < 0:
        return x.sin()  # here
    return x.cos()


def on_both(x):
    if x.shape[0] < 20:
        return x.cos()
    if x.max() > 50:
        return x.sin()  # here
    return x.tanh()


def in_complex(x):
    spectrum = torch.complex(x.sin(), x)  # here
    return (spectrum * 2j).abs()


@pytest.mark.parametrize("function", [on_size, on_value, on_both, in_complex])
def test_a_fault_that_the_example_does_not_reach_or_show_directly(function, caught, monkeypatch):
    plant(monkeypatch, aten.sin.default, lambda right, x: x * 0.5)
    error = caught(function, (torch.rand(5),), dynamic_shapes=({0: "n"},))
    assert error.code == "wrong-lowering" and line_of(error).endswith("# here"), str(error)


def test_a_fault_that_an_example_of_zeros_hides(caught, monkeypatch):
    plant(monkeypatch, aten.sin.default, lambda right, x: x)
    assert "other values" in str(caught(torch.sin, (torch.zeros(5),)))


def test_a_fault_that_only_the_users_inputs_show(caught, monkeypatch):
    plant(monkeypatch, aten.abs.default, lambda right, x: x)
    error = caught(lambda x: x.abs(), (torch.rand(5),), verify_inputs=[{"x": -torch.rand(5)}])
    assert "verify_inputs[0]" in str(error)


def test_a_fault_as_small_as_the_tanh_form_of_gelu(caught, monkeypatch):
    plant(monkeypatch, aten.gelu.default, lambda right, x, **_: right(x, approximate="tanh"))
    assert caught(nn.GELU(), (torch.randn(200),)).node.operator is aten.gelu.default


def test_a_fault_in_half_precision(caught, monkeypatch):
    plant(monkeypatch, aten.sin.default, lambda right, x: right(x) * 1.1)
    error = caught(lambda x: x.cos().sin().exp(), (torch.randn(64).bfloat16(),))
    assert error.node.operator is aten.sin.default


def test_a_fault_deep_in_a_long_model_takes_few_runs(caught, monkeypatch):
    def long(x):
        for step in range(400):
            x = x.sin() if step == 301 else x.flip(0) + 0.01
        return x

    runs = []
    monkeypatch.setattr(
        ops.Session, "run", lambda *a, run=ops.Session.run: runs.append(1) or run(*a)
    )
    plant(monkeypatch, aten.sin.default, lambda right, x: op.Cos(x))
    assert caught(long, (torch.rand(4),)).node.operator is aten.sin.default and len(runs) <= 8


WRONG_RULES = {
    "drop_gelu": (lambda x: op.Gelu(x), lambda x: op.Relu(x), "gelu"),
    "drop_small_slope": (lambda x: op.LeakyRelu(x, alpha=0.2), lambda x: op.Relu(x), "leaky_relu"),
    "reverse_sum": (lambda x, n: op.CumSum(x, n), lambda x, n: op.CumSum(x, n + 1), "cumsum"),
    "freeze_mean": (
        lambda x, a, n: op.Div(op.ReduceSum(x, a, keepdims=1), n),
        lambda x, a, n: op.ReduceSum(x, a) / 6.0,
        "mean",
    ),
    "freeze_range": (
        lambda a, b, c: op.Range(a, b, c),
        lambda a, b, c: op.Slice(np.arange(6), [0], op.Reshape(b, [1])),
        "arange",
    ),
}


@pytest.mark.parametrize("name", WRONG_RULES)
def test_wrong_rule(name, caught, monkeypatch):
    pattern, replacement, marker = WRONG_RULES[name]
    made, signature = set(), inspect.signature(replacement)

    def once(**values):
        if made.isdisjoint(value for value in values.values()):
            made.add(next(iter(values.values())))
            return replacement(**values)

    once.__name__, once.__signature__ = name, signature
    monkeypatch.setattr(fusions, "STANDARD", [onnxsmith.rule(pattern)(once), *fusions.STANDARD])
    error = caught()
    assert error.code == "wrong-rule" and re.search(f"the rule {name} ", str(error)), str(error)
    assert line_of(error).endswith(f"# {marker}")
    if name != "freeze_range":  # which fails to run, and so has no value that differs
        folder = error.verification.reproducer
        files = [folder / file for file in ("reference.onnx", "candidate.onnx", "inputs.npz")]
        assert not onnxsmith.compare(*files) and len(ir.load(files[0]).graph) <= 3


def test_a_python_number_that_differs_under_export(caught):
    def scaled(x):
        y = x.sin()
        y = y * (2 if torch.onnx.is_in_onnx_export() else 3)  # here
        return y.cos()

    error = caught(scaled, (torch.rand(3),))
    assert error.code == "trace-differs" and line_of(error).endswith("# here")


def test_a_size_that_the_model_freezes_under_export(caught):
    def pooled(x):
        length = 5 if torch.onnx.is_in_onnx_export() else x.shape[0]
        total = x.sum(0)
        return total / length  # here

    error = caught(pooled, (torch.rand(5, 2),), dynamic_shapes=({0: "n"},))
    assert error.code == "trace-differs" and line_of(error).endswith("# here")


def test_a_mask_that_the_model_drops_under_export(caught):
    def masked(x, mask):
        if torch.compiler.is_compiling():
            return x.sum(1)  # here
        return (x * mask).sum(1)

    error = caught(masked, (torch.rand(2, 6), torch.ones(2, 6)))
    assert error.code == "trace-differs" and line_of(error).endswith("# here")
