"""What a folder holds for its consumers. tests/consumers gives such folders to the real ones."""

import json
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from hub_kit import BART, CORE, LLAMA, TEXT, assert_same, padded_batch, run, save_tokenizer, saved
from typer.testing import CliRunner

from onnxsmith import ops
from onnxsmith.cli import app
from onnxsmith.diagnostics import HubError, RewriteError
from onnxsmith.hub import export_pretrained, generate, layout
from onnxsmith.hub.generation.decoding import Decoding

# What the release that wrote the folders generated, and PyTorch too.
OF_VERSION_1 = {
    "decoder": ["<s> w25 w36 w27 w13 w26 the w32", "w53 w25 w62 w62 w53 w54 w32 w25"],
    "encoder_decoder": ["w17 w17 w17 . w18 w17 w17 w17", "w48 w39 w39 w39 w39 w14 w43 w21"],
}
WIDE = LLAMA | {"hidden_size": 64, "head_dim": 32, "intermediate_size": 64, "num_hidden_layers": 1}


def files(folder):
    return {x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file()}


@pytest.mark.parametrize("kind", OF_VERSION_1)
def test_a_folder_of_version_1_still_generates_and_can_be_replaced(tmp_path, kind):
    with zipfile.ZipFile(Path(__file__).with_name("folders_of_version_1.zip")) as archive:
        archive.extractall(tmp_path)
    prompts = ["the old boat .", "yes no w20 w31 mill w44"]
    assert generate(tmp_path / kind, prompts, 8) == OF_VERSION_1[kind]
    saved(tmp_path / "bert", "BertModel", **TEXT)
    export_pretrained(tmp_path / "bert", tmp_path / kind, verify=False)
    assert files(tmp_path / kind) == {"config.json", "model.onnx", "onnxsmith.json"}


