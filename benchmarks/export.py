"""Export time beside torch.onnx's two exporters, each measurement in a fresh process.

Run: python benchmarks/export.py [MODEL ...] [--chart docs/export-time.svg]

The clock covers importing the tool and its call, from a module in memory to an optimized file.
The floor is one forward pass plus one write of the weights. Weights are random.
"""

import argparse
import contextlib
import io
import math
import multiprocessing
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch import nn

TOOLS = ("floor", "onnxsmith", "onnxsmith + verify", "torch.onnx", "torch.onnx, TorchScript")
LLAMA = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
LLAMA |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
DEEP = {"hidden_size": 48, "num_hidden_layers": 300, "intermediate_size": 96}


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, mask=None):
        return (self.model(x) if mask is None else self.model(x, attention_mask=mask))[0]


class Gated(nn.Linear):
    """Neither peer keeps both sides: one refuses, and the other follows the example."""

    def forward(self, x):
        y = super().forward(x)
        return y.tanh() if y.mean() > 0 else y.relu()


def hub_model(class_name, **settings):
    import transformers

    kind = getattr(transformers, class_name)
    model = FirstOutput(kind(kind.config_class(**settings, use_cache=False)))
    if kind.main_input_name == "pixel_values":
        return model, (torch.randn(2, 3, 224, 224),), [{0: "batch"}]
    example = torch.randint(900, (2, 16)), torch.ones(2, 16, dtype=torch.int64)
    return model, example, [{0: "batch", 1: "length"}] * 2


def stack(*layers):
    return nn.Sequential(*layers), (torch.randn(2, 64),), [{0: "batch"}]


MODELS = {
    "3-layer MLP": lambda: stack(*(m for _ in range(3) for m in (nn.Linear(64, 64), nn.ReLU()))),
    "MiniLM": lambda: hub_model("BertModel", **MINILM),
    "ResNet-50": lambda: hub_model("ResNetForImageClassification"),
    "BERT-base": lambda: hub_model("BertModel"),
    "ViT-base": lambda: hub_model("ViTModel"),
    "GPT-2": lambda: hub_model("GPT2LMHeadModel"),
    "Llama 135M": lambda: hub_model("LlamaForCausalLM", **LLAMA, tie_word_embeddings=True),
    "300-layer BERT": lambda: hub_model("BertModel", **DEEP),
    "50 branches": lambda: stack(*(Gated(64, 64) for _ in range(50))),
}


def run(tool, model, example, axes, path):
    if tool == "floor":
        with torch.no_grad():
            model(*example)
        with path.open("wb") as file:
            for weight in model.parameters():
                file.write(weight.detach().numpy())
    elif tool.startswith("onnxsmith"):
        import onnxsmith

        onnxsmith.export(model, example, path, dynamic_shapes=axes, verify="verify" in tool)
    elif tool == "torch.onnx":
        torch.onnx.export(model, example, path, dynamic_shapes=axes)
    else:
        named = {f"input_{index}": own for index, own in enumerate(axes)}
        options = {"input_names": list(named), "dynamic_axes": named, "opset_version": 20}
        torch.onnx.export(model, example, path, dynamo=False, **options)


def measure(tool, name):
    """Seconds, or None if the tool refuses."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    model, example, axes = MODELS[name]()
    quiet = contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO())
    with tempfile.TemporaryDirectory() as folder, quiet[0], quiet[1]:
        start = time.perf_counter()
        try:
            run(tool, model.eval(), example, axes, Path(folder, "model.onnx"))
        except torch.onnx.OnnxExporterError:
            return None
        return time.perf_counter() - start


def in_fresh_process(tool, name, limit):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        try:
            return pool.apply_async(measure, (tool, name)).get(limit)
        except multiprocessing.TimeoutError:
            return math.inf


def draw(table, path):
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axis = pyplot.subplots(figsize=(8, 4), layout="constrained")
    for tool, marker in zip(TOOLS, "|oo^s"):
        times = [row[tool] for row in table.values()]
        fill = "none" if "verify" in tool else "full"
        axis.plot(times, list(table), marker, label=tool, markersize=8, fillstyle=fill)
    axis.set(xscale="log", xlabel="seconds to export (log scale)")
    axis.xaxis.set_major_formatter("{x:g}")
    axis.invert_yaxis()
    axis.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=len(TOOLS), frameon=False, fontsize=9)
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--limit", type=int, default=360, help="seconds to wait for one export")
    options = parser.parse_args()
    table = {}
    print("| model |", " | ".join(TOOLS), "|\n|" + " --- |" * (len(TOOLS) + 1))
    words = {None: "refuses", math.inf: f"over {options.limit}"}
    for name in options.names:
        row = table[name] = {tool: in_fresh_process(tool, name, options.limit) for tool in TOOLS}
        cells = (words.get(seconds) or f"{seconds:.3g}" for seconds in row.values())
        print(f"| {name} |", " | ".join(cells), "|", flush=True)
    for peer in TOOLS[3:]:
        ratios = [row[peer] / row["onnxsmith"] for row in table.values() if row[peer] not in words]
        print(f"{statistics.geometric_mean(ratios or [1]):.1f}x {peer} (geometric mean)")
    if options.chart:
        draw(table, options.chart)


if __name__ == "__main__":
    main()
