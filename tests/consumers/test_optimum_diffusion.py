"""A pipeline's folder in optimum, against the pictures that diffusers paints."""

import diffusers
import diffusion_kit as kit
import numpy as np
import pytest
from consumer_kit import assert_close
from PIL import Image

from onnxsmith.hub import export_pretrained

SETTINGS = {"prompt": kit.PROMPTS, "num_inference_steps": 4}


def exported_pipeline(folder, make):
    pipeline = kit.saved_pipeline(folder / "source", make)
    return pipeline, export_pretrained(folder / "source", folder / "out").folder


@pytest.mark.parametrize(
    "make",
    [pytest.param(kit.stable_diffusion, marks=pytest.mark.quick), kit.sdxl, kit.sd3, kit.flux],
)
def test_text_to_image(optimum, tmp_path, make):
    pipeline, folder = exported_pipeline(tmp_path, make)
    settings = SETTINGS | {"height": 24, "width": 40}
    request = {"kind": "ORTDiffusionPipeline", "folder": folder, "settings": settings}
    for use_io_binding in (False, True):  # the default on a GPU
        got = optimum("paint", **request, use_io_binding=use_io_binding)
        assert_close(got, kit.painted(pipeline, **settings))


def test_image_to_image_from_a_hub_with_a_scheduler_of_fractional_steps(optimum, hub, tmp_path):
    pipeline, hub.repositories["owner/painter"] = exported_pipeline(tmp_path, kit.stable_diffusion)
    pipeline = diffusers.AutoPipelineForImage2Image.from_pipe(pipeline)
    spacing = {"timestep_spacing": "linspace"}
    pipeline.scheduler = diffusers.EulerDiscreteScheduler.from_config(
        pipeline.scheduler.config, **spacing
    )
    pipeline.scheduler.save_pretrained(tmp_path / "scheduler")
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (18, 26, 3), np.uint8))
    picture.save(tmp_path / "picture.png")
    settings = {"prompt": "a boat", "num_inference_steps": 6}
    request = {"picture": tmp_path / "picture.png", "euler": tmp_path / "scheduler"}
    request |= {"kind": "ORTPipelineForImage2Image", "folder": "owner/painter"}
    got = optimum("paint", **request, settings=settings, use_io_binding=True)
    assert_close(got, kit.painted(pipeline, **settings, image=picture))
