"""Vision-language and audio-language models, against transformers' own `generate`."""

import functools
import shutil

import numpy as np
import pytest
import safetensors.torch
import soundfile
import torch
import transformers
from PIL import Image
from transformers.models.auto.modeling_auto import MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES

from onnxsmith.diagnostics import HubError, VerificationError
from onnxsmith.hub import export_pretrained, generate
from onnxsmith.hub.transformers.multimodal.language_calls import LanguageCall
from scripts.sweep.tiny_multimodal import requests, save_tiny, tiny_config

pytestmark = pytest.mark.filterwarnings("ignore::onnxsmith.diagnostics.OnnxsmithWarning")
GREEDY = {"max_new_tokens": 5, "min_new_tokens": 5}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @functools.cache
    def save(name):
        torch.manual_seed(0)
        folder = tmp_path_factory.mktemp(name)
        save_tiny(tiny_config(name, MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES[name]), folder)
        return folder

    return save


@pytest.fixture(scope="module")
def exported(source, tmp_path_factory):
    return functools.cache(
        lambda name: export_pretrained(source(name), tmp_path_factory.mktemp("out"))
    )


def processor_of(folder):
    return transformers.AutoProcessor.from_pretrained(folder)


def new_tokens(folder, inputs):
    model = transformers.AutoModelForMultimodalLM.from_pretrained(folder)
    return model.generate(**inputs, **GREEDY, do_sample=False)[:, -5:].numpy()


def answers(folder, texts, **media):
    ((kind, rows),) = media.items()
    chats = [
        [{"role": "user", "content": [*({"type": kind, kind: x} for x in row), text]}]
        for row, text in zip(rows, ({"type": "text", "text": x} for x in texts))
    ]
    options = {"text_kwargs": {"padding": True, "padding_side": "left"}}
    processor = processor_of(folder)
    inputs = processor.apply_chat_template(
        chats, tokenize=True, return_dict=True, return_tensors="pt", processor_kwargs=options
    )
    return processor.batch_decode(new_tokens(folder, inputs), skip_special_tokens=True)


def picture(height, width):
    return np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)


def inputs_of(export, file):
    names = [value.name for value in export.programs[file].model.graph.inputs]
    return {name for name in names if not name.startswith("past")}


@pytest.mark.parametrize(
    ("name", "further_inputs"),
    [
        ("llava", set()),
        ("gemma3", {"token_type_ids"}),
        ("qwen3_vl", {"visual_pos_masks", "deepstack_visual_embeds.0"}),
    ],
)
def test_any_number_and_size_of_pictures(source, exported, name, further_inputs):
    export = exported(name)
    usual = {"inputs_embeds", "attention_mask", "position_ids"}
    assert inputs_of(export, "decoder_model_merged.onnx") == usual | further_inputs
    assert export.task == "image-to-text" and export.decoding
    sizes = [[(33, 250)], [(90, 90), (200, 70), (64, 128)], [(310, 120)]]
    processor = processor_of(source(name))
    for inputs in (
        requests(processor, sizes, []),
        processor(text="No picture.", return_tensors="pt"),
    ):
        assert np.array_equal(
            generate(export.folder, inputs, **GREEDY), new_tokens(source(name), inputs)
        )


def test_a_prefix_that_sees_itself_whole_only_in_the_first_call(source, exported):
    inputs = requests(processor_of(source("paligemma")), [[(40, 50)], [(90, 30)]], [])
    del inputs["labels"]
    tokens = generate(exported("paligemma").folder, inputs, **GREEDY)
    assert np.array_equal(tokens, new_tokens(source("paligemma"), inputs))


def test_texts_with_pictures_in_each_form(source, exported, tmp_path):
    first, second, third = (Image.fromarray(picture(*x)) for x in [(50, 70), (90, 40), (64, 64)])
    first.save(tmp_path / "first.png")
    texts, folder = ["Which is older?", "Why?"], exported("llava").folder
    wanted = answers(source("llava"), texts, image=[[first, second], [third]])
    images = [[tmp_path / "first.png", second], np.array(third)]
    assert generate(folder, texts, images=images, **GREEDY) == wanted
    assert generate(folder, "Why?", images=third, **GREEDY) == wanted[1]
    assert generate(folder, "<s><image>\nWhy?", images=[third], **GREEDY) == wanted[1]


