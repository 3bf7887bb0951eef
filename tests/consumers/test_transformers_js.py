"""Folders of the target web in transformers.js under Node, against PyTorch."""

import numpy as np
import onnxruntime
import pytest
import torch
from consumer_kit import (
    ANSWERER,
    CHAT,
    CLASSIFIER,
    DETR,
    GREEDY,
    MINILM,
    NER,
    RESNET,
    T5,
    TEXTS,
    TRANSLATIONS,
    WHISPER,
    as_text,
    assert_close,
    chat_reply,
    chat_tokens,
    pretrained,
    sound,
    tensors,
    tokenized,
)
from PIL import Image

quick = pytest.mark.quick
PRECISIONS = "fp32,fp16,int8,int4"
# The names that transformers.js gives them, and how far each may move a unit vector or a softmax.
DTYPES = {"fp32": 1e-4, "fp16": 0.02, "q8": 0.05, "q4": 0.35}


@pytest.fixture
def run(transformers_js, exported):
    def run(task, source, *args, precision=None, sounds=None, **loading):
        folder = exported(source, target="web", precision=precision)
        return transformers_js(task=task, folder=folder, args=args, loading=loading, sounds=sounds)

    return run


def assert_graph_matches(reply, source, atol=2e-4):
    outputs, wanted = tensors(reply["outputs"]), pretrained(source)(**tensors(reply["feeds"]))
    assert reply["result"] and outputs
    for name, values in outputs.items():
        assert_close(values, wanted[name], atol)


@quick
@pytest.mark.parametrize("dtype", DTYPES)
def test_an_embedder(run, dtype):
    from sentence_transformers import SentenceTransformer

    options = {"pooling": "mean", "normalize": True}
    reply = run("feature-extraction", MINILM, TEXTS, options, precision=PRECISIONS, dtype=dtype)
    errors = np.array(reply["result"]) - SentenceTransformer(MINILM).encode(TEXTS)
    assert np.linalg.norm(errors, axis=1).max() < DTYPES[dtype]


@pytest.mark.parametrize(
    ("task", "source", "args"),
    [
        ("text-classification", CLASSIFIER, [TEXTS]),
        ("token-classification", NER, [TEXTS]),
        ("question-answering", ANSWERER, ["Who left Berlin?", TEXTS[0]]),
    ],
)
def test_text_models(run, task, source, args):
    reply = run(task, source, *args)
    assert tensors(reply["feeds"])["input_ids"].equal(tokenized(source, *args)["input_ids"])
    assert_graph_matches(reply, source)


def test_a_decoder(run, decoder):
    reply = run("text-generation", decoder, CHAT, GREEDY, precision=PRECISIONS)
    assert tensors(reply["feeds"])["input_ids"].equal(chat_tokens(decoder)["input_ids"])
    text = reply["result"][0]["generated_text"][-1]["content"]
    assert text == chat_reply(decoder, GREEDY["max_new_tokens"])


@pytest.mark.parametrize("device", ["cpu", "webgpu"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_precision_of_a_decoder_on_a_padded_batch(run, exported, tiny_decoder, dtype, device):
    settings = GREEDY | {"max_new_tokens": 3}
    loading = {"precision": PRECISIONS, "dtype": dtype, "device": device}
    reply = run("text-generation", tiny_decoder, TEXTS, settings, **loading)
    feeds = {name: x for name, x in tensors(reply["feeds"]).items() if "past" not in name}
    wanted = pretrained(tiny_decoder)(**feeds).logits[:, -1].detach()
    got = tensors(reply["outputs"])["logits"][:, -1]
    limit = DTYPES[dtype]
    if dtype == "q4":  # random weights lose too much at 4 bits for PyTorch to tell anything
        folder = exported(tiny_decoder, target="web", precision=PRECISIONS)
        session = onnxruntime.InferenceSession(folder / "onnx/model_q4.onnx")
        given = {name: x.numpy() for name, x in tensors(reply["feeds"]).items()}
        wanted, limit = torch.from_numpy(session.run(["logits"], given)[0][:, -1]), 0.05
    assert (got - wanted).norm() / wanted.norm() < limit


@quick
def test_t5(run):
    reply = run("text2text-generation", T5, TRANSLATIONS, GREEDY)
    wanted = as_text(T5, pretrained(T5).generate(**tokenized(T5, TRANSLATIONS), **GREEDY))
    assert [each["generated_text"] for each in reply["result"]] == wanted


def test_whisper(run):
    settings = GREEDY | {"language": "en", "task": "transcribe"}
    reply = run("automatic-speech-recognition", WHISPER, settings, sounds=sound().tolist())
    tokens = pretrained(WHISPER).generate(**tensors(reply["feeds"]), **settings)
    assert reply["result"]["text"] == as_text(WHISPER, tokens)[0] != ""


@pytest.mark.parametrize(
    ("task", "source", "options"),
    [
        ("image-classification", RESNET, {}),
        pytest.param("object-detection", DETR, {"threshold": 0}, marks=pytest.mark.timm),
    ],
)
def test_image_models(run, tmp_path, task, source, options):
    pixels = torch.randint(256, (6, 8, 3), generator=torch.Generator().manual_seed(0))
    Image.fromarray(pixels.byte().numpy()).resize((320, 240)).save(tmp_path / "picture.png")
    assert_graph_matches(run(task, source, tmp_path / "picture.png", options), source, atol=2e-3)
