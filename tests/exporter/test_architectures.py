"""Tiny published architectures with random weights, at sizes other than the example's."""

import pytest
import torch
from export_kit import check_export, op_types
from torch import randn

LAYER = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
IMAGE = {0: "batch", 2: "height", 3: "width"}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def sharpened(model):
    """The usual small weights would hide a wrong mask below the tolerance."""
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
    return model.eval()


def from_transformers(name, **settings):
    kind = getattr(pytest.importorskip("transformers"), name)
    config = kind.config_class(**settings)
    config.use_cache = False
    return sharpened(kind(config))


def tokens(batch, length):
    mask = torch.arange(length) < length - torch.arange(batch)[:, None]
    return torch.randint(4, 32, (batch, length)) * mask, mask.long()


def images(channels, *shapes):
    return [(randn(batch, channels, height, width),) for batch, height, width in shapes]


def count_ifs(model, inputs, *axes):
    program = check_export(model, *inputs, dynamic_shapes=axes, rtol=1e-3, atol=1e-4)
    return op_types(program).count("If")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("DebertaV2Model", LAYER | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
        (
            "XLNetModel",
            {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 24, "use_mems_eval": False},
        ),
        ("GraniteMoeModel", LAYER | {"num_local_experts": 4}),
    ],
)
def test_text(name, settings):
    model, axes = from_transformers(name, vocab_size=32, **settings), {0: "batch", 1: "length"}
    assert count_ifs(model, [tokens(2, 6), tokens(1, 1), tokens(3, 11)], axes, axes) == 0


@pytest.mark.parametrize(
    ("name", "settings", "ifs"),
    [
        ("FocalNetModel", {"hidden_sizes": [8, 16], "depths": [1, 1]}, 0),
        # Swin does not shift its windows in an image that one of them covers.
        ("SwinModel", {"depths": [2], "num_heads": [2], "window_size": 4}, 1),
    ],
)
def test_vision(name, settings, ifs):
    model = from_transformers(name, embed_dim=8, **settings)
    assert count_ifs(model, images(3, (2, 32, 48), (1, 37, 22), (3, 16, 29)), IMAGE) == ifs


def test_a_codec_that_pads_short_sounds():
    model = from_transformers(
        "EncodecModel", hidden_size=8, num_filters=2, upsampling_ratios=[2], num_lstm_layers=1
    )
    sounds = [(randn(2, 1, length),) for length in (40, 3, 17)]
    assert count_ifs(model.encoder, sounds, {2: "samples"}) == 0


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("test_vit", {"depth": 1, "dynamic_img_size": True, "dynamic_img_pad": True}),
        ("xcit_nano_12_p16_224", {"depth": 1}),
    ],
)
def test_timm(name, settings):
    model = sharpened(pytest.importorskip("timm").create_model(name, num_classes=5, **settings))
    assert count_ifs(model, images(3, (2, 64, 96), (1, 32, 32), (3, 50, 72)), IMAGE) == 0


def test_diffusers_autoencoder():
    model = pytest.importorskip("diffusers").AutoencoderKL(
        block_out_channels=(8, 16),
        norm_num_groups=4,
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    )
    assert count_ifs(sharpened(model), images(3, (2, 8, 12), (1, 4, 4), (3, 7, 9)), IMAGE) == 0
