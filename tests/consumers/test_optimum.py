"""The default folder in optimum and in sentence-transformers, against PyTorch."""

import pytest
import torch
import transformers
from consumer_kit import (
    ANSWERER,
    CLASSIFIER,
    GREEDY,
    MINILM,
    NER,
    RERANKER,
    RESNET,
    T5,
    TEXTS,
    TRANSLATIONS,
    WHISPER,
    assert_close,
    pretrained,
    sound,
    tokenized,
)
from hub_kit import CAPTIONERS, TOKENS, padded_batch, saved
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.sentence_transformer import modules

quick = pytest.mark.quick


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        pytest.param(MINILM, "ORTModelForFeatureExtraction", marks=quick),
        (CLASSIFIER, "ORTModelForSequenceClassification"),
        (NER, "ORTModelForTokenClassification"),
        (ANSWERER, "ORTModelForQuestionAnswering"),
    ],
)
def test_text_models(optimum, exported, source, kind):
    got = optimum("forward", kind=kind, folder=exported(source), texts=TEXTS)
    wanted = pretrained(source)(**tokenized(source, TEXTS))
    assert got
    for name, values in got.items():
        assert_close(values, wanted[name])


def test_an_image_classifier(optimum, exported):
    pixels = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    request = {"kind": "ORTModelForImageClassification", "folder": exported(RESNET)}
    got = optimum("forward", **request, tensors={"pixel_values": pixels.tolist()})
    assert_close(got["logits"], pretrained(RESNET)(pixels).logits)


def test_a_decoder_from_a_hub_with_external_data(optimum, exported, hub, decoder):
    folder = exported(decoder, external_data=True)
    hub.repositories[name := f"owner/{folder.name}"] = folder
    got = optimum("generate", kind="ORTModelForCausalLM", folder=name, texts=TEXTS, settings=GREEDY)
    wanted = pretrained(decoder).generate(**tokenized(decoder, TEXTS, side="left"), **GREEDY)
    assert got == wanted.tolist()


def test_a_sliding_window_with_io_binding(optimum, exported, windowed_decoder):
    """It binds each output at the full length, which only this target keeps."""
    request = {"kind": "ORTModelForCausalLM", "texts": TEXTS, "settings": GREEDY}
    folder = exported(windowed_decoder, target="onnxruntime")
    inputs = tokenized(windowed_decoder, TEXTS, side="left")
    wanted = pretrained(windowed_decoder).generate(**inputs, **GREEDY)
    assert optimum("generate", **request, folder=folder, use_io_binding=True) == wanted.tolist()


@quick
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("use_io_binding", [False, True])
def test_t5(optimum, exported, beams, use_io_binding):
    settings = GREEDY | {"num_beams": beams}
    request = {"kind": "ORTModelForSeq2SeqLM", "folder": exported(T5), "settings": settings}
    got = optimum("generate", **request, texts=TRANSLATIONS, use_io_binding=use_io_binding)
    assert got == pretrained(T5).generate(**tokenized(T5, TRANSLATIONS), **settings).tolist()


@quick
def test_heads_of_another_size_than_optimum_guesses(optimum, exported, tmp_path):
    """As in flan-t5-small. The empty caches that optimum starts with have the guessed size."""
    sizes = {"d_model": 16, "d_kv": 8, "num_heads": 3, "d_ff": 24, "num_layers": 2}
    model = saved(
        tmp_path, "T5ForConditionalGeneration", **TOKENS, **sizes, decoder_start_token_id=0
    )
    inputs = padded_batch(False)
    request = {"kind": "ORTModelForSeq2SeqLM", "folder": exported(tmp_path), "settings": GREEDY}
    got = optimum("generate", **request, tensors={name: x.tolist() for name, x in inputs.items()})
    assert got == model.generate(**inputs, **GREEDY).tolist()


@pytest.mark.parametrize("decoder", [pytest.param("trocr", marks=quick), "gpt2"])
def test_a_vision_encoder_decoder(optimum, exported, tmp_path, decoder):
    model = saved(tmp_path, "VisionEncoderDecoderModel", **CAPTIONERS[decoder])
    pixels = torch.randn(3, 3, 16, 16)
    request = {"kind": "ORTModelForVision2Seq", "folder": exported(tmp_path), "settings": GREEDY}
    got = optimum("generate", **request, tensors={"pixel_values": pixels.tolist()})
    assert got == model.generate(pixels, **GREEDY).tolist()


def test_whisper(optimum, exported):
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    features = processor(sound(), sampling_rate=16000, return_tensors="pt").input_features
    settings = GREEDY | {"language": "en"}
    request = {"kind": "ORTModelForSpeechSeq2Seq", "folder": exported(WHISPER)}
    got = optimum(
        "generate", **request, settings=settings, tensors={"input_features": features.tolist()}
    )
    assert got == pretrained(WHISPER).generate(features, **settings).tolist()


@quick
@pytest.mark.parametrize("place", ["disk", "hub"])
def test_an_embedder(optimum, exported, hub, place):
    hub.repositories["owner/embedder"] = exported(MINILM)
    folder = exported(MINILM) if place == "disk" else "owner/embedder"
    request = {"kind": "SentenceTransformer", "method": "encode", "texts": TEXTS}
    got = optimum("sentences", **request, folder=folder)
    assert_close(got, SentenceTransformer(MINILM).encode(TEXTS))


@quick
@pytest.mark.parametrize(("include_prompt", "task"), [(True, None), (False, "feature-extraction")])
def test_an_embedder_keeps_its_modules(optimum, exported, tmp_path, include_prompt, task):
    torch.manual_seed(0)
    pooling = modules.Pooling(384, "max", include_prompt=include_prompt)
    model = SentenceTransformer(
        modules=[modules.Transformer(MINILM), pooling, modules.Dense(384, 8)]
    )
    model.save(str(tmp_path), create_model_card=False)
    request = {"kind": "SentenceTransformer", "method": "encode", "texts": TEXTS}
    folder = exported(tmp_path, task=task)
    got = optimum("sentences", **request, folder=folder, prompt="query: ")
    assert_close(got, model.encode(TEXTS, prompt="query: "))


def test_a_reranker_from_a_hub(optimum, exported, hub):
    hub.repositories["owner/reranker"] = exported(RERANKER)
    pairs = [["Who left Berlin?", text] for text in TEXTS]
    request = {"kind": "CrossEncoder", "method": "predict", "texts": pairs}
    got = optimum("sentences", **request, folder="owner/reranker")
    assert_close(got, CrossEncoder(RERANKER).predict(pairs))


def test_a_sparse_encoder(optimum, exported, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    saved(tmp_path / "bert", "BertForMaskedLM", **sizes, intermediate_size=24)
    transformers.AutoTokenizer.from_pretrained(MINILM).save_pretrained(tmp_path / "bert")
    model = SparseEncoder(str(tmp_path / "bert"))
    model.save(str(tmp_path / "sparse"), create_model_card=False)
    request = {"kind": "SparseEncoder", "method": "encode", "texts": TEXTS}
    got = optimum("sentences", **request, folder=exported(tmp_path / "sparse"))
    assert_close(got, model.encode(TEXTS))