def test_texts_with_sounds(source, exported, tmp_path):
    waves = [np.random.default_rng(n).standard_normal(n, np.float32) / 9 for n in (9000, 30000)]
    soundfile.write(tmp_path / "first.wav", waves[0], 16000, "FLOAT")
    export, texts = exported("glmasr"), ["Who?", "What is said?"]
    assert export.task == "audio-text-to-text"
    got = generate(export.folder, texts, audio=[tmp_path / "first.wav", waves[1]], **GREEDY)
    assert got == answers(source("glmasr"), texts, audio=[[wave] for wave in waves])


def test_what_generate_would_have_to_ignore_is_refused(source, exported, tmp_path):
    folder = exported("llava").folder
    inputs = dict(requests(processor_of(folder), [[(40, 40)]], []))
    calls = {
        "takes no sounds": lambda: generate(folder, "Hi", audio=np.zeros(900, np.float32)),
        "an entry for each": lambda: generate(folder, ["a", "b"], images=[picture(9, 9)]),
        "cannot read": lambda: generate(folder, "Hi", images=tmp_path / "none.png"),
        "refuses the prompt": lambda: generate(folder, "<image><image>", images=picture(9, 9)),
        "not take pixel_values_videos": lambda: generate(
            folder, inputs | {"pixel_values_videos": [0]}
        ),
        "64 image tokens for 128": lambda: generate(
            folder, inputs | {"pixel_values": inputs["pixel_values"].repeat(2, 1, 1, 1)}
        ),
    }
    for message, call in calls.items():
        with pytest.raises(HubError, match=message):
            call()


def test_the_text_part_alone(source, tmp_path):
    export = export_pretrained(source("llava"), tmp_path, task="text-generation")
    assert list(export.programs) == ["model.onnx"]
    inputs = processor_of(tmp_path)(text="No picture.", return_tensors="pt")
    assert np.array_equal(generate(tmp_path, inputs, **GREEDY), new_tokens(source("llava"), inputs))
    with pytest.raises(HubError, match="does not take pixel_values"):
        generate(tmp_path, requests(processor_of(tmp_path), [[(40, 40)]], []))


@pytest.mark.parametrize("lost", ["embed_tokens", "multi_modal_projector"])
def test_weights_that_the_checkpoint_lacks_are_refused(source, tmp_path, lost):
    shutil.copytree(source("llava"), tmp_path / "in")
    weights = safetensors.torch.load_file(tmp_path / "in/model.safetensors")
    kept = {name: x.clone() for name, x in weights.items() if lost not in name}
    safetensors.torch.save_file(kept, tmp_path / "in/model.safetensors", {"format": "pt"})
    with pytest.raises(HubError, match=f"lacks weights.*{lost}"):
        export_pretrained(tmp_path / "in", tmp_path / "out")


def test_cross_attention_is_refused(source, tmp_path):
    with pytest.raises(HubError, match="task text-generation"):
        export_pretrained(source("mllama"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_wrong_split_fails_verification(source, tmp_path, monkeypatch):
    monkeypatch.setattr(LanguageCall, "differences", lambda *_: [])  # so the mask stays causal
    with pytest.raises(VerificationError, match="decoding after image"):
        export_pretrained(source("gemma3"), tmp_path)


def test_a_precision(source, tmp_path):
    export = export_pretrained(source("llava"), tmp_path, target="web", precision="int8")
    names = "vision_encoder", "embed_tokens", "decoder_model_merged"
    assert list(export.programs) == [f"onnx/{name}_quantized.onnx" for name in names]
    assert 0 < export.drift.kl < 0.01
    assert isinstance(generate(tmp_path, "Why?", images=picture(30, 40), **GREEDY), str)
