"""The models that the consumers are given, and PyTorch's answers for them."""

import base64
import json
import subprocess
from contextlib import contextmanager

import numpy as np
import torch
import transformers

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NER = "dslim/bert-base-NER"
ANSWERER = "distilbert/distilbert-base-cased-distilled-squad"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google-t5/t5-small"
WHISPER = "openai/whisper-tiny"
RESNET = "microsoft/resnet-50"
DETR = "facebook/detr-resnet-50"

TEXTS = ["Anna left Berlin on a grey morning and never came back.", "What a lovely film!"]
TRANSLATIONS = [f"translate English to German: {text}" for text in TEXTS]
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"max_new_tokens": 12, "do_sample": False}


def pretrained(source):
    name = transformers.AutoConfig.from_pretrained(source).architectures[0]
    return getattr(transformers, name).from_pretrained(source, dtype=torch.float32)


def tokenized(source, *texts, side="right"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, padding_side=side)
    return tokenizer(*texts, padding=True, return_tensors="pt")


def chat_tokens(source):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")


def chat_reply(source, count):
    inputs = chat_tokens(source)
    tokens = pretrained(source).generate(**inputs, max_new_tokens=count, do_sample=False)
    return as_text(source, tokens[:, inputs["input_ids"].shape[1] :])[0]


def as_text(source, tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return tokenizer.batch_decode(tokens, skip_special_tokens=True)


def sound(seconds=2):
    """A rising tone."""
    time = np.arange(seconds * 16000) / 16000
    return (0.3 * np.sin(2 * np.pi * (200 + 150 * time) * time)).astype(np.float32)


def tensors(encoded):
    """Those that run_transformers_js.mjs has sent."""
    return {
        name: torch.tensor(np.frombuffer(base64.b64decode(x["data"]), x["type"]).reshape(x["dims"]))
        for name, x in encoded.items()
    }


def assert_close(got, wanted, atol=2e-4):
    got, wanted = (torch.as_tensor(x).detach().to_dense().float() for x in (got, wanted))
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=atol)


@contextmanager
def answering(command, environment=None):
    """A function that sends its keywords to a process as a line of JSON, and gives the reply."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as process:

        def ask(**request):
            print(json.dumps(request, default=str), file=process.stdin, flush=True)
            reply = json.loads(process.stdout.readline())
            assert "error" not in reply, reply["error"]
            return reply

        yield ask
