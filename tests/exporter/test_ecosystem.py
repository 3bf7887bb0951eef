"""Real architectures in a second runtime, many exports in one process, and life without torch."""

import gc
import io
import subprocess
import sys
import weakref

import pytest
import torch
import transformers
from export_kit import op_types

import onnxsmith

TEXT = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKEN_AXES = {name: {0: "batch", 1: "length"} for name in ("input_ids", "attention_mask")}


def tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, -2:] = 0
    return {"input_ids": torch.randint(64, mask.shape), "attention_mask": mask}


def pixels(batch, size):
    return {"pixel_values": torch.randn(batch, 3, 8 * size, 8 * size)}


MODELS = {
    "bert": ("BertModel", TEXT | {"intermediate_size": 48}, tokens, TOKEN_AXES),
    "gpt2": ("GPT2LMHeadModel", TEXT | {"use_cache": False}, tokens, TOKEN_AXES),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
        pixels,
        {"pixel_values": {0: "batch", 2: "height", 3: "width"}},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_openvino_runs_the_file(name, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # it would call home
    import openvino

    class_name, settings, inputs, axes = MODELS[name]
    kind = getattr(transformers, class_name)
    model, path = kind(kind.config_class(**settings)).eval(), tmp_path / "model.onnx"
    program = onnxsmith.export(model, (), path, kwargs=inputs(2, 5), dynamic_shapes=axes)
    assert "If" not in op_types(program)
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    other = inputs(3, 9)
    got = compiled({key: value.numpy() for key, value in other.items()})[0]
    torch.testing.assert_close(torch.tensor(got), model(**other)[0], atol=1e-4, rtol=1e-3)


def test_exports_leave_nothing_behind():
    def export():
        torch.manual_seed(0)
        model = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
        example, file = (torch.randn(2, 3, 8),), io.BytesIO()
        onnxsmith.export(model, example, file, dynamic_shapes=({0: "batch", 1: "length"},))
        return file.getvalue(), weakref.ref(model.linear1.weight)

    def live_objects():
        gc.collect()
        return len(gc.get_objects())

    first, weight = export()
    before = live_objects()
    assert all(export()[0] == first for _ in range(10))
    assert live_objects() - before < 500
    assert weight() is None


def test_without_torch(tmp_path):
    program = """
import sys
sys.modules["torch"] = None
import onnxsmith
from onnxsmith import ir
text = '<ir_version: 10, opset_import: ["" : 20]> g (float[2] x) => (float[2] y) { y = Relu(x) }'
onnxsmith.save(ir.parse(text), "a.onnx")
from onnxsmith.cli import app
for command in ("optimize a.onnx", "compare a.onnx", "inspect", "decompile"):
    assert not app([*command.split(), "b.onnx"], standalone_mode=False)
onnxsmith.export(None)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert "pip install 'torch" in done.stderr, done.stderr


def test_a_plain_model_loads_neither_dynamo_nor_sympy():
    program = """
import sys, torch, onnxsmith
from torch import nn
layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
model = nn.Sequential(nn.Embedding(30000, 256), layer).eval()
onnxsmith.export(model, (torch.ones(2, 16).long(),), dynamic_shapes=({0: "b", 1: "n"},))
assert not {"torch._dynamo", "sympy"} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
