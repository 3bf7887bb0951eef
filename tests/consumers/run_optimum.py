"""Answers each line of JSON with another. It runs in the environment of optimum-onnx."""

import json
import sys
import traceback
from contextlib import redirect_stdout

import diffusers
import optimum.onnxruntime
import sentence_transformers
import torch
import transformers
from PIL import Image


def _load(kind, folder, **options):
    return getattr(optimum.onnxruntime, kind).from_pretrained(folder, **options)


def _inputs(folder, texts, tensors, side="right"):
    if texts is None:
        return {name: torch.tensor(values) for name, values in tensors.items()}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side=side)
    return tokenizer(texts, padding=True, return_tensors="pt")


def forward(kind, folder, texts=None, tensors=None):
    outputs = _load(kind, folder)(**_inputs(folder, texts, tensors))
    return {name: tensor.tolist() for name, tensor in outputs.items()}


def generate(kind, folder, settings, texts=None, tensors=None, use_io_binding=None):
    side = "left" if kind == "ORTModelForCausalLM" else "right"
    model = _load(kind, folder, use_io_binding=use_io_binding)
    return model.generate(**_inputs(folder, texts, tensors, side), **settings).tolist()


def sentences(kind, folder, method, texts, **options):
    model = getattr(sentence_transformers, kind)(folder, backend="onnx")
    result = torch.as_tensor(getattr(model, method)(texts, **options))
    return result.to_dense().tolist()


def paint(kind, folder, settings, picture=None, euler=None, use_io_binding=None):
    pipeline = _load(kind, folder, use_io_binding=use_io_binding)
    if picture:
        settings["image"] = Image.open(picture)
    if euler:
        pipeline.scheduler = diffusers.EulerDiscreteScheduler.from_pretrained(euler)
    generator = torch.Generator().manual_seed(1)
    return pipeline(**settings, generator=generator, output_type="np").images.tolist()


if __name__ == "__main__":
    for line in sys.stdin:
        request = json.loads(line)
        try:
            with redirect_stdout(sys.stderr):
                reply = {"result": globals()[request.pop("call")](**request)}
        except Exception:
            reply = {"error": traceback.format_exc()}
        print(json.dumps(reply), flush=True)
