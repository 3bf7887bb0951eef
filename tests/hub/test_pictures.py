"""The example pictures of a model that has no processor."""

import pytest
import torch
import transformers
from hub_kit import CORE

from onnxsmith.hub.transformers.checkpoints.loading import Checkpoint
from onnxsmith.hub.transformers.inputs.examples import example_for

VIT = CORE | {"image_size": 16, "patch_size": 8}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("RTDetrForObjectDetection", {}),  # it picks 300 queries from its features
        ("RfDetrForObjectDetection", {}),  # its windows hold whole patches of 14 pixels
        ("TimesformerModel", VIT | {"num_frames": 3}),
        ("VideomtForUniversalSegmentation", VIT | {"num_blocks": 1}),
    ],
)
def test_the_model_takes_its_example(tmp_path, name, settings):
    kind = getattr(transformers, name)
    with torch.device("meta"):
        model = kind(kind.config_class(**settings)).eval()
    example = example_for(Checkpoint(tmp_path, model, "", set(), False, False))
    with torch.device("meta"):
        assert len(model(**{key: x.to("meta") for key, x in example.inputs.items()})[0]) in (2, 8)
