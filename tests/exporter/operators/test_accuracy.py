"""Digits that the runtime's fast kernels would lose, and the element types of a float32 file."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from export_kit import check_export, op_types
from portable_types import unportable_types
from torch import nn

import onnxsmith
from onnxsmith import ops
from onnxsmith.diagnostics import OnnxsmithError

TAIL = torch.tensor([-80.0, -40, -21, -17, -14, -9, -1, 0, 3, 17])
ANY_LENGTH = {"dynamic_shapes": (({0: "n"},),)}


def check(function, *calls, **options):
    return check_export(lambda *given: function(*given), *calls, **options)


def normalized(weights):
    return weights / (weights.sum() + 1e-20)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sigmoid(),
        lambda x: x.sigmoid().log(),
        lambda x: x.sigmoid()[:4].view(2, 2) * 1e6,
        lambda x: x.sigmoid() * (x < -10),
        lambda x: (x.sigmoid() * x.flip(0).sigmoid()).sqrt(),
        lambda x: normalized(x[:4].sigmoid() * x[:4].abs()),
        lambda x: (-F.silu(x[:5])).log(),
        lambda x: x * 0 + TAIL.to(x.dtype).sigmoid(),
        lambda x: F.elu(x * 1e-8),
        lambda x: F.selu(x * 1e-8) * 1e8,
        lambda x: F.celu(x * 1e-8, 0.5),
    ],
)
def test_small_results_keep_their_digits(function, optimize, dtype):
    rtol = 1e-5 if dtype == torch.float32 else 1e-12
    check(function, (TAIL.to(dtype),), rtol=rtol, atol=0, optimize=optimize)


def test_a_fused_swish_keeps_its_digits_too():
    check(lambda x: (-F.silu(x[:5])).log(), (TAIL,), opset_version=24)


@pytest.mark.parametrize(
    "function",
    [
        F.silu,
        F.glu,
        lambda x: x * torch.sigmoid(1.702 * x),
        lambda x: x * x.mean(0).sigmoid().view(1, -1).expand(4, -1),
        lambda x: (gate := x.sigmoid()) * x + (1 - gate) * x.cos(),
        lambda x: (y := F.silu(x)) * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6),
    ],
)
def test_a_gate_stays_one_node(function):
    found = op_types(check(function, (torch.randn(4, 6),)))
    assert found.count("Sigmoid") == 1 and "Exp" not in found


def test_tanh_stays_within_one_where_that_matters():
    x = torch.linspace(7, 10, 5000)
    check(lambda x: (1 - x.tanh() ** 2).sqrt(), (x,), atol=2e-3)
    assert op_types(check(torch.tanh, (x,))) == ["Tanh"]


def test_where_keeps_the_sign_of_a_zero_that_is_divided_by():
    x = torch.tensor([-0.0, 0.0, 2.0, -0.0, math.nan])
    keep = torch.tensor([True, True, True, False, True])
    check(lambda x, keep: 1 / torch.where(keep, x, -x), (x, keep))
    check(lambda x, keep: torch.atan2(torch.where(keep, x, -x), x - 1), (x, keep))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x.masked_fill(x < 0.5, -math.inf),
        lambda x: x.masked_fill(x < -1, math.nan),
        lambda x: x + torch.full((8, 8), -math.inf, dtype=x.dtype).triu(1),
        lambda x: x.relu().log(),
        lambda x: x.sqrt() * 2,
        lambda x: x / x.relu(),
    ],
)
def test_a_max_pool_keeps_what_is_not_finite(spoil, dtype):
    def pools(x):
        once = F.max_pool2d(spoil(x), 2)
        return once, F.max_pool2d(once, 3, 2, 1), F.adaptive_max_pool2d(spoil(x), 4)

    check(pools, (torch.randn(2, 3, 8, 8, dtype=dtype),), rtol=2e-3, atol=1e-3)


def test_a_max_pool_of_finite_numbers_stays_one_node():
    stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)).eval()
    x = torch.randn(1, 3, 8, 8)
    assert op_types(check_export(stem, (x,))) == ["Conv", "Relu", "MaxPool"]
    for prepare in (lambda x: (x * x + 1e-6).log() / 3, lambda x: x.clamp(min=1e-5).log()):
        found = op_types(check(lambda x, prepare=prepare: F.max_pool2d(prepare(x), 2), (x,)))
        assert found.count("MaxPool") == 1


@pytest.mark.parametrize(
    ("layer", "sizes"),
    [
        (lambda: nn.Conv1d(4, 6, 3, stride=2, padding=2, groups=2), (2, 4, 9)),
        (lambda: nn.Conv2d(2, 3, (2, 3), padding="same", dilation=2), (2, 6, 7)),
        (lambda: nn.Conv3d(2, 2, 2, bias=False), (1, 2, 3, 4, 5)),
        (lambda: nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, groups=2), (4, 5)),
        (lambda: nn.ConvTranspose2d(2, 3, (2, 3), (3, 1), 1, dilation=2), (2, 2, 4, 5)),
    ],
)
def test_a_float64_convolution_stays_float64(layer, sizes):
    x = torch.randn(sizes, dtype=torch.float64)
    options = {"dynamic_shapes": ({len(sizes) - 1: "w"},), "rtol": 1e-12, "atol": 1e-13}
    check_export(layer().double(), (x,), (torch.cat([x, x], -1),), **options)


def test_a_float64_fold_stays_float64():
    x = torch.randn(2, 8, 15, dtype=torch.float64)
    check(lambda x: F.fold(x, (4, 4), 2, padding=1, stride=(2, 1)), (x,), rtol=1e-12, atol=1e-13)


def test_float64_without_a_kernel_is_refused():
    table = {torch.ops.aten.atan.default: lambda x: ops.op.Atan(x)}
    with pytest.raises(OnnxsmithError, match="no float64 kernel for Atan"):
        onnxsmith.export(torch.atan, (TAIL.double(),), custom_translation_table=table)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.arange(x.shape[0], dtype=x.dtype).sin(),
        lambda x: torch.outer(torch.arange(x.shape[0]).to(x), x[:4]).cos(),
        lambda x: (torch.arange(x.shape[0]).to(x)[:, None] @ x[None, :4]).float().cos(),
        lambda x: (torch.arange(x.shape[0]).to(x) * 0.37).sin(),
        lambda x: (torch.arange(x.shape[0]).to(x) * x + x).long(),
        lambda x: torch.linspace(0, 900, x.shape[0], dtype=x.dtype).floor(),
    ],
)
def test_float16_positions_round_as_in_torch(function):
    calls = [(torch.rand(length).half(),) for length in (8, 5000)]
    check(function, *calls, rtol=0, atol=1e-3, **ANY_LENGTH)


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border"])
def test_a_float16_grid_picks_the_pixels_that_torch_does(padding, corners):
    x, grid = torch.randn(1, 1, 37, 51).half(), (torch.rand(1, 30, 30, 2) * 2.2 - 1.1).half()
    check(lambda x, grid: F.grid_sample(x, grid, "nearest", padding, corners), (x, grid))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("front", [(), (3,), (2, 2)])
def test_nearest_from_few_pixels(front, mode, dtype):
    def resize(x, y):
        return F.interpolate(x, (*front, y.shape[0]), mode=mode)

    pairs = [(4, 8), *((a, b) for a in (2, 6, 14) for b in range(1, 200, 2))]
    calls = [(torch.randn(1, 2, *front, a, dtype=dtype), torch.zeros(b)) for a, b in pairs]
    check(resize, *calls, dynamic_shapes=(({len(front) + 2: "a"}, {0: "b"}),))


@pytest.mark.parametrize("factor", [0.3, 1 / 3, 0.6, 1.1, 2.5])
def test_a_scale_factor_gives_its_size_in_integers(factor):
    calls = [(torch.randn(1, 1, n),) for n in (20, *range(4, 130))]
    axes = {"dynamic_shapes": (({2: "n"},),)}
    program = check(lambda x: F.interpolate(x, scale_factor=factor), *calls, **axes)
    assert not unportable_types(program)


@pytest.mark.parametrize(
    "function",
    [
        torch.sum,
        lambda x: x.mean(0),
        lambda x: x.sum((0, 2), keepdim=True),
        lambda x: x.square().sum((0, 1)),
        lambda x: x.cumsum(0),
        lambda x: x.var(0, correction=0) + 1,
    ],
)
def test_long_sums_are_accurate_in_float32(function):
    def exact(x):
        return function(x) if torch.onnx.is_in_onnx_export() else function(x.double()).float()

    calls = [(torch.full((n, 2, 2), 0.1),) for n in (5, 1, 2048, 4099, 1_000_003)]
    for program in (
        check(exact, *calls, rtol=3e-5, **ANY_LENGTH),
        check(exact, calls[-1], rtol=3e-5),
    ):
        assert not unportable_types(program)


def test_sums_of_nothing_and_of_infinity():
    calls = [(torch.ones(3),), (torch.ones(0),), (torch.tensor([1, math.inf, 1]),)]
    check(lambda x: (x.sum(), x.mean(), x.cumsum(0), x.any(), x.all()), *calls, **ANY_LENGTH)


def test_a_transform_of_any_length_is_accurate_in_float32():
    calls = [(torch.randn(n, 2),) for n in (6, 2, 17, 1000, 1024, 48_001)]

    def both(x):
        spectrum = torch.fft.rfft(x, dim=0, norm="ortho")
        return spectrum, torch.fft.irfft(spectrum, x.shape[0], dim=0, norm="ortho")

    assert not unportable_types(check(both, *calls, rtol=0, atol=2e-5, **ANY_LENGTH))


def test_logarithms_are_exact_at_the_powers_of_their_base():
    twos, tens = 2.0 ** torch.arange(-149.0, 128), torch.tensor(10.0 ** np.arange(-37, 39)).float()
    check(lambda a, b: (a.log2(), b.log10()), (twos, tens), rtol=0, atol=0)


class Pooled(nn.Module):
    """An encoder with mean pooling, as sentence embedders have it."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        keep = (x != 0).any(-1)
        y = self.layer(x, src_key_padding_mask=~keep) * keep[..., None]
        return F.normalize(y.sum(1) / keep.sum(1, keepdim=True)), y.amax(1), y.argmax(1)


class Excited(nn.Module):
    """A convolution with squeeze and excitation, global response norm and upsampling."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(5, 4, 1)

    def forward(self, x):
        y = F.silu(self.conv(x))
        y = y * y.mean((2, 3), keepdim=True).sigmoid() * y.norm(dim=(2, 3), keepdim=True)
        return F.interpolate(y, scale_factor=1.2, mode="bilinear")


@pytest.mark.parametrize(
    ("kind", "sizes", "axes"),
    [(Pooled, (2, 5, 8), {0: "b", 1: "s"}), (Excited, (2, 5, 6, 7), {0: "b", 2: "h", 3: "w"})],
)
def test_a_float32_model_has_only_portable_types(kind, sizes, axes):
    x = torch.randn(sizes)
    assert not unportable_types(check_export(kind().eval(), (x,), dynamic_shapes=(axes,)))


def test_a_factor_whose_product_is_whole_only_after_rounding():
    def forward(x):
        return F.interpolate(x, scale_factor=1.4, mode="linear") @ torch.ones(7, 2)

    check_export(forward, (torch.randn(1, 3, 5),), optimize=False)