def test_the_tokenizer_is_saved_whole_and_sends_what_the_graph_takes(tmp_path):
    sizes = {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 24, "vocab_size": 8}
    model = saved(source := tmp_path / "in", "DistilBertModel", **sizes)
    (source / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nold\nboat\n")
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tools.jinja").write_text("{{ tools }}")
    export_pretrained(source, out := tmp_path / "out", verify=False)
    assert {"tokenizer.json", "vocab.txt", "additional_chat_templates/tools.jinja"} <= files(out)
    inputs = transformers.AutoTokenizer.from_pretrained(out)(["old boat"], return_tensors="np")
    assert inputs["input_ids"].tolist() == [[2, 5, 6, 3]]
    (got,) = onnxruntime.InferenceSession(out / "model.onnx").run(None, dict(inputs))
    assert_same(torch.tensor(got), model(torch.tensor(inputs["input_ids"])).last_hidden_state)
    saved(tmp_path / "bert", "BertModel", **TEXT)
    export_pretrained(tmp_path / "bert", out, verify=False)
    assert {x.name for x in out.iterdir()} == {"config.json", "model.onnx", "onnxsmith.json"}


def test_an_export_beside_its_checkpoint_changes_none_of_its_files(tmp_path):
    saved(tmp_path, "LlamaForCausalLM", **LLAMA)
    save_tokenizer(tmp_path)
    before = {name: (tmp_path / name).read_bytes() for name in files(tmp_path)}
    for external_data in (True, None):
        export_pretrained(tmp_path, tmp_path, verify=False, external_data=external_data)
        assert (tmp_path / "model.onnx_data").exists() == bool(external_data)
    assert {name: (tmp_path / name).read_bytes() for name in before} == before


def test_a_record_cannot_name_files_elsewhere(tmp_path):
    saved(tmp_path / "in", "BertModel", **TEXT)
    (out := tmp_path / "out").mkdir()
    (out / "onnxsmith.json").write_text('{"files": ["../in/config.json"]}')
    with pytest.raises(HubError, match="outside its folder"):
        export_pretrained(tmp_path / "in", out)


def test_cross_attention_is_computed_in_the_first_step_alone(tmp_path):
    model = saved(tmp_path, "BartForConditionalGeneration", **BART)
    export_pretrained(tmp_path, out := tmp_path / "out", verify=False)
    inputs, ids = padded_batch(False), torch.tensor([[1, 5]] * 3)
    feeds = run(out / "encoder_model.onnx", inputs)
    feeds = {"encoder_hidden_states": feeds["last_hidden_state"]}
    feeds["encoder_attention_mask"] = inputs["attention_mask"]
    names = ops.Session(decoder := out / "decoder_model_merged.onnx").input_names
    feeds |= {name: torch.zeros(3, 2, 0, 8) for name in names if "past" in name}
    first = run(decoder, feeds | {"input_ids": ids[:, :1]})
    feeds |= {name.replace("present", "past_key_values"): x for name, x in first.items()}
    second = run(decoder, feeds | {"input_ids": ids[:, 1:]})
    assert [x["present.1.encoder.key"].shape[2] for x in (first, second)] == [7, 0]
    assert_same(second["logits"], model(**inputs, decoder_input_ids=ids).logits[:, 1:])


def test_precisions_share_a_folder_for_the_web(tmp_path, monkeypatch):
    model = saved(tmp_path / "in", "LlamaForCausalLM", **WIDE)
    monkeypatch.setattr(layout, "_MOST_FILE_BYTES", 80_000)
    options = ["--target=web", "--precision=int4,fp32,int8"]
    result = CliRunner().invoke(app, ["export", f"{tmp_path}/in", f"{tmp_path}/out", *options])
    assert result.stdout.count("KL divergence") == 2
    graphs = {"model.onnx", "model_q4.onnx", "model_quantized.onnx"}
    assert files(tmp_path / "out/onnx") == graphs | {"model.onnx_data", "model.onnx_data_1"}
    settings = json.loads((tmp_path / "out/config.json").read_text())["transformers.js_config"]
    assert settings == {"dtype": "q4", "use_external_data_format": {"model.onnx": 2}}
    inputs = padded_batch(True)
    wanted = model.generate(**inputs, max_new_tokens=4, do_sample=False)[:, 7:]
    np.testing.assert_array_equal(generate(tmp_path / "out", inputs, 4), wanted)
    assert generate(tmp_path / "out", inputs, 1, precision="int4").shape == (3, 1)
    with pytest.raises(HubError, match="no fp16 model"):
        generate(tmp_path / "out", inputs, precision="fp16")
    with pytest.raises(RewriteError, match="only the target web"):
        export_pretrained(tmp_path / "in", tmp_path / "out", precision="fp32,int4")


def test_fused_attention_at_fp16_has_a_cache_of_that_type(tmp_path):
    model = saved(tmp_path, "LlamaForCausalLM", **WIDE)
    options = {"target": "onnxruntime", "precision": "fp16", "verify": False}
    (program,) = export_pretrained(tmp_path, tmp_path / "out", **options).programs.values()
    (attention,) = [x for x in program.model.graph if x.op_type == "GroupQueryAttention"]
    assert attention.inputs[3] is program.model.graph.inputs[3]
    assert attention.inputs[3].dtype.numpy() == np.float16
    ids = np.array([[5, 6, 7]])
    decoding = Decoding(tmp_path / "out", {"input_ids": ids})
    decoding.step(ids[:, :2])
    wanted = model(torch.tensor(ids)).logits[:, -1].detach()
    np.testing.assert_allclose(decoding.step(ids[:, 2:]), wanted, atol=0.03)


def test_genai_gets_the_context_and_the_sampling(tmp_path):
    sizes = {"d_model": 16, "n_heads": 2, "n_layers": 1, "vocab_size": 64, "max_seq_len": 96}
    saved(tmp_path, "MptForCausalLM", **sizes)
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "top_k": 0}')
    export_pretrained(tmp_path, tmp_path / "out", target="onnxruntime", verify=False)
    settings = json.loads((tmp_path / "out/genai_config.json").read_text())
    assert settings["model"]["context_length"] == settings["search"]["max_length"] == 96
    assert (settings["search"]["do_sample"], settings["search"]["top_k"]) == (True, 64)


@pytest.mark.parametrize("name", ["Dinov2Model", "ViTModel"])
def test_the_user_makes_the_size_of_pictures_dynamic(tmp_path, name):
    model = saved(tmp_path, name, **CORE, image_size=16, patch_size=8)
    axes = ["--dynamic=pixel_values:2=height", "--dynamic=pixel_values:3=width"]
    result = CliRunner().invoke(app, ["export", str(tmp_path), f"{tmp_path}/out", *axes])
    assert "pixel_values: f32[batch_size, 3, height, width]" in result.stdout
    pixels = torch.randn(1, 3, 24, 40)
    wanted = model(pixels, interpolate_pos_encoding=True)
    assert_same(run(tmp_path / "out/model.onnx", {"pixel_values": pixels}), dict(wanted))
    with pytest.raises(HubError, match="the inputs are: pixel_values"):
        export_pretrained(tmp_path, tmp_path / "out", dynamic_axes={"pixels": {2: "height"}})


def test_a_pixel_mask_may_have_another_size(tmp_path):
    backbone = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    sizes = {key: x for key, x in BART.items() if "token" not in key and key != "vocab_size"}
    model = saved(tmp_path, "DetrForObjectDetection", backbone_config=backbone, **sizes)
    size = {"shortest_edge": 32, "longest_edge": 64}
    transformers.DetrImageProcessorPil(size=size).save_pretrained(tmp_path)
    export_pretrained(tmp_path, tmp_path / "out", verify=False)
    inputs = {"pixel_values": torch.randn(1, 3, 30, 44), "pixel_mask": torch.ones(1, 64, 64).long()}
    assert_same(run(tmp_path / "out/model.onnx", inputs)["logits"], model(**inputs).logits)
