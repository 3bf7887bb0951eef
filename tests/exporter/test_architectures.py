"""Tiny published architectures with random weights, at sizes other than the example's."""

import pytest
import torch
import transformers
from architecture_kit import IMAGE, count_ifs, images, sharpened
from torch import randn

LAYER = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def from_transformers(name, **settings):
    kind = getattr(transformers, name)
    config = kind.config_class(**settings)
    config.use_cache = False
    return sharpened(kind(config))


def tokens(batch, length):
    mask = torch.arange(length) < length - torch.arange(batch)[:, None]
    return torch.randint(4, 32, (batch, length)) * mask, mask.long()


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
