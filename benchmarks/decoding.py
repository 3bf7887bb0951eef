"""SmolLM2's decoding speed and drift, beside the GenAI builder's graphs and transformers'.

Run: python benchmarks/decoding.py [--peers FOLDER]

It needs 12 GB of memory. The peers' files take minutes to make. They are kept in FOLDER, and
used again if they are there.
"""

import argparse
import functools
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import onnxruntime
import onnxruntime_genai as genai
import torch
import transformers

from onnxsmith import hub
from onnxsmith.hub.fetching import fetch
from onnxsmith.verifier.drift import Drift, Meter

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRECISIONS = {"fp32": 8, "int8": 16, "int4": 16}  # and how often each graph is loaded
CONTEXTS = (16, 1024)
SECONDS, STEPS, NEW_TOKENS = 40, 3, 32
PROMPT = "The three largest rivers of Europe are"
TEXT = """
A bakery's day starts long before its doors open. The ovens need an hour to heat, and the dough that
was mixed the evening before has to be weighed, shaped and left to rise again. By six the first
loaves are cooling on racks by the window, and the smell has reached the bus stop across the road.
Dear Mr. Hale, thank you for your letter of the third of May. We have looked into the matter, and we
are sorry to say that the parcel was sent to your old address. A new one will leave our warehouse on
Monday, at no cost to you. If it has not arrived within a week, please call us.
A triangle has sides of 3, 4 and 5 metres. Since 9 plus 16 is 25, it has a right angle, and so its
area is half of 3 times 4, which is 6 square metres. Doubling each side makes the area four times as
large, because both the base and the height have doubled.
def average(numbers):
    if not numbers:
        raise ValueError("the list is empty")
    return sum(numbers) / len(numbers)
Bees find their way home by the sun, and can still do so on a cloudy day, as they see patterns in
the sky that people cannot. A worker that has found flowers returns to the hive and dances. The
direction of the dance tells the others which way to fly, and its length tells them how far.
The council met on Tuesday to discuss the new bridge. Supporters said that it would cut the journey
to the hospital by twenty minutes. Opponents asked who would pay for it, and the vote was put off
until the spring."""


def build_with_genai(source, folder, precision):
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
    options = ["-i", source, "-o", folder, "-p", precision, "-c", folder.with_name("cache")]
    subprocess.run(command + options, check=True, capture_output=True)


def export_with_transformers(model, folder):
    from transformers.exporters import OnnxConfig, OnnxExporter

    ids, mask = torch.ones(2, 8, dtype=torch.long), torch.ones(2, 11, dtype=torch.long)
    with torch.no_grad():
        cache = model(ids, use_cache=True).past_key_values
    inputs = {"input_ids": ids[:, :3], "attention_mask": mask, "past_key_values": cache}
    config = OnnxConfig(dynamic=True)
    OnnxExporter().export(model, inputs | {"use_cache": True}, config=config).save_pretrained(
        folder
    )


@functools.cache
def cache(name, room):
    """All sessions use the same buffers, whose place in memory then favours none of them."""
    return np.random.default_rng(0).random((1, 3, room, 64), np.float32)


class Graph:
    """A decoder in ONNX Runtime. With `shared`, past and present are one buffer, as in GenAI."""

    def __init__(self, folder, shared=True):
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # sessions take turns
        self.session = onnxruntime.InferenceSession(folder / "model.onnx", options)
        self.shared, self.names = shared, [x.name for x in self.session.get_inputs()]

    def feeds(self, ids, past, room):
        total = past + ids.size
        known = {"input_ids": ids, "attention_mask": np.ones((1, total), np.int64)}
        known["position_ids"] = np.arange(past, total)[None]
        return {name: known[name] if name in known else cache(name, room) for name in self.names}

    def logits(self, ids):
        return self.session.run(["logits"], self.feeds(ids, 0, 0))

    def stepper(self, context):
        """A function that decodes one token after `context` others."""
        feeds = self.feeds(np.array([[100]]), context, context + NEW_TOKENS * self.shared)
        values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in feeds.items()}
        binding = self.session.io_binding()
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        for output in self.session.get_outputs():
            if self.shared and output.name != "logits":
                past = output.name.replace("present", "past_key_values")
                binding.bind_ortvalue_output(output.name, values[past])
            else:
                binding.bind_output(output.name)
        return lambda keep=(feeds, values): self.session.run_with_iobinding(binding)


