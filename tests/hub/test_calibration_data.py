"""Calibrating Hugging Face models on texts, pictures and sounds, and on their own text."""

import numpy as np
import pytest
import soundfile
import torch
import transformers
from hub_kit import BART, LLAMA, TEXT, run, save_tokenizer, saved
from PIL import Image
from rule_kit import op_types
from typer.testing import CliRunner

from onnxsmith import OnnxsmithError
from onnxsmith.cli import app
from onnxsmith.hub import export_pretrained
from onnxsmith.hub.calibration import Preprocessor, read_raw

WIDE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
RANDOM = np.random.default_rng(0)
LINES = [" ".join(f"w{n}" for n in RANDOM.integers(11, 64, 5 + row % 9)) for row in range(64)]


@pytest.fixture
def texts(tmp_path):
    (path := tmp_path / "texts.txt").write_text("\n\n".join(LINES))
    return path


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_a_classifier_is_judged_by_its_labels_on_text(texts, tmp_path):
    saved(source := tmp_path / "in", "BertForSequenceClassification", **TEXT | WIDE)
    save_tokenizer(source)
    own = export_pretrained(source, tmp_path / "own", precision="int8")
    assert own.drift.top1 > 0.9 and own.drift.basis == "40 inputs not calibrated on"
    assert "QuantizeLinear" not in op_types(own.programs["model.onnx"].model)

    options = "--precision=int8", "--calibration", texts
    page = tmp_path / "r.html"
    printed = command("export", source, tmp_path / "out", *options, "--report", page)
    assert "label agreement" in printed and "on 16 inputs not calibrated on" in printed
    assert all(
        text in page.read_text() for text in ("Drift by layer", "QuantizeLinear", str(source))
    )

    export_pretrained(source, floats := tmp_path / "floats", verify=False)
    printed = command("optimize", floats / "model.onnx", tmp_path / "m.onnx", *options)
    assert "on 16 inputs not calibrated on" in printed


def test_pictures_put_convolutions_on_integers(texts, tmp_path):
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "num_labels": 5}
    model = saved(source := tmp_path / "in", "ResNetForImageClassification", **sizes)
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32})
    processor.save_pretrained(source)
    (pictures := tmp_path / "pictures" / "cats").mkdir(parents=True)
    for number in range(16):
        picture = Image.fromarray(RANDOM.integers(0, 256, (40, 50, 3), np.uint8))
        picture.convert("L" if number == 5 else "RGB").save(pictures / f"{number}.png")
    out = tmp_path / "out"
    exported = export_pretrained(source, out, precision="int8", calibration=pictures.parent)
    assert "QuantizeLinear" in op_types(exported.programs["model.onnx"].model)
    inputs = processor(images=picture, return_tensors="pt")
    want = model(**inputs).logits
    assert (run(out / "model.onnx", inputs)["logits"] - want).norm() < 0.05 * want.norm()
    (pictures / "broken.jpg").write_text("no picture")
    for data, message in (
        (pictures, "broken.jpg"),
        (texts, "the data is text"),
        (source, "no pic"),
    ):
        with pytest.raises(OnnxsmithError, match=message):
            export_pretrained(source, out, precision="int8", calibration=data)


def test_sounds_are_mixed_down_and_resampled(tmp_path):
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(tmp_path)

    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate) / 2

    soundfile.write(tmp_path / "a.flac", np.stack([tone(44100)] * 2, 1), 44100)
    (call,) = Preprocessor(tmp_path, ["input_values"]).calls(read_raw(tmp_path))
    np.testing.assert_allclose(call["input_values"], [tone(16000)], atol=1e-3)


@pytest.mark.parametrize("last_logits", [False, True])
def test_a_language_model_writes_its_own_text(last_logits, tmp_path):
    sizes = LLAMA | WIDE | {"vocab_size": 256, "head_dim": 16}
    model = saved(source := tmp_path / "in", "LlamaForCausalLM", **sizes)
    model.model.embed_tokens.weight.data = torch.randn(256, 3) @ torch.randn(3, 32)
    model.save_pretrained(source)
    options = {"precision": "int4", "target": "onnxruntime", "last_logits": last_logits}
    own = export_pretrained(source, tmp_path / "own", **options).drift
    plain = export_pretrained(source, tmp_path / "plain", calibration="none", **options).drift
    assert own.basis == "896 tokens not calibrated on"
    assert own.kl < 0.6 * plain.kl and own.weight_bytes == plain.weight_bytes


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("LlamaForCausalLM", LLAMA | WIDE | {"max_position_embeddings": 32}),
        ("BartForConditionalGeneration", BART | {"d_model": 32, "encoder_ffn_dim": 64}),
    ],
)
def test_a_model_that_generates_takes_texts_and_a_budget(kind, sizes, tmp_path):
    saved(source := tmp_path / "in", kind, **sizes)
    save_tokenizer(source)
    options = {"precision": "int4", "calibration": LINES[:32]}
    loose = export_pretrained(source, tmp_path / "loose", **options).drift
    tight = export_pretrained(source, tmp_path / "tight", max_drift=loose.kl * 0.7, **options).drift
    assert not loose.widened and tight.widened and tight.kl <= loose.kl * 0.7
    assert tight.widened[0] in str(tight)
