"""The graphs of dual encoders and mask generators, against the whole model."""

import numpy as np
import onnx
import pytest
import torch
import transformers
from hub_kit import assert_same, padded_batch, run, save_tokenizer, saved
from parts_kit import CLIP, SAM, SAM2, SIGLIP
from PIL import Image

from onnxsmith.diagnostics import OnnxsmithError, VerificationError
from onnxsmith.hub import export_pretrained

TEXTS, PICTURES = padded_batch(False), {"pixel_values": torch.randn(5, 3, 16, 16)}
BYTES = onnx.TensorProto.INT8, onnx.TensorProto.UINT8
DECODER = "prompt_encoder_mask_decoder.onnx"
PROMPTS = {
    "input_points": 32 * torch.rand(1, 2, 5, 2),
    "input_labels": torch.randint(2, (1, 2, 5)),
    "input_boxes": torch.tensor([[[1.0, 2, 20, 30], [9, 9, 12, 31]]]),
}
# As transformers.js sends a kind of prompt that is not given.
EMPTY = {
    "input_points": torch.zeros(1, 1, 0, 2),
    "input_labels": torch.zeros(1, 2, 0, dtype=torch.long),
    "input_boxes": torch.zeros(1, 0, 4),
}
POINTS, BOXES = ["input_points", "input_labels"], ["input_boxes"]


def test_towers_with_a_projection_give_only_their_vectors(tmp_path):
    model = saved(tmp_path / "in", "CLIPModel", **CLIP)
    exported = export_pretrained(tmp_path / "in", tmp_path, outputs=["logits_per_image"])
    assert exported.decoding
    wanted = model.get_text_features(**TEXTS).pooler_output
    assert_same(run(tmp_path / "text_model.onnx", TEXTS), {"text_embeds": wanted})
    wanted = model.get_image_features(**PICTURES).pooler_output
    assert_same(run(tmp_path / "vision_model.onnx", PICTURES), {"image_embeds": wanted})
    wanted = model(**TEXTS, **PICTURES).logits_per_image
    assert_same(run(tmp_path / "model.onnx", TEXTS | PICTURES), {"logits_per_image": wanted})


def test_towers_without_one_also_give_their_states_at_any_size(tmp_path):
    model = saved(tmp_path / "in", "SiglipModel", **SIGLIP)
    axes = {"pixel_values": {2: "height", 3: "width"}}
    export_pretrained(tmp_path / "in", tmp_path, target="web", dynamic_axes=axes)
    pictures = {"pixel_values": torch.randn(1, 3, 24, 40)}
    wanted = model.vision_model(**pictures, interpolate_pos_encoding=True)
    got = run(tmp_path / "onnx/vision_model.onnx", pictures)
    assert_same(got, {"image_embeds": wanted.pooler_output, **wanted})


def test_a_detector_on_towers_takes_several_texts_for_a_picture(tmp_path):
    model = saved(tmp_path / "in", "OwlViTForObjectDetection", **CLIP | {"projection_dim": 16})
    export_pretrained(tmp_path / "in", tmp_path)
    inputs = TEXTS | {"pixel_values": torch.randn(1, 3, 16, 16)}
    assert_same(run(tmp_path / "model.onnx", inputs)["logits"], model(**inputs).logits)


def test_a_tower_that_is_not_what_the_model_runs_is_refused(tmp_path, monkeypatch):
    def other_features(self, pixel_values):
        return self.vision_model(pixel_values.flip(-1))

    saved(tmp_path / "in", "SiglipModel", **SIGLIP)
    monkeypatch.setattr(transformers.SiglipModel, "get_image_features", other_features)
    with pytest.raises(VerificationError, match=r"(?s)parts-differ.*image_embeds"):
        export_pretrained(tmp_path / "in", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_each_tower_takes_its_share_of_the_options(tmp_path):
    saved(tmp_path / "in", "CLIPModel", **CLIP)
    save_tokenizer(tmp_path / "in")
    transformers.CLIPImageProcessorPil(size=16, crop_size=16).save_pretrained(tmp_path / "in")
    (photos := tmp_path / "photos").mkdir()
    for number in range(8):
        pixels = np.random.default_rng(number).integers(0, 256, (20, 20, 3), np.uint8)
        Image.fromarray(pixels).save(photos / f"{number}.png")
    options = {"precision": "int8", "calibration": photos, "max_drift": 1}
    programs = export_pretrained(tmp_path / "in", tmp_path, keep=["text_*"], **options).programs
    assert "not calibrated on" in programs["vision_model.onnx"].drift.basis
    for file, program in programs.items():
        has_integers = any(x.data_type in BYTES for x in program.model_proto.graph.initializer)
        assert has_integers == (file != "text_model.onnx")
    with pytest.raises(OnnxsmithError, match="there is no layer 'txt_model'"):
        export_pretrained(tmp_path / "in", tmp_path, keep=["txt_model"], **options)


@pytest.mark.parametrize(
    ("name", "settings", "with_boxes"),
    [("SamModel", SAM, DECODER.replace(".", "_with_boxes.")), ("Sam2Model", SAM2, DECODER)],
)
def test_one_picture_is_encoded_for_points_boxes_or_both(tmp_path, name, settings, with_boxes):
    model = saved(tmp_path / "in", name, **settings)
    exported = export_pretrained(tmp_path / "in", tmp_path)
    assert exported.task == "mask-generation" and exported.decoding
    picture = {"pixel_values": torch.randn(1, 3, 32, 32)}
    embeddings = run(tmp_path / "vision_encoder.onnx", picture)
    for file, names in [(DECODER, POINTS), *((with_boxes, x) for x in (POINTS, BOXES, PROMPTS))]:
        prompts = {name: PROMPTS[name] for name in names}
        wanted = {key: x for key, x in model(**picture, **prompts).items() if torch.is_tensor(x)}
        assert_same(run(tmp_path / file, embeddings | EMPTY | prompts), wanted)
