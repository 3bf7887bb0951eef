"""One command for each kind of Hugging Face model, and greedy tokens beside PyTorch's.

Run: python benchmarks/hub_models.py [--target onnxruntime]

The speech for Whisper is made by the program espeak-ng.
"""

import io
import subprocess
import sys
import tempfile
import time
import wave
from pathlib import Path

import numpy as np
import torch
import transformers

from onnxsmith.hub import generate
from onnxsmith.hub.fetching import fetch

STEPS, RATE = 32, 16000
OPENINGS = ["The three largest rivers of Europe are", "Once upon a time, in a village by the sea,"]
PASSAGES = [
    "The ferry left the harbour at seven, an hour before the fog lifted. Most of the passengers "
    "stayed below, where it was warm, and drank their coffee from paper cups while they waited.",
    "Water boils at a lower temperature on a mountain than at sea level, because the air presses "
    "on it less. That is why rice takes longer to cook there, and why the tea is never quite as "
    "hot as it is at home.",
]


def texts(source, prompts, side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(prompts, padding=True, return_tensors="pt")


def spoken(text):
    done = subprocess.run(["espeak-ng", "--stdout", text], capture_output=True, check=True)
    with wave.open(io.BytesIO(done.stdout)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        times = np.arange(samples.size) / file.getframerate()
    return np.interp(np.arange(0, times[-1], 1 / RATE), times, samples)


def openings(source):
    return transformers.AutoModelForCausalLM, texts(source, OPENINGS, "left")


def translations(source):
    prompts = [f"translate English to German: {passage}" for passage in PASSAGES]
    return transformers.AutoModelForSeq2SeqLM, texts(source, prompts, "right")


def speech(source):
    extractor = transformers.AutoFeatureExtractor.from_pretrained(source)
    features = extractor([*map(spoken, PASSAGES)], sampling_rate=RATE, return_tensors="pt")
    return transformers.AutoModelForSpeechSeq2Seq, features


MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": openings,
    "openai-community/gpt2": openings,
    "google-t5/t5-small": translations,
    "openai/whisper-tiny": speech,
    "sentence-transformers/all-MiniLM-L6-v2": None,
    "google/vit-base-patch16-224": None,
    "facebook/wav2vec2-base-960h": None,
}


def same_tokens(source, folder, prompted):
    model_class, inputs = prompted(source)
    model = model_class.from_pretrained(source, dtype=torch.float32)
    wanted = model.generate(**inputs, max_new_tokens=STEPS, do_sample=False, num_beams=1)
    got = generate(folder, inputs, STEPS)
    if got.shape[1] != STEPS or not np.array_equal(got, wanted[:, -STEPS:]):
        sys.exit(f"the tokens differ, or end early:\n{got}\n{wanted}")
    return f"{STEPS} tokens for each of {len(got)} prompts are PyTorch's"


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name, prompted in MODELS.items():
        source = fetch(name, None, None, False).root
        with tempfile.TemporaryDirectory() as folder:
            command = [Path(sys.executable).with_name("onnxsmith"), "export", name, folder]
            start = time.perf_counter()
            subprocess.run(command + sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
            seconds = time.perf_counter() - start
            remark = same_tokens(source, folder, prompted) if prompted else ""
        print(f"{name:40}{seconds:6.1f} s   {remark}", flush=True)


if __name__ == "__main__":
    main()
