"""SmolVLM in `generate` and in transformers.js under Node, against PyTorch."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from consumer_kit import answering, as_text, pretrained, tensors
from PIL import Image, ImageDraw

from onnxsmith.hub import generate

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe this picture in detail."
CHAT = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
GREEDY = {"max_new_tokens": 32, "do_sample": False}


@pytest.fixture(params=[pytest.param("tiny", marks=pytest.mark.quick), "smolvlm"])
def source(request, tmp_path):
    """The tiny one has SmolVLM's processor with small tiles, and narrow layers."""
    if request.param == "smolvlm":
        return SMOLVLM
    config = transformers.AutoConfig.from_pretrained(SMOLVLM)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "initializer_range": 0.2}
    config.text_config.update(sizes | {"num_key_value_heads": 1, "head_dim": 16})
    config.vision_config.update(sizes | {"image_size": 128})
    torch.manual_seed(0)
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(tmp_path / "tiny")
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, image_seq_len=4)
    processor.image_processor.size = {"longest_edge": 256}
    processor.image_processor.max_image_size = {"longest_edge": 128}
    processor.save_pretrained(tmp_path / "tiny")
    return tmp_path / "tiny"


@pytest.fixture
def picture(tmp_path):
    """A sun over a field. It is wide, and so has few tiles."""
    drawn = Image.new("RGB", (800, 200), "skyblue")
    ImageDraw.Draw(drawn).rectangle((0, 140, 800, 200), "green")
    ImageDraw.Draw(drawn).ellipse((560, 20, 660, 120), "yellow")
    drawn.save(tmp_path / "field.png")
    return tmp_path / "field.png"


def test_a_picture_is_described(source, picture, exported):
    folder, model = exported(source, target="web"), pretrained(source)

    def new_tokens(inputs):
        return model.generate(**inputs, **GREEDY)[:, inputs["input_ids"].shape[1] :]

    processor = transformers.AutoProcessor.from_pretrained(source)
    prompt = processor.apply_chat_template(CHAT, add_generation_prompt=True)
    inputs = processor(text=prompt, images=[Image.open(picture)], return_tensors="pt")
    wanted = new_tokens(inputs)
    assert np.array_equal(generate(folder, inputs), wanted)
    assert generate(folder, QUESTION, images=picture) == as_text(source, wanted)[0]

    with answering(["node", Path(__file__).parent / "run_transformers_js_pictures.mjs"]) as ask:
        reply = ask(folder=folder, chat=CHAT, picture=picture, options=GREEDY)
    # It resizes pictures in its own way, so PyTorch is given its pixels.
    feeds = tensors(reply["feeds"])
    assert feeds["input_ids"].equal(inputs["input_ids"])
    assert reply["result"] == new_tokens(feeds)[0].tolist()
