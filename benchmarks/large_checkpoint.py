"""Time and anonymous memory to export a synthetic bfloat16 Llama, beside copying its files.

The default has 7B weights, and needs 27 GB of free disk. Memory is read from Linux's /proc.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

WIDTH, INNER, VOCABULARY, LAYERS_PER_SHARD = 4096, 11008, 32000, 4


def shards(layers):
    """The shape of each weight, for each file."""
    tables = dict.fromkeys(["model.embed_tokens", "lm_head"], (VOCABULARY, WIDTH))
    yield tables | {"model.norm": (WIDTH,)}
    layer = {f"self_attn.{x}_proj": (WIDTH, WIDTH) for x in "qkvo"}
    layer |= dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (INNER, WIDTH))
    layer |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (WIDTH,))
    layer["mlp.down_proj"] = (WIDTH, INNER)
    for first in range(0, layers, LAYERS_PER_SHARD):
        numbers = range(layers)[first : first + LAYERS_PER_SHARD]
        yield {f"model.layers.{n}.{name}": size for n in numbers for name, size in layer.items()}


def write_checkpoint(folder, layers):
    random, places = np.random.default_rng(0), {}
    noise = random.standard_normal(VOCABULARY * WIDTH + 2**20, np.float32) / 64
    noise = noise.astype(ml_dtypes.bfloat16)
    starts = iter(random.permutation(2**20))  # no two weights are equal, or they would be merged
    for number, shapes in enumerate(shards(layers)):
        weights = {
            f"{name}.weight": noise[next(starts) :][: np.prod(shape)].reshape(shape)
            for name, shape in shapes.items()
        }
        save_file(weights, folder / (file := f"model-{number:05}.safetensors"), {"format": "pt"})
        places |= dict.fromkeys(weights, file)
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    config |= {"hidden_size": WIDTH, "intermediate_size": INNER, "vocab_size": VOCABULARY}
    config |= {"num_hidden_layers": layers, "num_attention_heads": 32}
    (folder / "config.json").write_text(json.dumps(config))
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def peak_gigabytes(command):
    process, peak = subprocess.Popen(command), 0
    while process.poll() is None:
        with suppress(OSError, TypeError):  # it has just ended
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max(peak, int(re.search(r"RssAnon:\s*(\d+)", status)[1]))
        time.sleep(0.02)
    if process.returncode:
        sys.exit(process.returncode)
    return peak * 1024 / 1e9


def timed(function, *args):
    os.sync()  # so that neither side pays for what was written before it
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--scratch", help="the folder to work in")
    arguments, for_export = parser.parse_known_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        (source := Path(scratch, "checkpoint")).mkdir()
        write_checkpoint(source, arguments.layers)
        size = sum(file.stat().st_size for file in source.iterdir()) / 1e9
        copying, copy = timed(shutil.copytree, source, Path(scratch, "copy"))
        shutil.rmtree(copy)
        command = [Path(sys.executable).with_name("onnxsmith"), "export", source, copy, *for_export]
        seconds, peak = timed(peak_gigabytes, command)
    print(f"copying {size:.1f} GB: {copying:.1f} s")
    print(f"exporting: {seconds:.1f} s, against a goal of {2 * copying + 15:.1f} s")
    print(f"anonymous memory: {peak:.2f} GB, against a goal of 2 GB")


if __name__ == "__main__":
    main()
