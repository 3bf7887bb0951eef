"""Exporting a decoder with its cache, beside transformers' exporter and the GenAI model builder."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPEATS = {"call": 1, "command": 7}
# Each call runs in a fresh process, which prints how long it took after the imports.
OUR_CALL = """
import onnxsmith.exporter, transformers.modeling_utils
from onnxsmith.hub import export_pretrained
start = time.perf_counter()
export_pretrained(source, out, verify=False)
"""
THEIR_CALL = """
import torch
from transformers import AutoModelForCausalLM
from transformers.exporters.exporter_onnx import OnnxConfig, OnnxExporter
model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
ids = torch.arange(100, 116).reshape(2, 8)
inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
start = time.perf_counter()
OnnxExporter().export_for_generation(model, inputs, OnnxConfig(dynamic=True)).save_pretrained(out)
"""


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return done.stdout


def call(code, source, out):
    program = (
        f"import sys, time\nsource, out = sys.argv[1:]{code}print(time.perf_counter() - start)"
    )
    return float(run(sys.executable, "-c", program, source, out).split()[-1])


def command(*words):
    start = time.perf_counter()
    run(*words)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", choices=["call", "command"])
    parser.add_argument("--repeat", type=int, help="how many runs each median is taken from")
    arguments = parser.parse_args()
    from onnxsmith.hub.fetching import fetch

    source, ours = (
        fetch(arguments.model, None, None, False).root,
        Path(sys.executable).with_name("onnxsmith"),
    )
    builder = sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "fp32", "-e", "cpu"
    contests = {
        "call": {
            "export_pretrained, with loading": lambda out: call(OUR_CALL, source, out),
            "transformers' exporter": lambda out: call(THEIR_CALL, source, out),
        },
        "command": {
            "onnxsmith export, verified": lambda out: command(ours, "export", source, out),
            "GenAI builder": lambda out: command(
                *builder, "-i", source, "-o", out, "-c", f"{out}2"
            ),
        },
    }
    for kind in [arguments.only] if arguments.only else contests:
        times = {name: [] for name in contests[kind]}
        # They take turns, so that both meet the same machine.
        for _ in range(arguments.repeat or REPEATS[kind]):
            for name, contestant in contests[kind].items():
                with tempfile.TemporaryDirectory() as scratch:
                    times[name].append(contestant(Path(scratch, "out")))
        medians = [statistics.median(taken) for taken in times.values()]
        for (name, taken), median in zip(times.items(), medians):
            spread = f"{min(taken):.2f} to {max(taken):.2f} s in {len(taken)} runs"
            print(f"{name:34}{median:7.2f} s{median / medians[0]:7.2f}x   {spread}", flush=True)


if __name__ == "__main__":
    main()
