"""Encoder-decoders that differ from T5 and BART in how they are called."""

import numpy as np
import pytest
import torch
import transformers
from hub_kit import BART, CAPTIONERS, CORE, TEXT, TOKENS, padded_batch, saved

from onnxsmith.hub import export_pretrained, generate

STEPS = 12


def assert_greedy_tokens(folder, model, inputs):
    wanted = model.generate(**inputs, do_sample=False, num_beams=1, max_new_tokens=STEPS)
    start = inputs["decoder_input_ids"].shape[1] if "decoder_input_ids" in inputs else 1
    np.testing.assert_array_equal(generate(folder, inputs, STEPS), wanted[:, start:])


@pytest.mark.parametrize("decoder", CAPTIONERS)
def test_a_vision_encoder_decoder(tmp_path, decoder):
    model = saved(tmp_path, "VisionEncoderDecoderModel", **CAPTIONERS[decoder])
    processor = transformers.ViTImageProcessorPil(size={"height": 16, "width": 16})
    processor.save_pretrained(tmp_path)
    exported = export_pretrained(tmp_path, tmp_path / "out")
    assert exported.task == "image-to-text" and exported.decoding
    pictures = list(np.random.default_rng(0).integers(0, 256, (3, 20, 50, 3), np.uint8))
    assert_greedy_tokens(tmp_path / "out", model, processor(pictures, return_tensors="pt"))


def test_a_decoder_whose_batch_is_not_its_first_axis(tmp_path):
    settings = {name: x for name, x in BART.items() if name != "vocab_size"}
    settings |= {"src_vocab_size": 64, "tgt_vocab_size": 200}
    model = saved(tmp_path, "FSMTForConditionalGeneration", **settings)
    model.generation_config.forced_eos_token_id = None
    model.generation_config.save_pretrained(tmp_path)
    export_pretrained(tmp_path, tmp_path / "out")
    assert_greedy_tokens(tmp_path / "out", model, padded_batch(False))


def test_a_decoder_that_takes_several_tokens_only_at_first(tmp_path):
    sides = {"num_{}_layers": 1, "num_{}_attention_heads": 2, "{}_ffn_dim": 24}
    settings = {key.format(x): n for key, n in sides.items() for x in ("encoder", "decoder")}
    settings |= TOKENS | {"hidden_size": 16, "max_position_embeddings": 32}
    model = saved(tmp_path, "ProphetNetForConditionalGeneration", **settings)
    export_pretrained(tmp_path, tmp_path / "out")
    inputs, prompt = padded_batch(False), torch.tensor([[0, 7, 9]] * 3)
    assert_greedy_tokens(tmp_path / "out", model, inputs | {"decoder_input_ids": prompt})


def test_a_decoder_that_keeps_no_cache(tmp_path):
    bert = TEXT | {"model_type": "bert", "num_hidden_layers": 1}
    settings = {"encoder": bert, "decoder": dict(bert), "decoder_start_token_id": 1}
    model = saved(tmp_path, "EncoderDecoderModel", **settings, pad_token_id=0)
    exported = export_pretrained(tmp_path, tmp_path / "out")
    assert any("keeps no cache" in x.message for x in exported.diagnostics)
    model.generation_config.use_cache = False
    assert_greedy_tokens(tmp_path / "out", model, padded_batch(False))


def test_an_encoder_that_returns_more_than_its_states(tmp_path):
    settings = TOKENS | {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_heads": 2, "num_experts": 2}
    settings |= {"num_layers": 1, "num_decoder_layers": 1, "decoder_start_token_id": 0}
    settings |= {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    model = saved(tmp_path, "SwitchTransformersForConditionalGeneration", **settings)
    export_pretrained(tmp_path, tmp_path / "out")
    assert_greedy_tokens(tmp_path / "out", model, padded_batch(False))


def test_a_decoder_that_writes_to_the_encoders_result(tmp_path):
    sizes = CORE | {"num_hidden_layers": 1, "num_key_value_heads": 2, "hidden_size": 32}
    encoder = sizes | {"sliding_windows": [[4, 2]]}
    name = "MoonshineStreamingForConditionalGeneration"
    model = saved(tmp_path, name, **sizes, **TOKENS, encoder_config=encoder)
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    extractor.save_pretrained(tmp_path)
    export_pretrained(tmp_path, tmp_path / "out")
    waves = [np.sin(np.arange(length) / 7) for length in (3200, 9600)]
    inputs = extractor(waves, sampling_rate=16000, padding=True, return_tensors="pt")
    assert_greedy_tokens(tmp_path / "out", model, inputs)


def test_one_that_fills_masks_has_the_same_two_graphs(tmp_path):
    saved(tmp_path, "BartForConditionalGeneration", **BART)
    exported = export_pretrained(tmp_path, tmp_path / "out", task="fill-mask", verify=False)
    assert list(exported.programs) == ["encoder_model.onnx", "decoder_model_merged.onnx"]
