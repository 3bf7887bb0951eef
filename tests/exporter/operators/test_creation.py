"""Tensors made from sizes and numbers, and random ones."""

import pytest
import torch
from export_kit import check_export

import onnxsmith

AXIS = {"dynamic_shapes": ({0: "n"},)}
MADE = {
    "constants": lambda n: (
        torch.zeros(n, 2),
        torch.ones(n, dtype=torch.bool),
        torch.full((n,), n),
    ),
    "truncated": lambda n: torch.full((n,), -2.7, dtype=torch.int32),
    "like": lambda n: torch.full_like(torch.ones(n).half(), -torch.inf).new_ones(2, n),
    "arange": lambda n: (torch.arange(n), torch.arange(n, -3, -2), torch.arange(1, 2 * n + 1, 3.0)),
    "arange_fractions": lambda n: (torch.arange(0, n, 0.3), torch.arange(0.5, n / 2 + 1)),
    "linspace": lambda n: (torch.linspace(-1, n, n), torch.linspace(0, 7, n, dtype=torch.int64)),
    "logspace": lambda n: torch.logspace(0.5, 3, n + 2, 2, dtype=torch.int64),
    "window": lambda n: (torch.hann_window(n), torch.bartlett_window(n, periodic=False)),
    "triangle_indices": lambda n: (torch.tril_indices(n, 3, -1), torch.triu_indices(4, n)),
    "eye": lambda n: (torch.eye(n), torch.eye(3, n, dtype=torch.int32)),
}


@pytest.mark.parametrize("name", MADE)
def test_any_length(name):
    lengths = [(torch.ones(n),) for n in (5, 8, 2, 1, 0)]
    check_export(lambda x: MADE[name](x.shape[0]), *lengths, **AXIS)


@pytest.mark.parametrize("name", ["hann", "hamming", "blackman", "bartlett"])
def test_windows(name):
    window = getattr(torch, f"{name}_window")
    sizes = [(n, periodic) for n in (0, 1, 6) for periodic in (False, True)]
    check_export(lambda x: [window(*size) * x for size in sizes], (torch.ones(()),))


WEIGHTS = [0.1, 0.0, 0.6, 0.3]
RANDOM = {
    "rand": lambda x: torch.rand(x.shape),
    "rand_half": lambda x: torch.rand_like(x, dtype=torch.float16),
    "randn_like": torch.randn_like,
    "normal": lambda x: torch.normal(x + 2, 3.0),
    "normal_": lambda x: x.clone().normal_(1, 2),
    "uniform_": lambda x: x.clone().uniform_(-3, 1),
    "exponential_": lambda x: x.clone().exponential_(2),
    "geometric_": lambda x: x.clone().geometric_(0.3),
    "cauchy_": lambda x: x.clone().cauchy_(1, 2),
    "log_normal_": lambda x: x.clone().log_normal_(0.5, 0.2),
    "bernoulli": lambda x: torch.bernoulli(x + 0.3),
    "bernoulli_": lambda x: x.clone().bernoulli_(0.8),
    "randint": lambda x: torch.randint(-2, 3, x.shape),
    "randint_like": lambda x: torch.randint_like(x, 4),
    "random_": lambda x: x.clone().random_(2, 5),
    "randperm": lambda x: torch.randperm(x.shape[0]),
    "two_draws": lambda x: torch.rand_like(x) - torch.rand_like(x),
    "multinomial": lambda x: torch.multinomial(torch.tensor(WEIGHTS), x.shape[0], True),
    "multinomial_once": lambda x: torch.multinomial(x[:, None] + torch.tensor(WEIGHTS), 2)[:, 1],
}


@pytest.mark.parametrize("name", RANDOM)
def test_random_tensors_follow_the_distribution(name):
    torch.manual_seed(0)
    x = torch.zeros(20_000)
    (got,) = onnxsmith.export(RANDOM[name], (x[:5],), verify=False, **AXIS)(x)
    want = RANDOM[name](x)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    below = [torch.searchsorted(draws.sort().values, want) for draws in (got, want)]
    assert (below[0] - below[1]).abs().max() < 0.04 * len(x)  # Kolmogorov-Smirnov, p < 1e-13
