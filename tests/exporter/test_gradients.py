"""Models that call `torch.autograd.grad` in forward."""

import pytest
import torch
from export_kit import module
from torch import nn

import onnxsmith
from onnxsmith import ExportError

ROWS = {"dynamic_shapes": [{0: "n"}]}


def check(model):
    program = onnxsmith.export(model, torch.randn(5, 3), **ROWS)
    assert program.verification.compared
    for count in (1, 2, 9):
        x = torch.randn(count, 3)
        torch.testing.assert_close(program(x)[0], model(x.clone()), rtol=1e-4, atol=1e-5)
    assert all(weight.grad is None for weight in model.parameters())


def gradient(energy, x):
    return torch.autograd.grad(energy.sum(), x, create_graph=True)[0]


@pytest.mark.parametrize("activation", [nn.SiLU(), nn.Tanh(), nn.GELU(), nn.LayerNorm(8)])
def test_forces_from_an_energy(activation):
    def forward(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return -torch.autograd.grad(self.energy(x).sum(), x)[0]

    check(module(forward, energy=nn.Sequential(nn.Linear(3, 8), activation, nn.Linear(8, 1))))


def test_a_potential_over_near_pairs():
    def forward(self, x):
        x.requires_grad_(True)
        near = ((x[:, None] - x).detach().norm(dim=-1) < 2).triu(1)
        first, second = near.nonzero().unbind(1)
        lengths = (x[first] - x[second]).norm(dim=-1, keepdim=True)
        energies = x.new_zeros(x.shape[0], 4).index_add(0, first, self.radial(lengths).sin())
        return torch.autograd.grad(energies, x, torch.ones_like(energies))[0]

    check(module(forward, radial=nn.Linear(1, 4)))


def test_a_second_derivative():
    def forward(self, x):
        x = x.requires_grad_()
        return gradient(gradient(self.field(x).tanh(), x)[:, 0], x)

    check(module(forward, field=nn.Linear(3, 4)))


def test_what_autograd_is_told_to_skip_or_to_replace():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)
        backward = staticmethod(lambda context, slope: -slope)

    def forward(self, x):
        x = x.requires_grad_()
        with torch.no_grad():
            fixed = x.sin()
        written = x.cos().clone()
        written[:, 0] *= 3
        return gradient(fixed * x.sin() * x.detach() + Reversed.apply(x) + written, x)

    check(module(forward))


@pytest.mark.parametrize(
    "inner",
    [
        lambda self, x: x.sin() if x.shape[0] > 3 else x.exp(),
        lambda self, x: x.sin() * (2 if x.shape[0] > 3 else 5),
        lambda self, x: x.sin() if x.sum() > 0 else x.exp(),
    ],
)
def test_a_gradient_through_a_branch(inner):
    def forward(self, x):
        x = x.requires_grad_()
        return gradient(self.inner(x) + x * x, x)

    check(module(forward, inner=module(inner)))


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(2, 4, 3, stride=(2, 3), padding=1, dilation=(2, 1), groups=2),
        nn.ConvTranspose2d(2, 3, 3, stride=2, padding=1, output_padding=1),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.AvgPool2d(2),
        module(lambda self, x: nn.functional.scaled_dot_product_attention(x, x.cos(), x)),
        module(lambda self, x: torch.cdist(x, x) + torch.cdist(x, x.cos(), p=3)),
    ],
)
def test_backward_operators_that_torch_does_not_decompose(layer):
    def forward(self, x):
        x = x.requires_grad_()
        return torch.autograd.grad(self.layer(x).sin().sum(), x)[0]

    model, axes = module(forward, layer=layer), [{0: "n", 2: "h"}]
    program = onnxsmith.export(model, torch.randn(2, 2, 8, 7), dynamic_shapes=axes, verify=False)
    for height in (5, 6, 9):
        x = torch.randn(3, 2, height, 7)
        torch.testing.assert_close(program(x)[0], model(x), rtol=1e-4, atol=1e-4)


def test_a_gradient_from_torch_func():
    check(module(lambda self, x: torch.func.grad(lambda y: (y.sin() * y).sum())(x)))


def test_a_gradient_through_a_loop_is_refused():
    def forward(self, x):
        x = x.requires_grad_()
        _, y = torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y.sin()), (0, x))
        return gradient(y + x * x, x)

    with pytest.raises(ExportError):
        onnxsmith.export(module(forward), torch.randn(3), verify=False)


def test_backward_is_refused():
    def forward(self, x):
        x.requires_grad_().sin().sum().backward()
        return x.grad

    with pytest.raises(ExportError, match=r"use torch\.autograd\.grad"):
        onnxsmith.export(module(forward), torch.randn(3))
