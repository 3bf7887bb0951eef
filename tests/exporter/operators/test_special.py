"""Special functions, over wide ranges and to the precision of their type."""

import math

import pytest
import torch
from export_kit import check_export
from torch import special

POSITIVE = torch.cat([torch.logspace(-12, 2.5, 150), torch.linspace(0.013, 12, 200)])
EDGES = torch.tensor([0.0, -0.0, 1, -1, 2, -2, math.inf, -math.inf, math.nan])
POINTS = torch.cat([POSITIVE, -POSITIVE, EDGES])
UNARY = [
    "erf",
    "erfc",
    "erfcx",
    "erfinv",
    "ndtr",
    "ndtri",
    "log_ndtr",
    "gammaln",
    "digamma",
    "entr",
    "i0",
    "i0e",
    "i1",
    "i1e",
    "sinc",
    "airy_ai",
    "modified_bessel_i0",
    "modified_bessel_i1",
    "modified_bessel_k0",
    "modified_bessel_k1",
    "spherical_bessel_j0",
    "scaled_modified_bessel_k0",
    "scaled_modified_bessel_k1",
    "bessel_j0",
    "bessel_j1",
    "bessel_y0",
    "bessel_y1",
]
# Next to a zero, float32 arithmetic leaves an absolute error, as it does in torch's own kernels.
WITH_ZEROS = {"gammaln", "digamma", "airy_ai", "bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1"}
POLYNOMIALS = [name for name in special.__all__ if "polynomial" in name]


def check_precisely(function, *operands, dtype, slack=1, cancels=False):
    """Against torch's float64 answer, since its own float32 kernels are often less exact."""

    def forward(*xs):
        if torch.onnx.is_in_onnx_export():
            return function(*xs)
        return function(*(x.double() for x in xs)).to(dtype)

    rtol, atol = (1e-6, 1e-9) if dtype == torch.float32 else (1e-11, 1e-13)
    if cancels and dtype == torch.float32:
        rtol, atol = 1e-5, 1e-5
    check_export(
        forward, tuple(x.to(dtype) for x in operands), rtol=rtol * slack, atol=atol * slack
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", UNARY)
def test_functions_of_one_variable(name, dtype):
    slack = 5 if (name, dtype) == ("erfcx", torch.float32) else 1  # x * x rounds, under an exp
    function = getattr(special, name)
    check_precisely(function, POINTS, dtype=dtype, slack=slack, cancels=name in WITH_ZEROS)


def test_inverse_normal_in_the_far_tails():
    tail = torch.logspace(-300, -1, 300, dtype=torch.float64)
    check_precisely(special.ndtri, torch.cat([tail, 1 - tail]), dtype=torch.float64)


@pytest.mark.parametrize("order", [0, 1, 2, 5])
def test_polygamma(order):
    x = torch.cat([POSITIVE[100:], -POSITIVE[150:-1], torch.tensor([0, math.inf, math.nan])])
    check_precisely(
        lambda x: x.clone().polygamma_(order), x, dtype=torch.float32, cancels=order in (0, 2)
    )


def test_zeta():
    s = torch.tensor([-1, 0.5, 1, 1.01, 2, 3, 7.5, 60, math.inf, math.nan])[:, None]
    q = torch.tensor([-30.25, -2, -0.3, 0, 0.01, 1, 9.5, 300, 1e6, math.nan])
    check_precisely(special.zeta, s, q, dtype=torch.float64)


@pytest.mark.parametrize("function", [torch.igamma, torch.igammac])
def test_incomplete_gamma(function):
    values = [-1, 0, 1e-5, 0.3, 1, 2.5, 19, 30, 500, 520, 9e4, 90200, 1e7, 1.0003e7, math.inf]
    x = torch.tensor([*values, math.nan])
    check_precisely(function, x[:, None], x, dtype=torch.float32, cancels=True)


@pytest.mark.parametrize("name", POLYNOMIALS)
def test_orthogonal_polynomials(name):
    x = torch.tensor([-3, -1, -0.6, 0, 0.2, 1, 1.7, math.nan])[:, None]
    n = torch.tensor([-2, -0.5, 0, 1, 2, 3.9, 7, 20])
    check_precisely(getattr(special, name), x, n, dtype=torch.float64)