def milliseconds(graphs, context):
    """By name, the median of each session. They take turns in random order for a fixed time.

    The machine's speed wanders by more than the graphs differ, so each turn counts relative to its
    round.
    """
    steppers, rounds = [graph.stepper(context) for _, graph in graphs], []
    random, end = np.random.default_rng(0), time.perf_counter() + SECONDS
    while time.perf_counter() < end:
        rounds.append(taken := np.zeros(len(graphs)))
        for index in random.permutation(len(graphs)):
            taken[index] = 1e3 * min(timeit.repeat(steppers[index], number=1, repeat=STEPS))
    usual = np.median(rounds, 1, keepdims=True)
    sessions = np.median(rounds / usual, 0) * np.median(usual)
    names = np.array([name for name, _ in graphs])
    return {name: sessions[names == name] for name in dict(graphs)}


def speed_ratio(times, precision):
    """With the range that holds 95% of the ratios when the sessions are drawn again."""
    both = [times[f"{tool} {precision}"] for tool in ("builder", "onnxsmith")]
    random = np.random.default_rng(0)
    theirs, ours = (np.median(random.choice(x, (1000, len(x))), 1) for x in both)
    low, high = np.percentile(theirs / ours, [2.5, 97.5])
    return f"{np.median(both[0]) / np.median(both[1]):.3f}x ({low:.3f} to {high:.3f})"


def drift(graph, ids, expected):
    meter = Meter(is_language=True)
    meter.add([expected], graph.logits(ids))
    return Drift("int4", np.inf, "", (0, 0), meter.figure(), meter.top1())


def genai_tokens(folder, ids):
    model = genai.Model(str(folder))
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=ids.size + NEW_TOKENS, do_sample=False)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(ids[0])
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0)[ids.size :].tolist()


def main(peers, scratch):
    source = fetch(MODEL, None, None, False).root
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    text, prompt = (tokenizer(x, return_tensors="pt").input_ids for x in (TEXT, PROMPT))
    with torch.no_grad():
        logits = model(text).logits.numpy()
        tokens = model.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
    if not (peers / "transformers" / "model.onnx").exists():
        export_with_transformers(model, peers / "transformers")
    drifts, short, long = {}, {}, {}
    for precision, loads in PRECISIONS.items():
        if not ((theirs := peers / f"genai-{precision}") / "genai_config.json").exists():
            build_with_genai(source, theirs, precision)
        reduced = None if precision == "fp32" else precision
        ours = scratch / precision
        hub.export_pretrained(source, ours, target="onnxruntime", precision=reduced, verify=False)
        # Where its weights land in memory changes a session's speed, so each is loaded often.
        folders = [(f"builder {precision}", theirs), (f"onnxsmith {precision}", ours)]
        graphs = [
            (name, Graph(folder)) for name, folder in (folders + folders[::-1]) * (loads // 2)
        ]
        if precision == "int4":
            graphs.append(("transformers fp32", Graph(peers / "transformers", shared=False)))
        drifts |= {name: drift(graph, text.numpy(), logits) for name, graph in dict(graphs).items()}
        for times, context in zip((short, long), CONTEXTS):
            times |= milliseconds(graphs, context)
        del graphs
    print(f"ms a token at two contexts, and drift from PyTorch on {text.numel()} tokens of text")
    print(f"{'':18}{CONTEXTS[0]:8}{CONTEXTS[1]:8}{'KL':>9}{'top-1':>8}")
    for name, found in drifts.items():
        a, b = np.median(short[name]), np.median(long[name])
        print(f"{name:18}{a:8.2f}{b:8.2f}{found.kl:9.4f}{found.top1:8.1%}")
    for precision in PRECISIONS:
        a, b = (speed_ratio(times, precision) for times in (short, long))
        print(f"{precision}: {a} and {b} the builder's speed")
    gain = np.median(short["transformers fp32"]) / np.median(short["onnxsmith int4"])
    print(f"int4: {gain:.2f}x the speed of transformers' graph, at a context of {CONTEXTS[0]}")
    same = genai_tokens(scratch / "fp32", prompt.numpy()) == tokens[0, prompt.numel() :].tolist()
    print(f"GenAI generates PyTorch's tokens from our folder: {same}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, metavar="FOLDER", help="where to keep peers' files")
    kept = parser.parse_args().peers
    with tempfile.TemporaryDirectory() as name:
        main(kept or Path(name), Path(name))
