"""Checkpoints that timm saved, against timm's own model and preprocessing."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers
from architecture_kit import sharpened
from hub_kit import assert_same, run
from PIL import Image
from timm.models import save_for_hf

from onnxsmith.hub import export_pretrained


def saved_by_timm(folder, name, config=None, **settings):
    torch.manual_seed(0)
    model = sharpened(timm.create_model(name, **settings)).eval()
    save_for_hf(model, folder, model_config=config, safe_serialization=True)
    return model


def labels_in(folder):
    return json.loads((folder / "config.json").read_text())["id2label"]


def test_an_id_with_its_preprocessing_and_labels(tmp_path):
    assert export_pretrained("timm/resnet18.a1_in1k", tmp_path).task == "image-classification"
    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 131, 3), np.uint8))
    inputs = transformers.AutoImageProcessor.from_pretrained(tmp_path)(picture)
    assert_same(run(tmp_path / "model.onnx", inputs)["logits"], model(transform(picture)[None]))
    assert labels_in(tmp_path)["1"].startswith("goldfish")
    assert transformers.AutoConfig.from_pretrained(tmp_path).id2label[1].startswith("goldfish")


@pytest.mark.parametrize("names", [["n1", "n2", "n3"], {0: "n1", 1: "n2", 2: "n3"}])
def test_a_grey_model_with_its_own_pooling_and_labels(tmp_path, names):
    config = {"label_names": names, "label_descriptions": {"n2": "boat"}}
    settings = {"num_classes": 3, "in_chans": 1, "global_pool": "max"}
    model = saved_by_timm(tmp_path / "model", "test_resnet", config, **settings)
    export_pretrained(tmp_path / "model", tmp_path / "out")
    pixels = torch.randn(3, 1, 160, 160)
    assert_same(run(tmp_path / "out/model.onnx", {"pixel_values": pixels})["logits"], model(pixels))
    assert labels_in(tmp_path / "out") == {"0": "n1", "1": "boat", "2": "n3"}


def test_a_model_without_a_head_gives_its_features(tmp_path):
    model = saved_by_timm(tmp_path / "model", "test_vit", num_classes=0, depth=1)
    assert export_pretrained(tmp_path / "model", tmp_path / "out").task == "feature-extraction"
    pixels = torch.randn(3, 3, 160, 160)
    wanted = {"last_hidden_state": model.forward_features(pixels), "pooler_output": model(pixels)}
    assert_same(run(tmp_path / "out/model.onnx", {"pixel_values": pixels}), wanted)
