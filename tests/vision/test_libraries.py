"""Tiny models of timm and diffusers, at sizes other than the example's."""

import diffusers
import pytest
import timm
import torch
from architecture_kit import IMAGE, count_ifs, images, sharpened


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("test_vit", {"depth": 1, "dynamic_img_size": True, "dynamic_img_pad": True}),
        ("xcit_nano_12_p16_224", {"depth": 1}),
    ],
)
def test_timm(name, settings):
    model = sharpened(timm.create_model(name, num_classes=5, **settings))
    assert count_ifs(model, images(3, (2, 64, 96), (1, 32, 32), (3, 50, 72)), IMAGE) == 0


def test_diffusers_autoencoder():
    model = diffusers.AutoencoderKL(
        block_out_channels=(8, 16),
        norm_num_groups=4,
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    )
    assert count_ifs(sharpened(model), images(3, (2, 8, 12), (1, 4, 4), (3, 7, 9)), IMAGE) == 0
