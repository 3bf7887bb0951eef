"""Folders of the target onnxruntime in ONNX Runtime GenAI, against PyTorch."""

import json
import shutil

import onnxruntime_genai as genai
import pytest
import torch
from consumer_kit import chat_tokens, pretrained

genai.disable_telemetry_events()


def generated(folder, prompt, count, **search):
    model = genai.Model(str(folder))
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=len(prompt) + count, **search)
    generator = genai.Generator(model, settings)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0).tolist()


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_greedy_tokens(exported, decoder, precision):
    inputs = chat_tokens(decoder)
    wanted = pretrained(decoder).generate(**inputs, max_new_tokens=6, do_sample=False)
    folder = exported(decoder, target="onnxruntime", precision=precision)
    assert generated(folder, inputs["input_ids"][0].tolist(), 6) == wanted[0].tolist()


def test_a_prompt_long_enough_for_the_kernel_check(exported, tiny_decoder):
    prompt = [*range(5, 25)] * 2
    wanted = pretrained(tiny_decoder).generate(
        torch.tensor([prompt]), max_new_tokens=3, do_sample=False
    )
    folder = exported(tiny_decoder, target="onnxruntime", verify=False)
    assert generated(folder, prompt, 3) == wanted[0].tolist()


@pytest.mark.quick
@pytest.mark.parametrize("sampling", [{}, {"top_k": 0}, {"top_k": 0, "top_p": 0.9}])
def test_sampling_is_not_greedy(exported, tiny_decoder, tmp_path, sampling):
    source = shutil.copytree(tiny_decoder, tmp_path / "source")
    file = source / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"do_sample": True} | sampling))
    folder = exported(source, target="onnxruntime", verify=False)
    draws = {tuple(generated(folder, [5, 6], 3, random_seed=seed)) for seed in range(3)}
    assert len(draws) > 1
