"""Matrix products, grouped products and convolutions."""

import math

import pytest
import torch
import torch.nn.functional as F
from export_kit import check_export, op_types
from torch import nn, randn


def check_sizes(function, *shapes, sizes=(3, 1, 0, 5), dtype=torch.float32, **options):
    """Each "n" in a shape is dynamic."""
    torch.manual_seed(0)
    calls = [
        tuple((randn([n if d == "n" else d for d in shape]) * 3).to(dtype) for shape in shapes)
        for n in sizes
    ]
    axes = tuple({i: "n" for i, d in enumerate(shape) if d == "n"} for shape in shapes)
    return check_export(function, *calls, dynamic_shapes=axes, atol=1e-4, **options)


PRODUCTS = [
    (lambda a, b: a @ b, [2, "n"], ["n", 4]),
    (lambda a, b: a @ b, ["n"], ["n"]),
    (lambda a, b: a @ b, [2, "n"], ["n"]),
    (lambda a, b: a @ b, ["n", 2], [2]),
    (lambda a, b: a @ b, ["n"], [2, "n", 4]),
    (lambda a, b: a @ b, [2], ["n", 2, 4]),
    (lambda a, b: a @ b, ["n", 1, 2, 4], [2, 4, 2]),
    (lambda a, b: a @ b, [2, 4], ["n", 4, 2]),
    (lambda x, w, b: F.linear(x, w, b), [2, "n"], [4, "n"], [4]),
    (lambda x, w, b: F.linear(x, w, b), ["n", 2], [4, 2], [4]),
    (lambda c, a, b: torch.addmm(c, a, b, beta=2, alpha=-3), [4], [2, "n"], ["n", 4]),
    (lambda c, a, b: torch.addbmm(c, a, b), [1], ["n", 2, 4], ["n", 4, 2]),
    (lambda a, b: torch.kron(a, b), ["n", 2], [2, "n", 2]),
    (lambda a, b: torch.tensordot(a, b, ([0, 2], [1, 0])), ["n", 2, 4], [4, "n"]),
    (lambda a, b: torch.einsum("...ij,...Jj", a, b), [2, 1, "n", 4], ["n", 2, 1]),
    (lambda a, b: torch.einsum("ii,->", a, b), ["n", "n"], []),
    (lambda a, b: torch.einsum("iji,k->ki", a, b), ["n", 2, "n"], [2]),
    (lambda a, b, w: F.bilinear(a, b, w), ["n", 2], ["n", 4], [5, 2, 4]),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("case", PRODUCTS)
def test_products(case, dtype):
    check_sizes(*case, dtype=dtype)


def test_a_beta_of_zero_hides_nan():
    example = torch.full((2, 2), math.nan), randn(2, 3), randn(3, 2)
    check_export(lambda c, a, b: torch.addmm(c, a, b, beta=0), example)


def test_a_linear_layer_is_lean():
    assert op_types(check_export(nn.Linear(4, 3), (randn(2, 4),))) == ["Gemm"]
    assert op_types(check_export(nn.Linear(4, 3), (randn(2, 5, 4),))) == ["MatMul", "Add"]


@pytest.mark.parametrize("opset", [13, 20])
def test_grouped_mm_with_any_token_count(opset):
    def call(*ends):
        return randn(ends[-1], 4), randn(3, 4, 8), torch.tensor(ends, dtype=torch.int32)

    check_export(
        lambda x, experts, ends: F.grouped_mm(x, experts, offs=ends),
        *(call(2, 3, 6), call(0, 0, 1), call(4, 4, 9), call(0, 0, 0)),
        dynamic_shapes=({0: "tokens"}, None, None),
        opset_version=opset,
    )


@pytest.mark.parametrize("shapes", [([3, 4, 8], [8, 12]), ([4, 12], [12, 8])])
def test_grouped_mm_over_columns_and_depth(shapes):
    ends = torch.tensor([4, 8, 12], dtype=torch.int32)
    check_export(lambda a, b, ends: F.grouped_mm(a, b, offs=ends), (*map(randn, shapes), ends))


CONVOLUTIONS = [
    (lambda x, w: F.conv1d(x, w, padding="same", dilation=3), [2, "n"], [4, 2, 4]),
    (lambda x, w: F.conv1d(x, w, padding="same"), [1, 2, 9], [4, 2, "n"]),
    (lambda x, w: F.conv2d(x, w, None, 2, 1, groups=2), ["n", 4, "n", 5], [2, 2, 3, 2]),
    (lambda x, w: F.conv1d(x, w, padding=x.shape[2]), [1, 2, "n"], [4, 2, 2]),
    (lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1), [2, "n", 2], [2, 4, 3, 3]),
    (lambda x, w, b: F.conv_transpose1d(x, w, b, 1, 0, 2, 1, 3), [1, 2, "n"], [2, 4, 2], [4]),
    (lambda x: F.unfold(x, (2, 3), 2, 2, (1, 2)), [2, 2, "n", "n"]),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("opset", [13, 20])
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolutions(case, opset):
    check_sizes(*case, sizes=(3, 1, 6), opset_version=opset)


def test_fold():
    def round_trip(x):
        return F.fold(F.unfold(x, 2, padding=1), x.shape[1:], 2, padding=1)

    check_sizes(round_trip, [2, "n", 4], sizes=(3, 1, 6))


def test_convolution_of_an_empty_batch():
    def both(x, w):
        return F.conv2d(x, w), F.conv_transpose2d(x, w)

    check_sizes(both, ["n", 2, 4, 4], [2, 2, 3, 3])
