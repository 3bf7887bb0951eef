"""Tiny models of timm and diffusers, at sizes other than the example's."""

import diffusers
import pytest
import timm
import torch
from architecture_kit import IMAGE, count_ifs, images, sharpened
from export_kit import check_export, op_types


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


def test_a_unet_that_branches_on_odd_sizes_has_each_layer_once():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 8),
        layers_per_block=1,
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=8,
        norm_num_groups=4,
        attention_head_dim=2,
    ).eval()
    pictures = images(4, (2, 8, 12), (1, 7, 9), (3, 6, 5))
    calls = [(x, torch.tensor(3.0), torch.randn(len(x), 5, 8)) for (x,) in pictures]
    axes = IMAGE, None, {0: IMAGE[0]}
    program = check_export(model, *calls, dynamic_shapes=axes, rtol=1e-3, atol=1e-4)
    layers = sum(isinstance(module, torch.nn.Conv2d) for module in model.modules())
    assert op_types(program).count("Conv") == layers
