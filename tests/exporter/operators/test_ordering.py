"""Sorting and searching, on ties, NaN, infinities and large integers."""

import pytest
import torch
from export_kit import check_export

from onnxsmith.diagnostics import OnnxsmithError

AXIS = {"dynamic_shapes": ({1: "n"},)}


def rows(length, dtype=torch.float32):
    choices = [-1, 0, 0, 2, 2, 3]
    choices += [torch.nan, torch.inf, -torch.inf] if dtype.is_floating_point else [2**62, 2**62 + 1]
    picks = torch.randint(
        len(choices), (6, length), generator=torch.Generator().manual_seed(length)
    )
    picks[:2] %= 6
    return (torch.tensor(choices, dtype=dtype)[picks],)


def in_order(x):
    return x.masked_fill(x != x, 1).sort().values


ANY_LENGTH = {
    "sort": lambda x: (x.sort(stable=True), x.sort(dim=0, descending=True, stable=True)),
    "searchsorted": lambda x: [torch.searchsorted(in_order(x), x, right=r) for r in (False, True)],
    "bucketize": lambda x: torch.bucketize(x, in_order(x)[2], out_int32=True),
    "isin": lambda x: (torch.isin(x[:2], x[3]), torch.isin(x, torch.arange(3), invert=True)),
    "unique": lambda x: (x.unique(return_counts=True), in_order(x).unique(return_inverse=True)),
    "consecutive": lambda x: x.unique_consecutive(return_inverse=True, return_counts=True),
}
NOT_EMPTY = {
    "topk": lambda x: [x.topk(k, largest=big).values for k in (1, 2) for big in (False, True)],
    "kthvalue": lambda x: x.kthvalue(2, keepdim=True).values,
    "median": lambda x: (x.median(1), x.nanmedian(1).values, x.median(), x.nanmedian()),
    "mode": lambda x: in_order(x).mode().values,
    "unique_columns": lambda x: in_order(x).unique(dim=1, return_inverse=True, return_counts=True),
    "consecutive_columns": lambda x: x[:2].unique_consecutive(True, True, dim=1),
}
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)


@DTYPES
@pytest.mark.parametrize("name", ANY_LENGTH)
def test_any_length(name, dtype):
    check_export(ANY_LENGTH[name], *(rows(n, dtype) for n in (5, 64, 1, 0)), rtol=0, atol=0, **AXIS)


@DTYPES
@pytest.mark.parametrize("name", NOT_EMPTY)
def test_statistics(name, dtype):
    check_export(NOT_EMPTY[name], *(rows(n, dtype) for n in (5, 300, 2)), rtol=0, atol=0, **AXIS)


@pytest.mark.parametrize("interpolation", ["linear", "lower", "higher", "midpoint", "nearest"])
def test_quantiles(interpolation):
    def quantiles(x):
        x, q = x.clamp(-5, 5), torch.tensor([0, 0.3, 0.5, 1])
        options = {"interpolation": interpolation}
        return x.quantile(q, 1, **options), x.nanquantile(0.6, keepdim=True, **options)

    check_export(quantiles, rows(5), rows(8), rows(1), **AXIS)


def test_histograms():
    def histograms(x):
        finite = x[:2]
        return x.histc(4, -1, 2), finite.histc(3), finite.histogram(4, weight=finite + 2)

    check_export(histograms, rows(5), rows(40), (torch.ones(6, 1),), rows(0), **AXIS)


def test_topk_gives_indices_for_floats_and_refuses_them_for_integers():
    check_export(lambda x: x.topk(2), (torch.tensor([1.0, torch.nan, 3.0]),))
    with pytest.raises(OnnxsmithError, match="stable=True"):
        check_export(lambda x: x.topk(2), rows(5, torch.int64))


def test_sorting_an_axis_that_is_always_empty():
    check_export(lambda x: x.sort(), rows(0))
