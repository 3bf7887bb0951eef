"""Reductions and running totals: NaN, empty axes, scalars, large integers and dynamic sizes."""

import math

import pytest
import torch
from export_kit import check_export

nan, inf = math.nan, math.inf
AWKWARD = torch.tensor(
    [
        [1.0, nan, 2.0, nan, 0.0],
        [3.0, -1.0, 3.0, -1.0, 0.5],
        [-inf, -inf, -inf, -inf, -inf],
        [0.0, inf, 200.0, -inf, inf],
        [-200.0, -201.0, -199.0, 100.0, 101.0],
    ]
)
TOTALS = [
    "sum",
    "mean",
    "prod",
    "nansum",
    "nanmean",
    "any",
    "all",
    "logsumexp",
    "var",
    "std",
    "var_mean",
    "std_mean",
]
EXTREMES = ["amax", "amin", "max", "min", "argmax", "argmin"]
RUNNING = ["cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"]


def along(names, dim, **options):
    return lambda x: [getattr(torch, name)(x, dim, **options) for name in names]


@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize("dim", [0, -1])
def test_nan_ties_and_infinities(dim, keepdim):
    names = [name for name in TOTALS + EXTREMES if not name.endswith("_mean")]
    check_export(along(names, dim, keepdim=keepdim), (AWKWARD,))


@pytest.mark.parametrize("dim", [0, -1])
def test_running_totals(dim):
    check_export(along(RUNNING, dim), (AWKWARD,))


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_scalars():
    check_export(along(TOTALS + EXTREMES + RUNNING, 0), (torch.tensor(2.5),))


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("opset", [13, 20])
def test_axes_that_may_be_empty(opset):
    runs = [(torch.randn(*sizes),) for sizes in ((3, 4), (2, 9), (2, 1), (2, 0), (0, 3))]
    axes = ({0: "rows", 1: "columns"},)
    check_export(along(TOTALS + RUNNING, -1), *runs, dynamic_shapes=axes, opset_version=opset)


@pytest.mark.parametrize("length", [3, 12])
def test_large_integers_are_exact(length):
    x = torch.tensor([[2**62 + 1, -3, 3**20], [3**19, 3**20, 1]]).repeat(1, length // 3)
    names = ["sum", "prod", "cumsum", "cumprod", "cummax", *EXTREMES]
    check_export(lambda x: (along(names, 1)(x), x.sum(), x.prod()), (x,))


def test_booleans():
    names = ["sum", "prod", "any", "all", "max", "amin", "cumsum", "cummin", "count_nonzero"]
    check_export(lambda x: (along(names, 1)(x), x.diff()), (AWKWARD > 0,))


@pytest.mark.parametrize("axes", [{}, {0: "n"}])
def test_long_sums_do_not_drift(axes):
    x = torch.full((200_000, 2), 0.1)
    check_export(along(["sum", "mean", "cumsum"], 0), (x,), rtol=1e-5, dynamic_shapes=(axes,))


def test_half_precision_sums_do_not_overflow_on_the_way():
    x = torch.full((4, 3000), 300.0, dtype=torch.float16) + torch.arange(3000) % 2
    check_export(lambda x: (x.mean(1), x.std(1), x.norm(dim=1)), (x,), rtol=2e-3)


@pytest.mark.parametrize("order", [0, 1, 2, 3.5, -1, inf, -inf])
def test_vector_norms(order):
    def forward(x):
        return [torch.linalg.vector_norm(x, order, dim) for dim in (None, 0, -1)]

    check_export(forward, (AWKWARD,), (torch.randn(5, 5),))


@pytest.mark.parametrize("edge_order", [1, 2])
def test_gradient_and_covariance(edge_order):
    def forward(x, weights):
        return (
            torch.gradient(x, spacing=0.5, edge_order=edge_order),
            torch.gradient(x, spacing=[weights.cumsum(0)], dim=1, edge_order=edge_order),
            torch.cov(x, aweights=weights, fweights=(weights * 3).long()),
            torch.corrcoef(x),
        )

    runs = [(torch.randn(3, n), torch.rand(n) + 1) for n in (5, 3, 9)]
    check_export(forward, *runs, dynamic_shapes=({1: "n"}, {0: "n"}))


@pytest.mark.parametrize(("dtype", "opset"), [(torch.int64, 20), (torch.float32, 26)])
def test_hash(dtype, opset):
    x = (torch.randn(3, 4) * 1e12).to(dtype)
    check_export(lambda x: (x.hash_tensor(), x.hash_tensor(1)), (x,), opset_version=opset)
