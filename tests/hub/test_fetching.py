"""Checkpoints as people have them: on a hub, in a cache, and in old or unusual layouts."""

import json
import shutil

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers
from hub_kit import BART, TEXT, assert_same, padded_batch, run, save_tokenizer, saved
from mock_hub import as_the_hub
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from onnxsmith.diagnostics import Context, HubError
from onnxsmith.hub import export_pretrained

BERT = TEXT | {"num_hidden_layers": 1, "type_vocab_size": 1}
NAME = "owner/model"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with as_the_hub(monkeypatch, tmp_path / "cache") as server:
        server.repositories[NAME] = tmp_path / "repository"
        yield server


def assert_exports(source, out, model, **options):
    exported = export_pretrained(source, out, verify=False, **options)
    inputs = padded_batch(False)
    assert_same(run(out / "model.onnx", inputs), dict(model(**inputs)))
    return exported


def test_a_download_says_how_far_it_is(hub, tmp_path, capsys):
    model = saved(tmp_path / "repository", "BertModel", **BERT)
    capsys.readouterr()
    with Context() as seen:
        assert_exports(NAME, tmp_path / "out", model)
    size = f"{(tmp_path / 'repository/model.safetensors').stat().st_size / 1000:.1f} kB"
    assert (seen.stages[0].name, seen.stages[0].progress) == ("fetch", f"{size} of {size}")
    assert not capsys.readouterr().err


def test_a_subfolder_with_shards_of_any_name(hub, tmp_path):
    model = saved(folder := tmp_path / "repository/text [a]", "BertModel", shard="4KB", **BERT)
    saved(tmp_path / "repository/other", "BertModel", **BERT)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    for file in list(folder.glob("*.safetensors")):
        file.rename(folder / f"part[{file.name}")
    index["weight_map"] = {name: f"part[{file}" for name, file in index["weight_map"].items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "pytorch_model.bin").write_text("not needed")
    assert_exports(NAME, tmp_path / "out", model, subfolder="text [a]")
    assert not [name for name in hub.downloads if "other" in name or name.endswith(".bin")]
    assert_exports(tmp_path / "repository", tmp_path / "out", model, subfolder="text [a]")
    with pytest.raises(HubError, match="outside its folder"):
        export_pretrained(NAME, tmp_path / "out", subfolder="../elsewhere")


def test_an_old_embedder_with_a_pickled_layer(hub, tmp_path):
    saved(tmp_path / "bert", "BertModel", **BERT)
    tokenizer = save_tokenizer(tmp_path / "bert")
    tokenizer.pad_token = "<pad>"
    tokenizer.save_pretrained(tmp_path / "bert")
    steps = [modules.Transformer(str(tmp_path / "bert")), modules.Pooling(16, "max")]
    model = SentenceTransformer(modules=[*steps, dense := modules.Dense(16, 4)])
    model.save(str(root := tmp_path / "repository"), create_model_card=False)
    (root / "2_Dense/model.safetensors").unlink()
    torch.save(dense.state_dict(), root / "2_Dense/pytorch_model.bin")
    (root / "0_Transformer").mkdir()
    for file in [x for x in root.iterdir() if x.is_file()]:
        if file.name not in ("modules.json", "config_sentence_transformers.json"):
            shutil.move(file, root / "0_Transformer")
    listed = json.loads((root / "modules.json").read_text())
    listed[0]["path"] = "0_Transformer"
    (root / "modules.json").write_text(json.dumps(listed))

    export_pretrained(NAME, out := tmp_path / "out", verify=False)
    got = run(out / "model.onnx", tokenizer(["the old boat"]))["sentence_embedding"]
    assert_same(got, model.encode(["the old boat"], convert_to_tensor=True))
    assert json.loads((out / "modules.json").read_text())[0]["path"] == ""
    for name in ("config.json", "1_Pooling/config.json", "2_Dense/pytorch_model.bin"):
        assert (out / name).is_file()
    shutil.rmtree(root / "1_Pooling")
    with pytest.raises(HubError, match="pooling"):
        export_pretrained(root, out)


def test_a_cache_that_transformers_filled(hub, tmp_path, monkeypatch):
    model = saved(tmp_path / "repository", "BertModel", shard="4KB", **BERT)
    (tmp_path / "repository/training_log.json").write_text("{}")
    transformers.AutoModel.from_pretrained(NAME, cache_dir=tmp_path / "cache")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    exported = assert_exports(NAME, tmp_path / "out", model)
    assert "cache-incomplete" in [each.code for each in exported.diagnostics]
    next((tmp_path / "cache").rglob("snapshots/*/*.safetensors")).unlink()
    with pytest.raises(HubError, match="hub-unreachable"):
        export_pretrained(NAME, tmp_path / "out")


@pytest.mark.parametrize("stream", [None, True])
def test_every_type_of_safetensors(tmp_path, stream):
    saved(tmp_path, "BertModel", **BERT)
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    floats = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float64, torch.bfloat16]
    for name, dtype in zip([name for name in weights if name.endswith("dense.weight")], floats):
        weights[name] = weights[name].to(dtype)
    for dtype in (torch.uint16, torch.uint32, torch.uint64, torch.complex64):
        weights[f"unused_{dtype}"] = torch.zeros(2, dtype=dtype)
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    model = transformers.AutoModel.from_pretrained(tmp_path, dtype=torch.float32)
    assert_exports(tmp_path, tmp_path / "out", model, stream=stream)


WAVES = BERT | {"conv_dim": (4,), "conv_stride": (320,), "conv_kernel": (320,)}
WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}


@pytest.mark.parametrize(
    ("name", "settings", "given", "task"),
    [
        ("Wav2Vec2ForCTC", WAVES, "automatic-speech-recognition", "ctc"),
        ("BartForConditionalGeneration", BART, "seq2seq-lm-with-past", "text2text-generation"),
        ("BertModel", BERT, "sentence-similarity", "sentence-embedding"),
    ],
)
def test_the_task_names_of_optimum(tmp_path, name, settings, given, task):
    saved(tmp_path, name, **settings)
    assert export_pretrained(tmp_path, tmp_path / "out", task=given, verify=False).task == task
