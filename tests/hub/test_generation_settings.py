"""Settings of greedy generation, against transformers' own `generate`."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from hub_kit import BART, LLAMA, padded_batch, save_tokenizer, saved

from onnxsmith.diagnostics import HubError
from onnxsmith.hub import export_pretrained, generate

COUNT = 10
MODELS = {"LlamaForCausalLM": LLAMA, "BartForConditionalGeneration": BART}
# Each takes the tokens that come without it, so that it has something to change.
SETTINGS = {
    "bad_words_ids": lambda x: {"bad_words_ids": [[x[0][0]], x[1][1:3], [2]]},
    "sequence_bias": lambda x: {"sequence_bias": [[[x[0][0], 9], 30.0], [[x[1][0]], -5.0]]},
    "repetition_penalty": lambda x: {"repetition_penalty": 0.2},
    "encoder_repetition_penalty": lambda x: {"encoder_repetition_penalty": 9.0},
    "no_repeat_ngram_size": lambda x: {"no_repeat_ngram_size": 1},
    "encoder_ngrams": lambda x: {"encoder_no_repeat_ngram_size": 1, "sequence_bias": [[[0], 9.0]]},
    "min_length": lambda x: {"min_length": 9, "eos_token_id": [x[0][0], x[1][1]]},
    "min_new_tokens": lambda x: {"min_new_tokens": 2, "min_length": 30, "eos_token_id": x[0][0]},
    "forced": lambda x: {"forced_bos_token_id": 7, "forced_eos_token_id": 8},
    "decay": lambda x: {"exponential_decay_length_penalty": (2, 3.0)},
    "suppress_tokens": lambda x: {"suppress_tokens": x[0][:3]},
    "begin": lambda x: {"begin_suppress_tokens": list(range(40)), "forced_bos_token_id": 7},
    "watermark": lambda x: {"watermarking_config": transformers.WatermarkingConfig(bias=9.0)},
}


@pytest.fixture(scope="module", params=MODELS)
def exported(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model = saved(folder, request.param, **MODELS[request.param])
    save_tokenizer(folder)
    export_pretrained(folder, folder / "out", verify=False)
    return model, folder / "out", padded_batch(not model.config.is_encoder_decoder)


def reference(model, inputs, **settings):
    tokens = model.generate(**inputs, max_new_tokens=COUNT, **settings)
    return tokens[:, 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1] :]


def copy_with(folder, tmp_path, **settings):
    copy = shutil.copytree(folder, tmp_path / "copy")
    config = transformers.GenerationConfig.from_pretrained(copy).to_diff_dict()
    text = json.dumps(config | settings, default=lambda x: x.to_dict())
    (copy / "generation_config.json").write_text(text)
    return copy


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_in_the_call_or_the_folder(exported, tmp_path, name):
    model, folder, inputs = exported
    plain = reference(model, inputs).tolist()
    settings = SETTINGS[name](plain)
    wanted = reference(model, inputs, **settings).tolist()
    assert wanted != plain
    assert generate(folder, inputs, COUNT, **settings).tolist() == wanted
    assert generate(copy_with(folder, tmp_path, **settings), inputs, COUNT).tolist() == wanted


def test_stop_strings(exported, tmp_path):
    model, folder, inputs = exported
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens("abcdef")  # transformers spells each token after this one
    tokenizer.save_pretrained(folder := copy_with(folder, tmp_path))
    stop = [tokenizer.decode(reference(model, inputs)[0, 1])]
    wanted = reference(model, inputs, stop_strings=stop, tokenizer=tokenizer)
    np.testing.assert_array_equal(generate(folder, inputs, COUNT, stop_strings=stop), wanted)


def test_prompts_are_completed_as_in_transformers(exported):
    model, folder, inputs = exported
    if model.config.is_encoder_decoder:  # the start token is missing
        inputs = inputs | {"decoder_input_ids": torch.tensor([[5, 6]] * 3)}
        wanted = reference(model, inputs)[:, 2:]
    else:  # the mask is
        inputs = {"input_ids": inputs["input_ids"]}
        wanted = reference(model, inputs)
    np.testing.assert_array_equal(generate(folder, inputs, COUNT), wanted)


def test_what_is_not_followed_is_refused_by_name(exported, tmp_path):
    model, folder, inputs = exported
    for name, value in {"do_sample": True, "num_beams": 2, "language": "fr", "typo": 1}.items():
        with pytest.raises(HubError, match=name):
            generate(folder, inputs, **{name: value})
    with pytest.raises(HubError, match="setting is wrong"):
        generate(folder, inputs, bad_words_ids=[[999]])
    folder = copy_with(folder, tmp_path, guidance_scale=2.0, do_sample=True, num_beams=4)
    with pytest.raises(HubError, match="guidance_scale"):
        generate(folder, inputs)
    got = generate(folder, inputs, COUNT, guidance_scale=None, do_sample=False)
    np.testing.assert_array_equal(got, reference(model, inputs))


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    sizes = {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": [2]}
    saved(folder, "WhisperForConditionalGeneration", **BART, **sizes)
    transformers.GenerationConfig(
        decoder_start_token_id=1,
        eos_token_id=2,
        pad_token_id=2,
        suppress_tokens=[2],
        begin_suppress_tokens=list(range(30)),
        is_multilingual=True,
        lang_to_id={"<|en|>": 57, "<|fr|>": 58, "<|de|>": 59},
        task_to_id={"translate": 60, "transcribe": 61},
        no_timestamps_token_id=63,
    ).save_pretrained(folder)
    export_pretrained(folder, folder / "out", verify=False)
    return folder, {"input_features": torch.randn(3, 8, 20) * 3}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"language": "French"},
        {"task": "translate"},
        {"language": ["de", "<|en|>", "fr"], "task": "translate"},
        {"forced_decoder_ids": [[1, None], [2, 61]]},
        {"forced_decoder_ids": [[1, 58], [2, 60], [3, 63]]},
        {"forced_decoder_ids": [[1, 58], [2, 60]], "language": "de", "repetition_penalty": 2.0},
    ],
    ids=str,
)
def test_whisper(whisper, tmp_path, settings):
    folder, inputs = whisper
    copy = copy_with(folder, tmp_path, **settings)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(copy)
    wanted = model.generate(**inputs, max_new_tokens=COUNT)
    np.testing.assert_array_equal(generate(folder / "out", inputs, COUNT, **settings), wanted)
    shutil.copy(copy / "generation_config.json", copy / "out")
    np.testing.assert_array_equal(generate(copy / "out", inputs, COUNT), wanted)


@pytest.mark.parametrize(
    "settings", [{"language": "es"}, {"task": "sing"}, {"return_timestamps": True}], ids=str
)
def test_whisper_refuses(whisper, settings):
    folder, inputs = whisper
    with pytest.raises(HubError, match=next(iter(settings))):
        generate(folder / "out", inputs, **settings)
