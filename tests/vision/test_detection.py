"""torchvision's operators, against its own kernels."""

import pytest
import torch
from export_kit import check_export, module
from torchvision import ops as vision


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def boxes(count):
    """Some reach outside the picture, and some are inside out."""
    corners = torch.rand(count, 2) * 20 - 3
    return torch.cat([corners, corners + torch.rand(count, 2) * 12 - 1], 1)


def test_suppression_of_any_number_of_boxes():
    def forward(self, corners, scores, classes):
        kept = vision.batched_nms(corners.abs(), scores, classes, 0.3)
        return vision.nms(corners, scores, 0.4), corners[kept]

    runs = [(boxes(n), torch.randn(n), torch.randint(3, (n,))) for n in (30, 0, 1, 1200)]
    check_export(module(forward), *runs, dynamic_shapes=({0: "n"},) * 3)


POOLS = {
    "align": lambda x, regions: vision.roi_align(x, regions, (2, 3), 0.5),
    "aligned": lambda x, regions: vision.roi_align(x, regions, 3, 0.5, 2, aligned=True),
    "adaptive": lambda x, regions: vision.roi_align(x, regions, 2, aligned=True),
    "pool": lambda x, regions: vision.roi_pool(x, regions, (3, 2), 0.5),
}


@pytest.mark.parametrize("name", POOLS)
def test_pooling_of_regions(name):
    def regions(count):
        corners = boxes(count)
        corners[:, 2:] = corners[:, 2:].maximum(corners[:, :2])
        return torch.cat([torch.randint(2, (count, 1)), corners], 1)

    runs = [(torch.randn(2, 3, size, 9), regions(n)) for size, n in [(8, 5), (11, 60), (8, 0)]]
    model = module(lambda self, x, regions: POOLS[name](x, regions))
    check_export(model, *runs, dynamic_shapes=({2: "height"}, {0: "n"}))


@pytest.mark.parametrize("masked", [False, True])
def test_deformable_convolution(masked):
    def forward(self, x):
        return self.deform(x, self.offset(x) * 4, self.mask(x).sigmoid() if masked else None)

    geometry = {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}
    model = module(
        forward,
        deform=vision.DeformConv2d(4, 6, groups=2, bias=masked, **geometry),
        offset=torch.nn.Conv2d(4, 24, **geometry),
        mask=torch.nn.Conv2d(4, 12, **geometry),
    )
    runs = [(torch.randn(*sizes),) for sizes in [(2, 4, 7, 8), (1, 4, 10, 5)]]
    check_export(model, *runs, dynamic_shapes=({0: "batch", 2: "height", 3: "width"},))


def test_a_scale_that_is_computed_on_the_first_call():
    def pool(fine, coarse, image, boxes):
        pooler = vision.MultiScaleRoIAlign(["fine", "coarse"], 2, 2, canonical_scale=16)
        return pooler({"fine": fine, "coarse": coarse}, [boxes], [image.shape])

    def call(size, stride):
        maps = [torch.randn(1, 2, size // step, size // step) for step in (stride, 2 * stride)]
        return *maps, torch.empty(size, size), torch.tensor([[1.0, 2, 9, 8], [0, 3, 30, 31]])

    shapes = [{2: "a", 3: "a"}, {2: "b", 3: "b"}, {0: "n", 1: "n"}, None]
    check_export(pool, call(32, 4), call(64, 8), call(48, 2), dynamic_shapes=shapes)
