"""Targets and precisions for Hugging Face models, against eager PyTorch."""

import json

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner
from webgpu_kit import webgpu_session

import onnxsmith
from onnxsmith import hub
from onnxsmith.cli import app
from onnxsmith.diagnostics import VerificationError
from onnxsmith.hub.generation.decoding import Decoding
from onnxsmith.optimizer.runtime_fusions import fused_operators

SIZES = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 300}
DECODER = {"num_key_value_heads": 2, "intermediate_size": 64, "head_dim": 16}
KINDS = {
    "llama": DECODER | {"tie_word_embeddings": True},
    "mistral": DECODER | {"sliding_window": 3},
    "qwen3": DECODER,
    "gpt2": {"bos_token_id": 1, "eos_token_id": 2, "n_positions": 64},
}


def saved(kind, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **KINDS[kind], initializer_range=0.1)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder / "source")
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_fused_decoders_generate_the_same_on_a_padded_batch(kind, tmp_path):
    model, out = saved(kind, tmp_path), tmp_path / "out"
    exported = hub.export_pretrained(tmp_path / "source", out, target="onnxruntime", verify=False)
    assert fused_operators(exported.programs["model.onnx"].model)["GroupQueryAttention"] == 1
    inputs = {"input_ids": torch.randint(3, 300, (3, 6)), "attention_mask": torch.ones(3, 6).long()}
    inputs["attention_mask"][0, :4] = 0
    expected = model.generate(**inputs, max_new_tokens=8, do_sample=False, pad_token_id=2)
    np.testing.assert_array_equal(hub.generate(out, inputs, 8), expected[:, 6:])
    settings = json.loads((out / "genai_config.json").read_text())
    assert settings["search"]["past_present_share_buffer"]
    assert settings["model"]["decoder"]["head_size"] == 16


def test_a_file_for_the_default_target_fuses_later(tmp_path):
    saved("llama", tmp_path)
    hub.export_pretrained(tmp_path / "source", tmp_path / "out", verify=False)
    original = onnxsmith.load(tmp_path / "out" / "model.onnx")
    fused = onnxsmith.optimize(onnxsmith.ir.clone(original), target="onnxruntime")
    assert fused_operators(fused)["GroupQueryAttention"] == 1
    empty = np.zeros((1, 2, 0, 16), np.float32)
    feeds = {"past_key_values.0.key": empty, "past_key_values.0.value": empty}
    feeds |= {
        name: np.array([[0, 0, 1]]) for name in ("input_ids", "attention_mask", "position_ids")
    }
    assert onnxsmith.compare(original, fused, feeds)


def test_last_logits_skip_padding_on_the_right_as_genai_has_it(tmp_path):
    model, out = saved("llama", tmp_path), tmp_path / "out"
    hub.export_pretrained(tmp_path / "source", out, last_logits=True, verify=False)
    ids, mask = np.array([[5, 6, 7], [8, 9, 2]]), np.array([[1, 1, 1], [1, 1, 0]])
    expected = model(torch.tensor(ids)).logits.detach()[[0, 1], [2, 1]]
    np.testing.assert_allclose(
        Decoding(out, {"input_ids": ids}).step(ids, mask), expected, atol=1e-5
    )


def test_drift_is_reported_and_limited(tmp_path):
    saved("llama", tmp_path)
    command = ["export", str(tmp_path / "source"), str(out := tmp_path / "out"), "--precision=int4"]
    result = CliRunner().invoke(app, [*command, "--target=onnxruntime", "--last-logits"])
    for text in ("1 GroupQueryAttention", "decoding match", "KL divergence", "top-1 agreement"):
        assert text in result.stdout
    files = {file: file.read_bytes() for file in out.iterdir()}
    with pytest.raises(VerificationError, match="drift-too-large"):
        hub.export_pretrained(tmp_path / "source", out, precision="int8", max_drift=1e-9)
    assert {file: file.read_bytes() for file in out.iterdir()} == files


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_steps_on_webgpu_are_right_or_fail(kind, tmp_path):
    model, out = saved(kind, tmp_path), tmp_path / "out"
    hub.export_pretrained(tmp_path / "source", out, target="onnxruntime", verify=False)
    session = webgpu_session(out / "model.onnx")
    ids, mask = torch.randint(3, 300, (3, 9)), torch.ones(3, 9).long()
    mask[0, :4] = 0
    places = (mask.cumsum(1) - 1).clamp(min=0)
    expected = model(ids, attention_mask=mask, position_ids=places).logits.detach()

    def step(start, end, key, value):
        feeds = {"input_ids": ids[:, start:end], "position_ids": places[:, start:end]}
        feeds |= {"attention_mask": mask[:, :end]}
        feeds |= {"past_key_values.0.key": key, "past_key_values.0.value": value}
        logits, *cache = session.run(None, {name: np.array(x) for name, x in feeds.items()})
        np.testing.assert_allclose(logits[:, -1], expected[:, end - 1], atol=1e-4)
        return cache

    cache = [np.zeros((3, 2, 0, 16), np.float32)] * 2
    for start, end in [(0, 5), (5, 6), (6, 7)]:
        cache = step(start, end, *cache)
    with pytest.raises(Exception, match="batch_size must be 1"):
        step(7, 9, *cache)
