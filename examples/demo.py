"""Export a small transformer, then run the file in ONNX Runtime at another size."""

import time

import onnxruntime
import torch
from torch import nn

import onnxsmith

layer = nn.TransformerEncoderLayer(d_model=64, nhead=4, dim_feedforward=128, batch_first=True)
model = nn.Sequential(nn.Embedding(1000, 64), nn.TransformerEncoder(layer, 2), nn.Linear(64, 10))
model.eval()

start = time.perf_counter()
program = onnxsmith.export(
    model,
    (torch.randint(1000, (1, 8)),),
    "demo.onnx",
    input_names=["tokens"],
    output_names=["scores"],
    dynamic_shapes=({0: "batch", 1: "length"},),
)
print(f"wrote demo.onnx in {time.perf_counter() - start:.1f} s: {program}")
print(program.verification)

tokens = torch.randint(1000, (3, 20))
(scores,) = onnxruntime.InferenceSession("demo.onnx").run(None, {"tokens": tokens.numpy()})
error = (torch.from_numpy(scores) - model(tokens)).abs().max()
print(f"ONNX Runtime gives scores of shape {scores.shape}, within {error:.1e} of PyTorch")
