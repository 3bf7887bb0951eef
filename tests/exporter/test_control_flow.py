"""Torch's control-flow operators, and the wrappers that models come in."""

import io

import pytest
import torch
from export_kit import check_export, module, op_types
from torch import nn, randn
from torch._higher_order_ops import map, scan

import onnxsmith

N = {"dynamic_shapes": ({0: "n"},)}


def check(traced, eager, *examples, **options):
    """Torch would compile these operators to run them, so a plain twin gives the answer."""
    program = onnxsmith.export(traced, examples[0], verify=False, **options)
    for args in examples:
        torch.testing.assert_close(program(*args), tuple(eager(*args)))
    return program


def test_cond_with_a_closure_and_different_sizes():
    weight = randn(3)
    sides = (lambda x: x[:1] * weight), (lambda x: x.cos())
    check(
        lambda x: torch.cond(x.sum() > 0, *sides, (x,)) + 1,
        lambda x: [sides[int(x.sum() <= 0)](x) + 1],
        *[(sign * torch.rand(n, 3),) for sign in (1, -1) for n in (2, 4)],
        **N,
    )


def test_while_loop_with_a_branch_inside():
    def step(count, x, scale):
        return count + 1, x / scale.exp() if count % 2 == 0 else x - 0.25

    def traced(x, scale):
        start = torch.zeros((), dtype=torch.int64)
        return torch.while_loop(
            lambda n, t: t.max() > 1, lambda n, t: step(n, t, scale), (start, x)
        )

    def eager(x, scale):
        count = torch.tensor(0)
        while x.max() > 1:
            count, x = step(count, x, scale)
        return count, x

    examples = [(torch.tensor([top, 1.0]), torch.tensor(0.5)) for top in (9.0, 0.5, 70.0)]
    check(traced, eager, *examples)


def test_scan_and_map():
    def traced(x):
        last, sums = scan(lambda total, row: (total + row, total * 2), torch.zeros(3), x)
        return last, sums, map(lambda row: row.sum() + row, x)

    def eager(x):
        return x.sum(0), (x.cumsum(0) - x) * 2, x.sum(1, keepdim=True) + x

    assert "Loop" in op_types(check(traced, eager, (randn(4, 3),), (randn(2, 3),), **N))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * 2


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x):
        return self.linear(x) if x.shape[0] > 2 else x * x.shape[0]


def scaled(x):
    return x.view(x.shape[0], -1) * x.shape[0]


def reloaded(script):
    torch.jit.save(script, buffer := io.BytesIO())
    return torch.jit.load(io.BytesIO(buffer.getvalue()))


def without_gradients(x):
    with torch.enable_grad(), torch.inference_mode():
        return torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda x: Doubled.apply(x),
        lambda: torch.compile(Branching().eval(), backend="eager"),
        lambda: nn.Sequential(torch.compile(Branching().eval(), backend="eager")),
        lambda: torch.jit.script(Branching().eval()),
        lambda: nn.Sequential(torch.jit.script(Branching().eval())),
        lambda: torch.jit.script(scaled),
        lambda: module(lambda self, x: self.scaled(x) + 1, scaled=torch.jit.script(scaled)),
        lambda: reloaded(torch.jit.script(nn.Sequential(nn.Linear(3, 2), nn.ReLU()))),
        lambda: torch.jit.trace(nn.Linear(3, 2), randn(2, 3)),
        lambda: torch.vmap(lambda row: row.dot(row)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)),
        lambda: without_gradients,
        lambda: nn.DataParallel(nn.Linear(3, 2)),
        lambda: lambda x: torch.distributions.Normal(x, 1.0).log_prob(x * 2),
    ],
)
def test_wrappers(make):
    check_export(make(), (randn(4, 3),), (randn(2, 3),), **N)


def test_autocast():
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.linear(x)

    program = check_export(module(forward, linear=nn.Linear(3, 2)), (randn(4, 3),), atol=0.03)
    assert program(randn(4, 3))[0].dtype == torch.bfloat16


@pytest.mark.parametrize("decomposed", [False, True])
def test_an_exported_program_keeps_its_axes(decomposed):
    def forward(self, x):
        return torch.cond(x.sum() > 0, self.linear, lambda x: x.sin(), (x,)).softmax(-1)

    model = module(forward, linear=nn.Linear(3, 3))
    axes = ({0: torch.export.Dim("n", max=50)},)
    exported = torch.export.export(model, (randn(4, 3),), dynamic_shapes=axes)
    program = onnxsmith.export(exported.run_decompositions() if decomposed else exported)
    for x in torch.rand(1, 3), -torch.rand(7, 3):
        torch.testing.assert_close(program(x)[0], exported.module()(x))


def test_an_exported_programs_static_axes_stay_static():
    model = module(lambda self, x: x / x.shape[1])
    exported = torch.export.export(
        model, (randn(4, 3),), dynamic_shapes=({0: torch.export.Dim.AUTO},)
    )
    program = onnxsmith.export(exported, dynamic_shapes=({0: "rows", 1: "columns"},))
    assert str(program.model.graph.inputs[0].type) == "f32[rows, 3]"
    assert [d.code for d in program.diagnostics] == ["axis-static"]
