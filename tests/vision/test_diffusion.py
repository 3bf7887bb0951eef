"""Tiny diffusers pipelines, exported by their folders."""

import json

import diffusers
import diffusion_kit as kit
import pytest
import torch
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from hub_kit import assert_same, run
from mock_hub import as_the_hub
from safetensors.torch import load_file, save_file

from onnxsmith.diagnostics import HubError, OnnxsmithWarning, VerificationError
from onnxsmith.hub import export_pretrained
from onnxsmith.hub.diffusers import examples

VAE = ["vae_decoder", "vae_encoder"]


@pytest.fixture
def source(tmp_path):
    kit.saved_pipeline(tmp_path / "source", kit.stable_diffusion)
    return tmp_path / "source"


@pytest.mark.parametrize(
    ("make", "parts"),
    [
        (kit.sdxl, ["unet", "text_encoder", "text_encoder_2"]),
        (kit.sd3, ["transformer", "text_encoder", "text_encoder_2", "text_encoder_3"]),
        (kit.flux, ["transformer", "text_encoder", "text_encoder_2"]),
    ],
)
def test_each_model_is_a_verified_graph(tmp_path, make, parts):
    kit.saved_pipeline(tmp_path / "source", make)
    exported = export_pretrained(tmp_path / "source", tmp_path / "out", task="text-to-image")
    assert list(exported.programs) == [f"{name}/model.onnx" for name in parts + VAE]
    assert exported.decoding and all(x.verification for x in exported.programs.values())
    assert all((tmp_path / "out" / name / "config.json").is_file() for name in parts + VAE)


def test_other_sizes_and_fractional_steps(source, tmp_path):
    folder = export_pretrained(source, tmp_path / "out").folder
    pipeline = diffusers.DiffusionPipeline.from_pretrained(source)
    inputs = {"sample": torch.randn(5, 4, 7, 9), "timestep": torch.tensor(12.5)}
    inputs["encoder_hidden_states"] = torch.randn(5, 50, 8)
    got = run(folder / "unet/model.onnx", inputs)["out_sample"]
    assert_same(got, pipeline.unet(**inputs).sample)
    picture = torch.rand(1, 3, 10, 6)
    got = run(folder / "vae_encoder/model.onnx", {"sample": picture})["latent_parameters"]
    assert_same(got, pipeline.vae.encode(picture).latent_dist.parameters)


def test_an_inpainting_checkpoint_with_a_safety_checker(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 2
    config = transformers.CLIPConfig(text_config=sizes, vision_config=sizes, projection_dim=4)
    kit.stable_diffusion(
        diffusers.StableDiffusionInpaintPipeline,
        unet=kit.unet(in_channels=9),
        safety_checker=(checker := StableDiffusionSafetyChecker(config)),
        feature_extractor=transformers.CLIPImageProcessor(),
    ).save_pretrained(tmp_path / "source")
    with pytest.warns(OnnxsmithWarning, match="safety_checker is not exported"):
        exported = export_pretrained(tmp_path / "source", tmp_path / "out")
    assert exported.task == "inpainting" and exported.decoding
    copied = load_file(tmp_path / "out/safety_checker/model.safetensors")
    assert_same(copied["visual_projection.weight"], checker.visual_projection.weight)
    assert (tmp_path / "out/feature_extractor/preprocessor_config.json").is_file()


def test_graphs_that_paint_another_picture_are_refused(source, tmp_path, monkeypatch):
    def one_step_off(method, calls):
        part, others = examples.part_for(method, calls)
        shifted = lambda inputs: part.function(inputs | {"timestep": inputs["timestep"] + 1})
        return part._replace(function=shifted) if method.folder == "unet" else part, others

    monkeypatch.setattr("onnxsmith.hub.diffusers.pipelines.part_for", one_step_off)
    with pytest.raises(VerificationError, match="3 denoising steps"):
        export_pretrained(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_pipeline_that_reads_a_weight_itself(source, tmp_path, monkeypatch):
    def checked(self, image, *rest):
        return image + self.vae.decoder.conv_out.bias[0], None

    monkeypatch.setattr(diffusers.StableDiffusionPipeline, "run_safety_checker", checked)
    with pytest.warns(OnnxsmithWarning, match="vae.decoder.conv_out.bias"):
        export_pretrained(source, tmp_path / "out")


def test_only_one_copy_of_the_weights_is_fetched(source, tmp_path, monkeypatch):
    """The UNet is there in 16 bits only, and in shards."""
    pipeline = diffusers.DiffusionPipeline.from_pretrained(source)
    pipeline.save_pretrained(source, safe_serialization=False, variant="ema")
    pipeline.unet.half().save_pretrained(source / "unet", variant="fp16", max_shard_size="60KB")
    pipeline.vae.half().save_pretrained(source / "vae", variant="fp16")
    (source / "unet/diffusion_pytorch_model.safetensors").unlink()
    (source / "whole.safetensors").write_text("the same weights in one file")
    with as_the_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.repositories["owner/painter"] = source
        assert export_pretrained("owner/painter", tmp_path / "out").decoding
    shards = [f"unet/{x.name}" for x in source.glob("unet/*fp16*.safetensors")]
    wanted = {"text_encoder/model.safetensors", "vae/diffusion_pytorch_model.safetensors", *shards}
    assert {x for x in hub.downloads if x.endswith((".safetensors", ".bin"))} == wanted


@pytest.mark.parametrize("file", ["text_encoder/model", "unet/diffusion_pytorch_model"])
def test_missing_weights_are_refused(source, tmp_path, file):
    weights = load_file(path := source / f"{file}.safetensors")
    save_file({name: x.clone() for name, x in list(weights.items())[1:]}, path, {"format": "pt"})
    with pytest.raises(HubError, match="lacks weights"):
        export_pretrained(source, tmp_path / "out")


def test_a_components_own_code_is_not_run(source, tmp_path):
    index = json.loads((source / "model_index.json").read_text())
    (source / "model_index.json").write_text(json.dumps(index | {"unet": ["own", "UNet"]}))
    (source / "unet/own.py").write_text("raise SystemExit")
    with pytest.raises(HubError, match="was not run"):
        export_pretrained(source, tmp_path / "out")


@pytest.mark.parametrize(
    "options",
    [
        {"target": "web"},
        {"task": "fill-mask"},
        {"stream": True},
        {"outputs": ["sample"]},
        {"precision": "int8", "calibration": ["a boat"]},
    ],
)
def test_options_that_are_not_for_pipelines(source, tmp_path, options):
    with pytest.raises(HubError, match="pipeline"):
        export_pretrained(source, tmp_path / "out", **options)


def test_a_pipeline_without_a_prompt_is_refused(tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(block_out_channels=[8], norm_num_groups=2, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path / "source")
    with pytest.raises(HubError, match="DDPMPipeline does not paint a picture from a prompt"):
        export_pretrained(tmp_path / "source", tmp_path / "out")
