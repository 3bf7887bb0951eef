"""Pooling at dynamic sizes."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from export_kit import check_export, op_types
from torch import randn

IMAGE = ({0: "n", 2: "h", 3: "w"},)


def images(*sizes):
    torch.manual_seed(0)
    return [(randn(n, 2, h, w),) for n, h, w in sizes]


@pytest.mark.parametrize("seed", range(24))
def test_random_windows(seed):
    draw = random.Random(seed).randint
    kernel, stride, gaps = ([draw(1, top), draw(1, top)] for top in (4, 4, 2))
    pads, ceil = [draw(0, size // 2) for size in kernel], bool(seed % 2)

    def forward(x):
        return (
            *F.max_pool2d(x, kernel, stride, pads, gaps, ceil, True),
            *(F.avg_pool2d(x, kernel, stride, pads, ceil, count) for count in (True, False)),
            F.avg_pool2d(x, kernel, stride, pads, ceil, divisor_override=3),
            F.lp_pool2d(x, 2, kernel, stride, ceil),
        )

    calls = images((2, 9, 8), (1, 7, 7), (1, 8, 10), (0, 10, 9))
    check_export(forward, *calls, dynamic_shapes=IMAGE, opset_version=(13, 20, 22)[seed % 3])


POOLS = [
    lambda x: F.adaptive_avg_pool2d(x, (3, 5)),
    lambda x: F.adaptive_avg_pool2d(x, (None, 1)),
    lambda x: F.adaptive_avg_pool2d(x, 1),
    lambda x: F.adaptive_avg_pool1d(x[:, 0], x.shape[2]),
    lambda x: F.adaptive_max_pool2d(x, (4, None)),
    lambda x: F.adaptive_max_pool2d(x, 1),
    lambda x: F.adaptive_max_pool2d(x, (x.shape[3], 2), return_indices=True),
    lambda x: F.adaptive_max_pool1d(x[:, 0], x.shape[2], return_indices=True),
    lambda x: F.avg_pool2d(x, x.shape[2:]),
    lambda x: F.avg_pool2d(x, (x.shape[2], 1)),
    lambda x: F.max_pool2d(x, kernel_size=x.shape[2:]),
    lambda x: F.max_pool2d(x, (1, x.shape[3]), return_indices=True),
    lambda x: F.max_pool1d(x[:, 0], x.shape[3]),
    lambda x: F.lp_pool2d(x, 2, x.shape[2:]),
    lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, 2, 1, return_indices=True), 2, 2, 1, x.shape),
]


@pytest.mark.parametrize("pool", POOLS)
def test_sizes_from_the_input(pool):
    check_export(pool, *images((2, 6, 8), (1, 1, 1), (3, 7, 2), (0, 3, 11)), dynamic_shapes=IMAGE)


def test_infinities_and_nan_stay_in_their_windows():
    x = torch.tensor([[[-math.inf, -math.inf, 1, math.nan, math.nan, math.inf, 2, 2, 0, 1]]])

    def forward(x):
        return (
            F.adaptive_avg_pool1d(x, 6),
            F.adaptive_max_pool1d(x, 6, True),
            F.max_pool1d(x, 2, return_indices=True)[1],
        )

    check_export(forward, (x,))


def test_common_pooling_is_one_node_each():
    def forward(x):
        return F.adaptive_avg_pool2d(F.max_pool2d(x, 3, 2, 1), 1)

    program = check_export(forward, *images((2, 8, 8), (1, 5, 9)), dynamic_shapes=IMAGE)
    assert op_types(program) == ["MaxPool", "GlobalAveragePool"]
