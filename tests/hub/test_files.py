import http.server
import json
import shutil
import subprocess
import sys
import threading

import huggingface_hub
import pytest
import torch
from hub_kit import LLAMA, TEXT, assert_same, padded_batch, run, save_tokenizer, saved
from typer.testing import CliRunner

from onnxsmith.cli import app
from onnxsmith.diagnostics import HubError
from onnxsmith.hub import export_pretrained

BERT = TEXT | {"num_hidden_layers": 1, "type_vocab_size": 1}
CODE = """
import pathlib, transformers
pathlib.Path({marker!r}).touch()

class OwnConfig(transformers.BertConfig):
    model_type = "own"

class OwnModel(transformers.BertModel):
    config_class = OwnConfig
"""


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_the_command(tmp_path):
    source, out = tmp_path / "my modèle", tmp_path / "new/out"
    saved(source, "LlamaForCausalLM", **LLAMA)
    save_tokenizer(source)
    (source / "notes.txt").write_text("private")
    result = CliRunner().invoke(app, ["export", str(source), str(out), "--last-logits"])
    assert "logits: f32[batch_size, 1, 64]" in result.output
    assert "steps of decoding match PyTorch" in result.output
    written, original = contents(out), contents(source)
    assert written.pop("model.onnx") and written.pop("onnxsmith.json")
    assert written.keys() == {name for name in original if name.endswith(".json")}
    assert written["config.json"] == original["config.json"]
    result = CliRunner().invoke(app, ["export", "a.py:make", "a.onnx", "--last-logits"])
    assert result.exit_code == 2 and "only for Hugging Face" in result.output


def python(*words):
    return subprocess.run([sys.executable, *words], capture_output=True, text=True)


def test_the_process_ends_with_its_output_and_its_status(tmp_path):
    saved(tmp_path / "in", "BertModel", **BERT)
    done = python("-m", "onnxsmith", "export", tmp_path / "in", tmp_path / "out")
    assert done.returncode == 0 and all(" s] " in line for line in done.stderr.splitlines())
    assert done.stdout.splitlines()[-1].startswith("exported for feature-extraction")
    assert sorted(contents(tmp_path / "out")) == ["config.json", "model.onnx", "onnxsmith.json"]
    done = python("-m", "onnxsmith", "export", tmp_path, tmp_path / "other")
    assert done.returncode == 1 and "has no config.json" in done.stderr


def test_a_missing_model_is_refused_before_torch_is_imported(tmp_path):
    program = """
import sys, onnxsmith.hub
try:
    onnxsmith.hub.export_pretrained(sys.argv[1], sys.argv[1])
except onnxsmith.diagnostics.HubError as error:
    print(error.code, *{"torch", "transformers"} & sys.modules.keys())"""
    assert python("-c", program, tmp_path).stdout == "model-not-found\n"


def test_the_library_is_silent_and_deterministic(tmp_path, capfd):
    saved(tmp_path / "in", "BertModel", **BERT)
    capfd.readouterr()
    for name in "ab":
        export_pretrained(tmp_path / "in", tmp_path / name)
    assert capfd.readouterr() == ("", "")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_an_earlier_export_is_replaced_but_no_other_model(tmp_path):
    saved(first := tmp_path / "first", "LlamaForCausalLM", **LLAMA)
    saved(second := tmp_path / "second", "BertModel", **BERT)
    export_pretrained(first, out := tmp_path / "out", verify=False)
    (out / "mine.txt").write_text("kept")
    before = contents(out)
    with pytest.raises(HubError, match="last_logits"):
        export_pretrained(second, out, last_logits=True)
    assert contents(out) == before
    export_pretrained(second, out, verify=False)
    assert contents(out).keys() == {"config.json", "model.onnx", "onnxsmith.json", "mine.txt"}
    before = contents(first)
    with pytest.raises(HubError, match="not this model's"):
        export_pretrained(second, first)
    (first / "decoder_model.onnx").write_text("from elsewhere")
    before = contents(first)
    export_pretrained(first, first, verify=False)
    assert contents(first).items() > before.items()


def test_a_checkpoint_in_torchs_own_format(tmp_path):
    model, inputs = saved(tmp_path / "in", "BertModel", **BERT), padded_batch(False)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    shutil.copy(tmp_path / "in/config.json", tmp_path)
    export_pretrained(tmp_path, tmp_path / "out")
    assert_same(run(tmp_path / "out/model.onnx", inputs), dict(model(**inputs)))


def test_remote_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    model, marker = saved(source := tmp_path / "in", "BertModel", **BERT), tmp_path / "ran"
    (source / "own.py").write_text(CODE.format(marker=str(marker)))
    config = model.config.to_dict() | {"model_type": "own", "architectures": ["OwnModel"]}
    config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    (source / "config.json").write_text(json.dumps(config))
    with pytest.raises(HubError, match="--trust-remote-code"):
        export_pretrained(source, tmp_path / "out")
    assert not marker.exists()
    export_pretrained(source, tmp_path / "out", trust_remote_code=True)
    inputs = padded_batch(False)
    assert_same(run(tmp_path / "out/model.onnx", inputs), dict(model(**inputs)))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "has no config.json"),
        ("{", "cannot read"),
        ("[]", "model-unreadable"),
        ('{"model_type": "unheard-of"}', "unheard-of"),
        ('{"model_type": "bert"}', "model.safetensors"),
        ('{"model_type": "bert", "quantization_config": {"bits": 4}}', "already quantized"),
    ],
)
def test_a_bad_folder(tmp_path, config, message):
    if config:
        (tmp_path / "config.json").write_text(config)
    with pytest.raises(HubError, match=message):
        export_pretrained(tmp_path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


class EmptyHub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()


def test_the_error_says_whether_the_model_or_the_network_is_missing(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), EmptyHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name, value in {
            "ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        with pytest.raises(HubError, match="no such model"):
            export_pretrained("nobody/nothing", tmp_path / "out")
        server.shutdown()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(HubError, match="hub-unreachable"):
        export_pretrained("nobody/nothing", tmp_path / "out")
    with pytest.raises(HubError, match="neither a folder nor a model id"):
        export_pretrained(str(tmp_path / "no/such/folder"), tmp_path / "out")
