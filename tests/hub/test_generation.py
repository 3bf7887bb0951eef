import re

import numpy as np
import onnx
import pytest
import torch
import transformers
from export_kit import op_types
from hub_kit import BART, LLAMA, TEXT, TOKENS, assert_same, padded_batch, run, save_tokenizer, saved

from onnxsmith.diagnostics import HubError, VerificationError
from onnxsmith.hub import export_pretrained, generate
from onnxsmith.hub.generation.decoding import Decoding
from onnxsmith.hub.parts import Part
from onnxsmith.hub.transformers.decoding.cache_layouts import CacheLayout

WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
DECODERS = {
    "LlamaForCausalLM": LLAMA | {"tie_word_embeddings": True},
    "GPT2LMHeadModel": TOKENS | {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 48},
    "Gemma3ForCausalLM": LLAMA | WINDOWS,
    "BloomForCausalLM": TOKENS | {"hidden_size": 16, "n_layer": 1, "n_head": 2},
    "MixtralForCausalLM": LLAMA | {"num_local_experts": 3, "num_hidden_layers": 1},
}
LINEAR = {f"linear_{x}_head_dim": 4 for x in ("key", "value")}
LINEAR |= {f"linear_num_{x}_heads": 2 for x in ("key", "value")}
RECURRENT = {
    "Lfm2ForCausalLM": LLAMA | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "MambaForCausalLM": TOKENS | {"hidden_size": 8, "state_size": 4, "num_hidden_layers": 1},
    "Qwen3_5ForCausalLM": LLAMA | LINEAR | {"layer_types": ["linear_attention", "full_attention"]},
    "OpenAIGPTLMHeadModel": DECODERS["GPT2LMHeadModel"],  # it has no cache at all
}
T5 = {"vocab_size": 64, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2}
T5 |= {"decoder_start_token_id": 0, "num_decoder_layers": 2}


def greedy(model, inputs, count=32):
    tokens = transformers.GenerationMixin.generate(
        model, **inputs, do_sample=False, max_new_tokens=count, use_cache=False
    )
    return tokens[:, 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1] :]


@pytest.mark.parametrize("name", DECODERS | RECURRENT)
def test_a_decoder_gives_the_greedy_tokens_on_a_padded_batch(tmp_path, name):
    model, inputs = saved(tmp_path / "in", name, **(DECODERS | RECURRENT)[name]), padded_batch(True)
    exported = export_pretrained(tmp_path / "in", tmp_path / "out")
    assert exported.task == "text-generation" and exported.decoding
    np.testing.assert_array_equal(generate(tmp_path / "out", inputs), greedy(model, inputs))
    onnx.checker.check_model(tmp_path / "out/model.onnx", full_check=True)
    assert name in RECURRENT or "If" not in op_types(exported.programs["model.onnx"])


@pytest.mark.parametrize(
    ("name", "settings"),
    [("T5ForConditionalGeneration", T5), ("BartForConditionalGeneration", BART)],
)
def test_an_encoder_decoder_gives_the_greedy_tokens(tmp_path, name, settings):
    model, inputs = saved(tmp_path / "in", name, **settings), padded_batch(False)
    exported = export_pretrained(tmp_path / "in", tmp_path / "out", last_logits=True)
    assert list(exported.programs) == ["encoder_model.onnx", "decoder_model_merged.onnx"]
    np.testing.assert_array_equal(generate(tmp_path / "out", inputs), greedy(model, inputs))
    encoder, decoder = exported.programs.values()
    assert "If" not in op_types(encoder) + op_types(decoder)
    # Each half holds only its own weights.
    in_encoder, in_decoder = (
        " ".join(x.name or "" for x in weights(p)) for p in (encoder, decoder)
    )
    assert "encoder." in in_encoder and "encoder." not in in_decoder
    assert not re.search(r"decoder\.\S*(self_attn|SelfAttention)", in_encoder)


def test_speech(tmp_path):
    settings = BART | {"num_mel_bins": 8, "max_source_positions": 50, "suppress_tokens": [5, 9]}
    settings["begin_suppress_tokens"] = [2]
    model = saved(tmp_path / "in", "WhisperForConditionalGeneration", **settings)
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    extractor.save_pretrained(tmp_path / "in")
    assert export_pretrained(tmp_path / "in", tmp_path / "out").task == "speech-to-text"
    waves = [np.sin(np.arange(length) / 7) for length in (3000, 9000, 500)]
    inputs = extractor(waves, sampling_rate=16000, return_tensors="pt")
    np.testing.assert_array_equal(generate(tmp_path / "out", inputs), greedy(model, inputs))


