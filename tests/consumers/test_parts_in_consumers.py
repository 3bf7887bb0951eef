"""Towers, mask generators and speech in transformers.js and optimum, against PyTorch."""

from pathlib import Path

import pytest
import torch
from consumer_kit import answering, assert_close, pretrained, tensors
from hub_kit import padded_batch, saved
from parts_kit import CLIP, SAM, SAM2, SIGLIP, VITS
from PIL import Image

from onnxsmith.hub import export_pretrained

quick = pytest.mark.quick
REAL_SIGLIP = "google/siglip-base-patch16-224"
TEXTS, PICTURES = padded_batch(False), {"pixel_values": torch.randn(2, 3, 16, 16)}
POINTS = {"input_points": 32 * torch.rand(1, 1, 2, 2), "input_labels": torch.tensor([[[1, 0]]])}
BOXES = {"input_boxes": torch.tensor([[[1.0, 2, 20, 30]]])}


@pytest.fixture(scope="module")
def call_in_js():
    def as_json(x):
        return {"type": x.numpy().dtype.name, "dims": x.shape, "values": x.flatten().tolist()}

    def call(kind, folder, inputs):
        sent = {name: as_json(x) for name, x in inputs.items()}
        return tensors(ask(kind=kind, folder=folder, inputs=sent)["outputs"])

    with answering(["node", Path(__file__).with_name("run_transformers_js_models.mjs")]) as ask:
        yield call


def for_the_web(folder, name, settings):
    model = saved(folder / "in", name, **settings)
    export_pretrained(folder / "in", folder, target="web")
    return model


@quick
@pytest.mark.parametrize(
    ("family", "settings", "ending"), [("CLIP", CLIP, "WithProjection"), ("Siglip", SIGLIP, "")]
)
def test_towers(call_in_js, tmp_path, family, settings, ending):
    model = for_the_web(tmp_path, f"{family}Model", settings)
    for tower, inputs, features, embeds in [
        ("Text", TEXTS, model.get_text_features, "text_embeds"),
        ("Vision", PICTURES, model.get_image_features, "image_embeds"),
    ]:
        got = call_in_js(f"{family}{tower}Model{ending}", tmp_path, inputs)
        assert_close(got[embeds if ending else "pooler_output"], features(**inputs).pooler_output)


@quick
@pytest.mark.parametrize(
    ("name", "settings", "prompts"),
    [("SamModel", SAM, [POINTS]), ("Sam2Model", SAM2, [POINTS, BOXES, POINTS | BOXES])],
)
def test_masks(call_in_js, tmp_path, name, settings, prompts):
    model = for_the_web(tmp_path, name, settings)
    for prompt in prompts:
        inputs = {"pixel_values": torch.randn(1, 3, 32, 32)} | prompt
        got, wanted = call_in_js(name, tmp_path, inputs), model(**inputs)
        for output in ("pred_masks", "iou_scores"):
            assert_close(got[output], wanted[output], atol=1e-3)


@quick
def test_speech(call_in_js, tmp_path):
    model = for_the_web(
        tmp_path, "VitsModel", VITS | {"noise_scale": 0.0, "noise_scale_duration": 0.0}
    )
    assert_close(call_in_js("VitsModel", tmp_path, TEXTS)["waveform"], model(**TEXTS).waveform)


@quick
def test_optimum_still_finds_the_whole_model(optimum, tmp_path):
    model = saved(tmp_path / "in", "CLIPModel", **CLIP)
    export_pretrained(tmp_path / "in", out := tmp_path / "out")
    inputs = {name: x.tolist() for name, x in (TEXTS | PICTURES).items()}
    got = optimum(
        "forward", kind="ORTModelForZeroShotImageClassification", folder=out, tensors=inputs
    )
    assert_close(got["logits_per_image"], model(**TEXTS, **PICTURES).logits_per_image)


def test_a_real_dual_encoder(transformers_js, call_in_js, exported, tmp_path):
    Image.new("RGB", (320, 240), "red").save(picture := tmp_path / "picture.png")
    folder, task = exported(REAL_SIGLIP, target="web"), "zero-shot-image-classification"
    labels = ["a dog", "the colour red", "the colour blue"]
    reply = transformers_js(task=task, folder=folder, args=[picture, labels], loading={})
    assert reply["result"][0]["label"] == "the colour red"
    feeds, model = tensors(reply["feeds"]), pretrained(REAL_SIGLIP)
    wanted = model(**feeds)
    assert_close(tensors(reply["outputs"])["logits_per_image"], wanted.logits_per_image)
    for tower, name in (("text", "input_ids"), ("vision", "pixel_values")):
        got = call_in_js(f"Siglip{tower.title()}Model", folder, {name: feeds[name]})
        assert_close(got["pooler_output"], wanted[f"{tower}_model_output"].pooler_output)
