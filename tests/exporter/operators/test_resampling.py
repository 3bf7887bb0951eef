"""Interpolation and grid sampling."""

import pytest
import torch
import torch.nn.functional as F
from export_kit import check_export, op_types
from torch import randn

import onnxsmith

MODES = [
    {"mode": "nearest"},
    {"mode": "nearest-exact"},
    {"mode": "area"},
    {"mode": "bilinear"},
    {"mode": "bilinear", "align_corners": True},
    {"mode": "bicubic"},
    {"mode": "bicubic", "align_corners": True},
    {"mode": "bilinear", "antialias": True},
    {"mode": "bicubic", "antialias": True, "align_corners": True},
    {"mode": "lanczos", "antialias": True},
]
TARGETS = [
    lambda x: {"size": (1, 14)},
    lambda x: {"size": (x.shape[3], 2 * x.shape[2] + 1)},
    lambda x: {"scale_factor": 2},
    lambda x: {"scale_factor": (0.5, 2.125)},
    lambda x: {"scale_factor": (1.05, 0.7)},
    lambda x: {"scale_factor": (2.05, 0.7), "recompute_scale_factor": True},
    lambda x: {"scale_factor": 23 / x.shape[2]},
]
SIZES = [(2, 7, 9), (1, 2, 3), (1, 10, 30), (0, 4, 5), (1, 82, 62)]


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("dynamic", [False, True])
def test_interpolate(mode, dynamic):
    torch.manual_seed(0)
    calls = [(randn(n, 2, h, w),) for n, h, w in SIZES[: None if dynamic else 1]]
    check_export(
        lambda x: [F.interpolate(x, **target(x), **mode) for target in TARGETS],
        *calls,
        dynamic_shapes=({0: "n", 2: "h", 3: "w"},) if dynamic else None,
        opset_version=20 if dynamic else 13,
        atol=1e-4,
    )


@pytest.mark.parametrize(("mode", "axes"), [("linear", 1), ("trilinear", 3), ("nearest", 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_other_ranks(mode, axes, dtype):
    check_export(
        lambda x: [F.interpolate(x, scale_factor=f, mode=mode) for f in (0.6, 1.1, 3)],
        *((randn(2, 2, *[n] * axes, dtype=dtype),) for n in (5, 2, 11)),
        dynamic_shapes=(dict.fromkeys(range(2, 2 + axes), "n"),),
    )


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_doubling_is_one_node(mode):
    program = check_export(
        lambda x: F.interpolate(x, scale_factor=2.0, mode=mode),
        (randn(1, 2, 3, 4),),
        dynamic_shapes=({2: "h", 3: "w"},),
    )
    assert op_types(program) == ["Resize"]


def test_blending_bytes_is_refused():
    image = torch.randint(256, (1, 3, 4, 4), dtype=torch.uint8)
    with pytest.raises(onnxsmith.ExportError, match="fixed point"):
        onnxsmith.export(lambda x: F.interpolate(x, 3, mode="bilinear", antialias=True), (image,))


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_grid_sample_inside_and_far_outside(mode, padding):
    torch.manual_seed(0)
    check_export(
        lambda x, grid: [F.grid_sample(x, grid, mode, padding, ends) for ends in (False, True)],
        *(
            (randn(2, 2, h, 4), randn(2, 9, 9, 2) * spread)
            for h, spread in [(5, 1), (1, 1), (2, 9)]
        ),
        (randn(2, 2, 4, 4), torch.randint(-8, 9, (2, 9, 9, 2)) / 4),
        dynamic_shapes=({2: "h"}, None),
        atol=1e-4,
    )


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize("corners", [False, True])
def test_affine_grid(corners):
    check_export(
        lambda x, theta: F.affine_grid(theta, x.shape, corners),
        *((randn(2, 1, h, 4), randn(2, 2, 3)) for h in (3, 1, 6)),
        dynamic_shapes=({2: "h"}, None),
    )