def test_speech_whose_encoder_shortens_the_mask(tmp_path):
    counts = "num_attention_heads", "num_hidden_layers"
    sides = {f"{side}_{count}": 2 for side in ("encoder", "decoder") for count in counts}
    settings = TOKENS | sides | {"hidden_size": 32, "intermediate_size": 24}
    model = saved(tmp_path / "in", "MoonshineForConditionalGeneration", **settings)
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    extractor.save_pretrained(tmp_path / "in")
    assert export_pretrained(tmp_path / "in", tmp_path / "out").decoding
    waves = [np.sin(np.arange(length) / 7) for length in (3000, 9000)]
    inputs = extractor(waves, sampling_rate=16000, padding=True, return_tensors="pt")
    np.testing.assert_array_equal(generate(tmp_path / "out", inputs), greedy(model, inputs))


def weights(program):
    return program.model.graph.initializers


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model = saved(folder, "LlamaForCausalLM", **DECODERS["LlamaForCausalLM"])
    return model, save_tokenizer(folder), export_pretrained(folder, folder / "o", last_logits=True)


def test_the_graph_is_customary(llama):
    model, _, exported = llama
    (program,) = exported.programs.values()
    graph, parts = program.model.graph, [f"{n}.{x}" for n in (0, 1) for x in ("key", "value")]
    past = [f"past_key_values.{part}" for part in parts]
    assert [x.name for x in graph.inputs] == ["input_ids", "attention_mask", "position_ids", *past]
    assert [x.name for x in graph.outputs] == ["logits", *(f"present.{part}" for part in parts)]
    assert sum(x.const_value.size == 64 * 16 for x in weights(program)) == 1
    ids = padded_batch(True)["input_ids"]
    feeds = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    feeds |= {"position_ids": torch.arange(7).repeat(3, 1)}
    feeds |= dict.fromkeys(past, torch.zeros(3, 1, 0, 8))
    assert_same(run(exported.folder / "model.onnx", feeds)["logits"], model(ids).logits[:, -1:])


def test_text_in_and_out(llama):
    model, tokenizer, exported = llama
    texts = ["the old boat", "yes"]
    wanted = [
        tokenizer.decode(greedy(model, tokenizer(x, return_tensors="pt"), 5)[0], True)
        for x in texts
    ]
    assert generate(exported.folder, texts, 5) == wanted
    assert generate(exported.folder, texts[0], 5) == wanted[0]


def test_padding_on_the_right_is_refused(llama):
    with pytest.raises(HubError, match="on the left"):
        generate(llama[2].folder, padded_batch(False))


def test_a_cache_that_is_mishandled_is_caught(tmp_path, monkeypatch):
    saved(tmp_path / "in", "LlamaForCausalLM", **TEXT)
    plain = CacheLayout.cache_of
    monkeypatch.setattr(
        CacheLayout,
        "cache_of",
        lambda layout, past: plain(layout, {name: 2 * x for name, x in past.items()}),
    )
    with pytest.raises(VerificationError, match="logits of step 2"):
        export_pretrained(tmp_path / "in", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_decoding_is_checked_after_an_inconclusive_export(tmp_path, monkeypatch):
    saved(tmp_path / "in", "LlamaForCausalLM", **TEXT)
    plain = Part.export

    def inconclusive(*arguments):
        program = plain(*arguments)
        program.verification.gaps.append("a branch was never taken")
        return program

    monkeypatch.setattr(Part, "export", inconclusive)
    assert export_pretrained(tmp_path / "in", tmp_path / "out").decoding


def test_decoding_is_held_to_the_given_tolerance(tmp_path, monkeypatch):
    saved(tmp_path / "in", "LlamaForCausalLM", **TEXT)
    plain = Decoding.step
    monkeypatch.setattr(Decoding, "step", lambda *arguments: plain(*arguments) + 0.01)
    assert export_pretrained(tmp_path / "in", tmp_path / "out", atol=0.02).decoding
    with pytest.raises(VerificationError, match="logits of step 1"):
        export_pretrained(tmp_path / "in", tmp_path / "strict", atol=0.005)


def test_a_model_from_the_hub(tmp_path):
    export_pretrained("google-t5/t5-small", tmp_path, verify=False)
    prompt = "translate English to German: The house is wonderful."
    assert generate(tmp_path, prompt) == "Das Haus ist wunderbar."
